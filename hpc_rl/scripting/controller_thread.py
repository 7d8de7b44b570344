"""The controller of a `RolloutController`, on a thread of the user's process."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from hpc_rl.cluster import plan
from hpc_rl.cluster.executors import LIVE_PHASES, SchedulerUnavailable
from hpc_rl.cluster.job_env import Placement
from hpc_rl.cluster.reconcile import Reconciler
from hpc_rl.errors import RunError
from hpc_rl.rollout.controller.controller import Controller, OwnerStatus
from hpc_rl.rollout.controller.dispatcher import ReplicaChannel, ReplicaHead
from hpc_rl.rollout.controller.task_queue import QueuedTask, TaskQueue
from hpc_rl.rollout.replica.weight_loader import STARTING_MODEL
from hpc_rl.rundir.journal.records import Extent, Weights
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import Ending

log = logging.getLogger(__name__)

T = TypeVar("T")

# For groups on their way in. One that is larger comes alone.
_BUFFER_BYTES = 2**29


class ControllerThread:
    """Runs a `Controller` on a `TaskQueue`. Other threads reach both through `do` and `spawn`."""

    def __init__(self, run: RunDir, tasks: TaskQueue, version: int) -> None:
        self.run = run
        self._state = run.state.read()
        self._tasks = tasks
        self._reconciler = Reconciler(run)
        self.controller = Controller(
            run, self._state.job, tasks, _LogRecorder(), self._reconciler, Placement("", "")
        )
        self.controller.pool.set_newest(Weights(version, "", STARTING_MODEL))
        self._loop = asyncio.new_event_loop()
        # Its result says why no task can be done any more.
        self._failure: asyncio.Future[RunError] = self._loop.create_future()
        self._awaited: set[Future[Any]] = set()
        self._thread = threading.Thread(target=self._loop.run_forever, name="hpc-rl", daemon=True)
        self._thread.start()
        self.run_beside(self._run())

    def spawn(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """If the controller stops first, the result is its RunError."""

        async def unless_stopped() -> T:
            task = asyncio.create_task(work)
            either: list[asyncio.Future[Any]] = [task, self._failure]
            await asyncio.wait(either, return_when="FIRST_COMPLETED")
            if task.cancel():
                raise self._failure.result()
            return task.result()

        future = asyncio.run_coroutine_threadsafe(unless_stopped(), self._loop)
        self._awaited.add(future)
        future.add_done_callback(self._awaited.discard)
        return future

    def do(self, change: Callable[[], T]) -> T:
        async def changed() -> T:
            self.controller.dispatcher.wake()
            return change()

        return self.spawn(changed()).result()

    def add(self, queued: QueuedTask) -> None:
        def add() -> None:
            if self._failure.done():
                raise self._failure.result()
            self._tasks.add(queued)

        self.do(add)

    def run_beside(self, work: Coroutine[Any, Any, None]) -> None:
        """If it raises, the controller stops, and the script gets the error."""
        asyncio.run_coroutine_threadsafe(self._stop_on_error(work), self._loop)

    async def wait_until_current(
        self, count: int, timeout: float | None = None, *, can_republish: bool = False
    ) -> bool:
        """Whether `count` replicas are connected, and all that stay hold the newest weights.

        Replicas that the run has given up on are not waited for, but one must be left.
        """
        pool, jobs = self.controller.pool, self.controller.jobs

        def are_current() -> bool:
            newest = pool.newest
            is_damaged = newest and newest.form == "whole" and newest.folder in pool.damaged
            if is_damaged and not can_republish:
                raise RunError(
                    "A replica found the weights' files changed or damaged, and did not load them. "
                    "Save the model to a new folder, and update again."
                )
            wanted = plan.wanted_replicas(jobs.snapshot.state if jobs.snapshot else self._state)
            staying = [replica for replica in pool.replicas.values() if not replica.draining]
            # With none wanted the run has ended, and the caller is about to get the reason.
            needed = min(count, len(wanted)) or 1
            return len(staying) >= needed and all(map(pool.holds_newest, staying))

        await self.controller.dispatcher.wait_until(are_current, timeout)
        return are_current()

    def close(self) -> None:
        """If it raises, it may be called again."""
        self.run.end(Ending("completed", "Its RolloutController was destroyed."))
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self.controller.weights.delete_all()
        self._release_jobs()

    async def _run(self) -> None:
        status, jobs = OwnerStatus(os.getpid(), "a program of your own", []), self.controller.jobs

        async def until_ended() -> None:
            await self.controller.dispatcher.wait_until(lambda: jobs.ending)
            assert jobs.ending
            raise RunError(jobs.ending.reason)

        await self.controller.run(lambda: status, {}, until_ended)

    async def _stop_on_error(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            await work
        except RunError as error:
            await self._stop(error)
        except Exception as error:
            log.exception("The RolloutController can no longer look after its replicas.")
            await self._stop(RunError(repr(error)))

    async def _stop(self, error: RunError) -> None:
        await self.controller.close()
        if not self._failure.done():
            self._failure.set_result(error)
            self._tasks.fail_all(error)

    async def _shut_down(self) -> None:
        if not self._failure.done():
            await self.controller.dispatcher.shut_down_replicas()
        await self._stop(RunError("The RolloutController was destroyed."))
        # Whoever waits gets that error, and not a cancellation.
        await asyncio.gather(*map(asyncio.wrap_future, list(self._awaited)), return_exceptions=True)
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    def _release_jobs(self) -> None:
        left = {}
        try:
            self._reconciler.wait_for_jobs_to_end()
        except SchedulerUnavailable:
            for job_id, seen in self._reconciler.take_snapshot().seen.items():
                try:
                    if seen.phase in LIVE_PHASES:
                        self._reconciler.executor.cancel([job_id])
                except SchedulerUnavailable as error:
                    left[job_id] = f"{seen.slot}, job {job_id} ({error})"
        if left:
            raise RunError(f"These could not be released: {'; '.join(left.values())}.")


class _LogRecorder:
    """The `Recorder` of a script. Events go to the log, and nothing is stored."""

    incarnation = 1

    def __init__(self) -> None:
        self._buffered = 0
        self._buffer_freed = asyncio.Condition()

    def event(self, name: str, **details: Any) -> None:
        log.info("%s %s", name, details)

    async def receive_group(self, channel: ReplicaChannel, head: ReplicaHead) -> bytes:
        async with self._buffer_freed:
            await self._buffer_freed.wait_for(
                lambda: not self._buffered or self._buffered + head.size <= _BUFFER_BYTES
            )
        self._buffered += head.size
        try:
            return await channel.receive_data(head)
        finally:
            self._buffered -= head.size
            async with self._buffer_freed:
                self._buffer_freed.notify_all()

    async def read_progress(self, extent: Extent) -> bytes:
        raise AssertionError("A script's tasks are not continued.")

    def record_published(self, weights: Weights, *, again: bool) -> None:
        self.event("published", version=weights.version, form=weights.form, again=again)

    def has_pending(self) -> bool:
        return False

    async def commit(self) -> None:
        pass

    def check_current(self) -> None:
        pass
