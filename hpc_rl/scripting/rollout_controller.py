"""`RolloutController`. docs/rollout-controller.md is its manual."""

import asyncio
import atexit
import copy
import itertools
import logging
import os
import queue
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec

from hpc_rl.errors import BadInput, RunError
from hpc_rl.launch import lifecycle
from hpc_rl.lm.data.rows import Row
from hpc_rl.lm.engines.generation import top_k_error
from hpc_rl.lm.rollout.workflow_engine import GroupSettings
from hpc_rl.lm.sample import Sample
from hpc_rl.rollout.admission import AdmissionWindow
from hpc_rl.rollout.controller.task_queue import Lane, QueuedTask, TaskQueue
from hpc_rl.rollout.protocol.requests import CallResults
from hpc_rl.rundir.heartbeat import ReplicaInfo
from hpc_rl.rundir.journal.records import Task
from hpc_rl.scripting.arguments import JobLike, group_settings, job_of, request_for
from hpc_rl.scripting.controller_thread import ControllerThread
from hpc_rl.scripting.results import (
    BatchPrefetcher,
    Result,
    ResultQueue,
    result_of,
    write_targets,
    write_timeline,
)
from hpc_rl.spec.parsing import scalars
from hpc_rl.spec.sections.backend import parse_backend
from hpc_rl.spec.sections.rollout import Sampling
from hpc_rl.stats import MetricValues, Stats, merge, metrics_of

if TYPE_CHECKING:
    from hpc_rl.scripting.weight_updates import WeightUpdates

log = logging.getLogger(__name__)


class RolloutController:
    """A job's replicas, driven by a user's own script.

    `job` is a job file, a mapping of its shape, or a Job. It needs only `model`.
    """

    def __init__(self, job: JobLike, *, trace: bool = False) -> None:
        self.job = job_of(job)
        self.batch_size = self.job.trainer.batch_size
        self.max_concurrent = self.job.rollout.max_concurrent or self.batch_size
        self.queue_size = 16 * self.max_concurrent
        # The folder with its logs, once it is initialized.
        self.path: Path | None = None
        self._trace = trace
        # The controller of which this is the copy for evaluations, if it is one.
        self._parent: RolloutController | None = None
        self._first_version = 0
        self._ids = itertools.count()
        self._thread: ControllerThread | None = None
        self._updates: WeightUpdates | None = None
        self._tasks = self._new_task_queue()
        self._open_result_queues()

    def initialize(self, *, role: str = "rollout", timeout: float | None = None) -> Self:
        """Start the replicas, and wait for them. After a TimeoutError they are still coming."""
        if not self._thread:
            run = lifecycle.start_replicas(self.job)
            self.path = run.path
            self._thread = ControllerThread(run, self._tasks, self._first_version)
            atexit.register(self.destroy)
        thread, count = self._thread, parse_backend(self.job.rollout.backend).replicas
        if not thread.spawn(thread.wait_until_current(count, timeout)).result():
            raise TimeoutError(f"Not all replicas are ready. See `hpc-rl status {self.path}`.")
        if not self._parent:
            addresses = self.call("address").values
            servers = {
                each: addresses[each.index] for each in self.workers if addresses.get(each.index)
            }
            write_targets(thread.run, servers, role, provided=bool(self.job.rollout.servers))
        return self

    def for_evaluation(self) -> Self:
        """A controller on the same replicas, with results of its own. Its tasks are evaluations."""
        self._require_thread()
        other = copy.copy(self)
        other._parent = self
        other._open_result_queues()
        return other

    def destroy(self) -> None:
        """Release every replica. Raises RunError, naming those that are left, if some can't be."""
        if self._thread and not self._parent:
            self._thread.close()
            if self._updates:
                self._updates.close()
            self._updates = None
            atexit.unregister(self.destroy)
            self._tasks, self._first_version = self._new_task_queue(), 0
            self._open_result_queues()
        self._thread = None

    def __enter__(self) -> Self:
        try:
            return self.initialize()
        except BaseException:
            self.destroy()
            raise

    def __exit__(self, *_: object) -> None:
        self.destroy()

    # Work.

    def submit(
        self,
        data: Any,
        workflow: str | None = None,
        workflow_kwargs: Mapping[str, Any] | None = None,
        should_accept_fn: str | None = None,
        is_eval: bool = False,
        group_size: int | None = None,
    ) -> int:
        """Enqueue one task for `wait`. Returns its id, which its samples have as `group_index`."""
        self._require_thread()
        is_eval = is_eval or bool(self._parent)
        settings = group_settings(
            self.job, workflow, workflow_kwargs, should_accept_fn, is_eval, group_size
        )
        if self._tasks.count_waiting("paced", "evaluation") >= self.queue_size:
            raise queue.Full(f"The queue holds {self.queue_size} tasks ({self.progress()}).")
        queued = self._enqueue(
            data, settings, "evaluation" if is_eval else "paced", self._submitted
        )
        return queued.task.id

    def wait(self, count: int, timeout: float | None = None) -> list[Result | None]:
        """The first `count` submitted tasks to finish. One that was rejected is None."""
        self._require_thread()
        return [result_of(queued) for queued in self._submitted.take(count, timeout)]

    def rollout_batch(self, data: Iterable[Any], *args: Any, **kwargs: Any) -> list[Result | None]:
        """One result for each item, in order. The other arguments are those of `submit`."""
        self._require_thread()
        if self._parent:
            kwargs["is_eval"] = True
        settings = group_settings(self.job, *args, **kwargs)
        lane: Lane = "evaluation" if settings.is_eval else "batch"
        results, all_queued = ResultQueue(self.progress), []
        for item in data:
            if results.outstanding >= self.queue_size:
                results.take(1, None)
            all_queued.append(self._enqueue(item, settings, lane, results))
        while results.outstanding:
            results.take(1, None)
        return [result_of(queued) for queued in all_queued]

    def prepare_batch(
        self,
        dataloader: Iterable[Any],
        workflow: str | None = None,
        workflow_kwargs: Mapping[str, Any] | None = None,
        should_accept_fn: str | None = None,
        group_size: int | None = None,
        dynamic_bs: bool = False,
        timeout: float | None = None,
    ) -> list[Result]:
        """The next batch to train on. Later ones are under way when it returns.

        With `dynamic_bs` it is the accepted ones among a batch's worth of finished tasks.
        """
        self._require_thread()
        settings = group_settings(
            self.job, workflow, workflow_kwargs, should_accept_fn, False, group_size
        )
        enqueue = partial(
            self._enqueue, settings=settings, lane="paced", results=self._prefetcher.results
        )
        return self._prefetcher.next_batch(dataloader, enqueue, dynamic_bs, timeout)

    async def agenerate(self, prompt: Any, **sampling: Any) -> Sample:
        """One response to text, chat messages or token ids. No limit holds it back."""
        self._require_thread()
        settings = group_settings(
            self.job, "hpc_rl.lm.rollout.actor:generate_unscored", group_size=1
        )
        try:
            changed = msgspec.convert(
                msgspec.structs.asdict(settings.sampling) | sampling, Sampling
            )
        except msgspec.ValidationError as error:
            raise BadInput(f"agenerate takes the keys of rollout.sampling. {error}") from None
        if error_text := top_k_error(self.job.rollout, changed):
            raise BadInput(error_text)
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], int):
            prompt = Row("", None, {}, prompt)
        queued = self._enqueue(prompt, settings._replace(sampling=changed), "direct", None)
        await asyncio.shield(asyncio.wrap_future(queued.outcome))
        (sample,) = result_of(queued) or Result()
        sample.reward = None
        return sample

    # Weights and versions.

    def get_version(self) -> int:
        newest = self._thread and self._thread.controller.pool.newest
        return newest.version if newest else self._first_version

    def set_version(self, version: int) -> None:
        """Give the weights that are being served this number, and so move the staleness window."""
        if self._thread:
            self._thread.do(partial(self._thread.controller.pool.renumber_newest, version))
        else:
            self._first_version = version

    async def update_weights_from_disk(
        self, path: str | os.PathLike[str], version: int | None = None
    ) -> None:
        """Serve a `transformers` folder, as the next version unless one is given.

        Returns when every live replica holds it.
        """
        version = self.get_version() + 1 if version is None else version
        await self._weight_updates().from_folder(Path(path), version)

    async def init_weights_update_group(self) -> None:
        """Form the group for broadcasts now. An update would, and does whenever replicas change."""
        if not await self._weight_updates().form_group():
            raise RunError(f"Not all replicas joined the group. See `hpc-rl logs {self.path}`.")

    async def update_weights_from_distributed(self, model: Any, version: int | None = None) -> None:
        """Broadcast a `transformers` model, or its state dict. Otherwise as from the disk."""
        version = self.get_version() + 1 if version is None else version
        await self._weight_updates().from_model(model, version)

    # The replicas.

    @property
    def workers(self) -> list[ReplicaInfo]:
        return self._thread.do(self._thread.controller.pool.describe) if self._thread else []

    def pause(self) -> None:
        """Give out no tasks, and hold the generations that are running."""
        self._require_thread().do(partial(self._tasks.set_paused, True))
        self.call("pause")

    def resume(self) -> None:
        self.call("resume")
        self._require_thread().do(partial(self._tasks.set_paused, False))

    def call(self, function: str, *, timeout: float = 60, **kwargs: Any) -> CallResults:
        """On all replicas at once: a method of the engine, or `function(actor)` by import string.

        The result has `values` and `errors`, by index. One replica's failure raises nothing.
        """
        thread = self._require_thread()
        if function.isidentifier():
            target = "hpc_rl.lm.rollout.actor:call_method"
            kwargs = {"method": function, "arguments": kwargs}
        else:
            target = scalars.import_string(function, Path.cwd())
        results = thread.spawn(
            thread.controller.dispatcher.call_replicas(target, kwargs, timeout)
        ).result()
        for index, error in results.errors.items():
            log.warning("%s failed on replica %d: %s", function, index, error)
        return results

    # Metrics.

    def get_capacity(self) -> int:
        """How many more tasks of `submit` and `prepare_batch` could run now."""
        return int(self._tasks.capacity("paced", self.get_version()))

    def progress(self) -> str:
        tasks = self._tasks
        line = (
            f"enqueued {tasks.count_waiting()}, running {tasks.count_running()}, "
            f"accepted {tasks.accepted.total()}, rejected {tasks.rejected}"
        )
        held_up = tasks.count_waiting("paced") and not (
            tasks.count_running() or self.get_capacity()
        )
        return f"{line}; the staleness window is full until the version rises" if held_up else line

    def export_stats(self) -> MetricValues:
        """What workflows have recorded since the last call, merged over the replicas."""
        parts = self.call("take_stats").values.values()
        return metrics_of(merge(msgspec.convert(part, Stats) for part in parts))

    def _require_thread(self) -> ControllerThread:
        if not self._thread:
            raise RunError("This RolloutController has no replicas. Call initialize() first.")
        return self._thread

    def _weight_updates(self) -> "WeightUpdates":
        # It imports torch, which a script that only generates can do without.
        from hpc_rl.scripting.weight_updates import WeightUpdates

        if self._parent:
            return self._parent._weight_updates()
        self._updates = self._updates or WeightUpdates(self._require_thread())
        return self._updates

    def _new_task_queue(self) -> TaskQueue:
        rollout = self.job.rollout
        window = AdmissionWindow(
            self.batch_size, rollout.max_staleness, self.max_concurrent, sys.maxsize
        )
        return TaskQueue(window, rollout.retries)

    def _open_result_queues(self) -> None:
        self._submitted = ResultQueue(self.progress)
        window = (self.job.rollout.max_staleness + 1) * self.batch_size
        self._prefetcher = BatchPrefetcher(
            ResultQueue(self.progress), self.batch_size, min(window, self.queue_size)
        )

    def _enqueue(
        self, item: Any, settings: GroupSettings, lane: Lane, results: ResultQueue | None
    ) -> QueuedTask:
        thread, number = self._require_thread(), next(self._ids)
        eval_step = self.get_version() if settings.is_eval else None
        queued = QueuedTask(
            Task(number, number, eval_step, request_for(self.job, item, settings)), lane
        )
        if self._trace:
            queued.outcome.add_done_callback(lambda _: write_timeline(thread.run, queued))
        thread.add(queued)
        if results:
            results.expect(queued)
        return queued
