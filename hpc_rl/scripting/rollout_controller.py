"""Replicas at the call of a user's own script. docs/rollout-controller.md is its manual."""

import asyncio
import atexit
import copy
import itertools
import logging
import os
import queue
import secrets
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import msgspec
from msgspec.structs import replace

from hpc_rl.errors import BadInput, RunError
from hpc_rl.launch import lifecycle
from hpc_rl.lm.data.rows import Row
from hpc_rl.lm.engines.generation import top_k_error
from hpc_rl.lm.rollout.group_runner import GroupSettings
from hpc_rl.lm.sample import Sample
from hpc_rl.rollout.admission import AdmissionWindow
from hpc_rl.rollout.controller.server import views_of
from hpc_rl.rollout.controller.task_queue import Lane, QueuedTask, TaskQueue
from hpc_rl.rollout.protocol.requests import CallResults
from hpc_rl.rollout.replica.weight_loader import STARTING_MODEL
from hpc_rl.rundir.heartbeat import ReplicaInfo
from hpc_rl.rundir.journal.records import Task, Weights
from hpc_rl.scripting.arguments import JobLike, job_of, recipe_for, request_for
from hpc_rl.scripting.controller_thread import ControllerThread
from hpc_rl.scripting.records import write_targets, write_timeline
from hpc_rl.scripting.results import BatchPrefetcher, Result, ResultQueue, result_of
from hpc_rl.spec.parsing import paths
from hpc_rl.spec.sections.backend import parse_backend
from hpc_rl.spec.sections.rollout import Sampling
from hpc_rl.stats import MetricValues, Stats, merge, metrics_of
from hpc_rl.weights.disk import cleanup, version_folders

if TYPE_CHECKING:
    from hpc_rl.scripting.weight_updates import Broadcaster

log = logging.getLogger(__name__)


class RolloutController:
    """`job` is a job file, a mapping of its shape, or a Job. It needs only `model`."""

    def __init__(self, job: JobLike, *, trace: bool = False) -> None:
        self.job = job_of(job)
        self.batch_size = self.job.trainer.batch_size
        self.max_concurrent = self.job.rollout.max_concurrent or self.batch_size
        self.queue_size = 16 * self.max_concurrent
        # The folder with its logs, once it is initialized.
        self.path: Path | None = None
        self._trace = trace
        self._evaluates = False
        self._ids = itertools.count()
        self._pool: ControllerThread | None = None
        self._broadcaster: Broadcaster | None = None
        self._backlog = self._new_backlog()
        self._open_inboxes()

    def initialize(self, *, role: str = "rollout", timeout: float | None = None) -> Self:
        """Start the replicas, and wait for them. After a TimeoutError they are still coming."""
        if not self._pool:
            run = lifecycle.start_replicas(self.job)
            self._backlog.serving = Weights(self.get_version(), "", STARTING_MODEL)
            self.path, self._pool = run.path, ControllerThread(run, self._backlog)
            atexit.register(self.destroy)
        pool = self._pool
        if not pool.spawn(
            pool.until_current(parse_backend(self.job.rollout.backend).replicas, timeout)
        ).result():
            raise TimeoutError(f"Not all replicas are ready. See `hpc-rl status {self.path}`.")
        if not self._evaluates:
            addresses = self.call("address").values
            servers = {
                each: addresses[each.index] for each in self.workers if addresses.get(each.index)
            }
            write_targets(pool.run, servers, role, provided=bool(self.job.rollout.servers))
        return self

    def for_evaluation(self) -> Self:
        """A controller on the same replicas, with results of its own. Its tasks are evaluations."""
        self._require_pool()
        other = copy.copy(self)
        other._evaluates = True
        other._open_inboxes()
        return other

    def destroy(self) -> None:
        """Release every replica. Raises RunError, naming those that are left, if some can't be."""
        if self._pool and not self._evaluates:
            self._pool.close()
            if self._broadcaster:
                self._broadcaster.close()
            self._broadcaster = None
            atexit.unregister(self.destroy)
            self._backlog = self._new_backlog()
            self._open_inboxes()
        self._pool = None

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
        self._require_pool()
        is_eval = is_eval or self._evaluates
        recipe = recipe_for(
            self.job, workflow, workflow_kwargs, should_accept_fn, is_eval, group_size
        )
        if self._backlog.enqueued("paced", "evaluation") >= self.queue_size:
            raise queue.Full(f"The queue holds {self.queue_size} tasks ({self.progress()}).")
        ticket = self._enqueue(data, recipe, "evaluation" if is_eval else "paced", self._submitted)
        return ticket.task.id

    def wait(self, count: int, timeout: float | None = None) -> list[Result | None]:
        """The first `count` submitted tasks to finish. One that was rejected is None."""
        self._require_pool()
        return [result_of(ticket) for ticket in self._submitted.take(count, timeout)]

    def rollout_batch(self, data: Iterable[Any], *args: Any, **kwargs: Any) -> list[Result | None]:
        """One result for each item, in order. The other arguments are those of `submit`."""
        self._require_pool()
        if self._evaluates:
            kwargs["is_eval"] = True
        recipe = recipe_for(self.job, *args, **kwargs)
        lane: Lane = "evaluation" if recipe.is_eval else "batch"
        inbox, tickets = ResultQueue(self.progress), []
        for item in data:
            if inbox.outstanding >= self.queue_size:
                inbox.take(1, None)
            tickets.append(self._enqueue(item, recipe, lane, inbox))
        while inbox.outstanding:
            inbox.take(1, None)
        return [result_of(ticket) for ticket in tickets]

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
        self._require_pool()
        recipe = recipe_for(
            self.job, workflow, workflow_kwargs, should_accept_fn, False, group_size
        )
        enqueue = partial(self._enqueue, recipe=recipe, lane="paced", inbox=self._feed.inbox)
        return self._feed.next_batch(dataloader, enqueue, dynamic_bs, timeout)

    async def agenerate(self, prompt: Any, **sampling: Any) -> Sample:
        """One response to text, chat messages or token ids. No limit holds it back."""
        self._require_pool()
        recipe = recipe_for(self.job, "hpc_rl.lm.rollout.actor:generate_unscored", group_size=1)
        try:
            settings = msgspec.convert(msgspec.structs.asdict(recipe.sampling) | sampling, Sampling)
        except msgspec.ValidationError as error:
            raise BadInput(f"agenerate takes the keys of rollout.sampling. {error}") from None
        if fault := top_k_error(self.job.rollout, settings):
            raise BadInput(fault)
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], int):
            prompt = Row("", None, {}, prompt)
        ticket = self._enqueue(prompt, recipe._replace(sampling=settings), "direct", None)
        await asyncio.shield(asyncio.wrap_future(ticket.outcome))
        (sample,) = result_of(ticket) or Result()
        sample.reward = None
        return sample

    # Weights and versions.

    def get_version(self) -> int:
        return self._backlog.version

    def set_version(self, version: int) -> None:
        """Give the weights that are being served this number, and so move the staleness window."""
        if self._pool:
            self._pool.do(lambda: self._serve(version, self._backlog.serving))
        else:
            self._backlog.version = version

    async def update_weights_from_disk(
        self, path: str | os.PathLike[str], version: int | None = None
    ) -> None:
        """Serve a `transformers` folder, as the next version unless one is given.

        Returns when every live replica holds it.
        """
        pool, source = self._require_pool(), Path(path)
        if not any(source.glob("*.safetensors")):
            raise BadInput(f"{source} holds no .safetensors file. Save the model there first.")
        version = self.get_version() + 1 if version is None else version
        folder = pool.run.weights / f"version-{version}.{secrets.token_hex(4)}"
        await asyncio.to_thread(version_folders.keep_copy, source, folder)
        weights = await asyncio.to_thread(version_folders.seal, folder, version)
        old = pool.do(lambda: self._serve(version, weights))
        await self._replace(old)

    async def init_weights_update_group(self) -> None:
        """Form the group for broadcasts now. An update would, and does whenever replicas change."""
        pool, broadcaster = self._require_pool(), self._require_broadcaster()
        if not await asyncio.wrap_future(pool.spawn(broadcaster.join_group())):
            raise RunError(f"Not all replicas joined the group. See `hpc-rl logs {self.path}`.")

    async def update_weights_from_distributed(self, model: Any, version: int | None = None) -> None:
        """Broadcast a `transformers` model, or its state dict. Otherwise as from the disk."""
        pool, broadcaster = self._require_pool(), self._require_broadcaster()
        buckets, old = broadcaster.copy_of(model), self._backlog.serving
        assert old
        version = self.get_version() + 1 if version is None else version
        await asyncio.wrap_future(pool.spawn(broadcaster.send(buckets, version)))
        await self._replace(old)

    # The replicas.

    @property
    def workers(self) -> list[ReplicaInfo]:
        return self._pool.do(lambda: views_of(self._backlog)) if self._pool else []

    def pause(self) -> None:
        """Give out no tasks, and hold the generations that are running."""
        self._require_pool().do(lambda: setattr(self._backlog, "paused", True))
        self.call("pause")

    def resume(self) -> None:
        self.call("resume")
        self._require_pool().do(lambda: setattr(self._backlog, "paused", False))

    def call(self, function: str, *, timeout: float = 60, **kwargs: Any) -> CallResults:
        """On all replicas at once: a method of the engine, or `function(actor)` by import string.

        The result has `values` and `errors`, by index. One replica's failure raises nothing.
        """
        pool = self._require_pool()
        if function.isidentifier():
            target = "hpc_rl.lm.rollout.actor:call_method"
            kwargs = {"method": function, "arguments": kwargs}
        else:
            target = paths.import_string(function, Path.cwd())
        answers = pool.spawn(pool.call_replicas(target, kwargs, timeout)).result()
        for index, error in answers.errors.items():
            log.warning("%s failed on replica %d: %s", function, index, error)
        return answers

    # Figures.

    def get_capacity(self) -> int:
        """How many more tasks of `submit` and `prepare_batch` could run now."""
        return int(self._backlog.room("paced"))

    def progress(self) -> str:
        backlog = self._backlog
        line = (
            f"enqueued {backlog.enqueued()}, running {backlog.running}, "
            f"accepted {backlog.accepted.total()}, rejected {backlog.rejected}"
        )
        held_up = backlog.enqueued("paced") and not (backlog.running or self.get_capacity())
        return f"{line}; the staleness window is full until the version rises" if held_up else line

    def export_stats(self) -> MetricValues:
        """What workflows have recorded since the last call, merged over the replicas."""
        parts = self.call("take_stats").values.values()
        return metrics_of(merge(msgspec.convert(part, Stats) for part in parts))

    def _require_pool(self) -> ControllerThread:
        if not self._pool:
            raise RunError("This RolloutController has no replicas. Call initialize() first.")
        return self._pool

    def _require_broadcaster(self) -> "Broadcaster":
        from hpc_rl.scripting.weight_updates import Broadcaster

        self._broadcaster = self._broadcaster or Broadcaster(self._require_pool())
        return self._broadcaster

    async def _replace(self, old: Weights) -> None:
        pool = self._require_pool()
        await asyncio.wrap_future(pool.spawn(pool.until_current(1, None)))
        await asyncio.to_thread(cleanup.delete, [pool.run.weights / old.folder])

    def _new_backlog(self) -> TaskQueue:
        rollout = self.job.rollout
        window = AdmissionWindow(
            self.batch_size, rollout.max_staleness, self.max_concurrent, sys.maxsize
        )
        return TaskQueue(
            window, rollout.retries, lambda name, **facts: log.info("%s %s", name, facts)
        )

    def _open_inboxes(self) -> None:
        self._submitted = ResultQueue(self.progress)
        window = (self.job.rollout.max_staleness + 1) * self.batch_size
        self._feed = BatchPrefetcher(
            ResultQueue(self.progress), self.batch_size, min(window, self.queue_size)
        )

    def _enqueue(
        self, item: Any, recipe: GroupSettings, lane: Lane, inbox: ResultQueue | None
    ) -> QueuedTask:
        pool, number = self._require_pool(), next(self._ids)
        eval_step = self.get_version() if recipe.is_eval else None
        ticket = QueuedTask(
            Task(number, number, eval_step, request_for(self.job, item, recipe)), lane
        )
        if self._trace:
            ticket.outcome.add_done_callback(lambda _: write_timeline(pool.run, ticket))
        pool.do(partial(pool.add, ticket))
        if inbox:
            inbox.expect(ticket)
        return ticket

    def _serve(self, version: int, weights: Weights | None) -> Weights:
        """Returns the weights that were served before."""
        old = self._backlog.serving
        assert old and weights
        self._backlog.version, self._backlog.serving = version, replace(weights, version=version)
        return old
