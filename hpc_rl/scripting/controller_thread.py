"""A RolloutController's replicas, looked after by a thread of the user's process."""

import asyncio
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from hpc_rl.cluster import plan
from hpc_rl.cluster.executors.base import LIVE_PHASES, SchedulerUnavailable
from hpc_rl.cluster.reconcile import Reconciler, ReconcilerBusy
from hpc_rl.errors import RunError
from hpc_rl.rollout.controller.controller import ReplicaChannel, ReplicaHead, Switchboard
from hpc_rl.rollout.controller.server import ControllerServer, views_of
from hpc_rl.rollout.controller.task_queue import QueuedTask, TaskQueue
from hpc_rl.rundir.heartbeat import Heartbeat, HostProcess
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import Ending, Slot, State
from hpc_rl.weights.disk import cleanup

log = logging.getLogger(__name__)

T = TypeVar("T")

# Of groups on their way in. One that is larger comes alone.
_BUFFER_BYTES = 2**29


class ControllerThread(Switchboard[bytes]):
    """Its coroutines, and changes to the backlog, belong on its thread: use `do` or `spawn`."""

    def __init__(self, run: RunDir, backlog: TaskQueue) -> None:
        state = run.state.read()
        self._job = state.job
        super().__init__(backlog, self._job.cluster.silence_limit)
        self.run = run
        self.backlog = backlog
        # Why no task can be done any more.
        self.failure: RunError | None = None
        self._expected = plan.expected_replicas(state)
        self._refusal = ""
        self._reconciler = Reconciler(run)
        # The replicas that have handed in a group since the run's state was told, with their jobs.
        self._productive: dict[int, str] = {}
        self.on_group = self._note_work
        self._buffered = 0
        self._buffer_freed = asyncio.Condition()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="hpc-rl", daemon=True)
        self._thread.start()
        self.spawn(self.pump())
        self.spawn(self._live())

    def spawn(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def do(self, change: Callable[[], T]) -> T:
        async def changed() -> T:
            self.stir()
            return change()

        return self.spawn(changed()).result()

    def add(self, ticket: QueuedTask) -> None:
        if self.failure:
            raise self.failure
        self.backlog.add(ticket)

    async def until_current(self, count: int, timeout: float | None) -> bool:
        """Whether all connected replicas, at least `count`, came to hold the newest weights."""

        def current() -> bool:
            replicas = self.backlog.replicas.values()
            enough = len(replicas) >= min(count, self._expected)
            return enough and all(map(self.backlog.holds_newest, replicas))

        def unreadable() -> bool:
            newest = self.backlog.serving
            return bool(newest and newest.form == "whole" and newest.folder in self.backlog.damaged)

        await self.wait_until(lambda: self.failure or unreadable() or current(), timeout)
        if self.failure:
            raise self.failure
        if unreadable():
            raise RunError(
                "A replica found the weights' files changed or damaged, and did not load them. "
                "Save the model to a new folder, and update again."
            )
        return current()

    def close(self) -> None:
        """If it raises, it may be called again."""
        self.run.end(Ending("completed", "Its RolloutController was destroyed."))
        if self._thread.is_alive():
            self.spawn(self._shut()).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            cleanup.delete(cleanup.published(self.run))
        self._release()

    async def _take_in(self, channel: ReplicaChannel, head: ReplicaHead) -> bytes:
        if head.is_whole:
            return head.first_chunk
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

    async def _advance(self) -> None:
        self.backlog.advance()
        outbox, self.backlog.outbox = self.backlog.outbox, []
        self._deliver(outbox)

    async def _live(self) -> None:
        try:
            front = ControllerServer(self.run, self._job.cluster, incarnation=1, launch="")
            server = await front.listen({"replica": self.serve_replica})
            try:
                showing = front.show(lambda: self._presence(front), self._reconciler.executor.pace)
                await asyncio.gather(front.fault, showing, self._keep_jobs())
            finally:
                await server.cleanup()
        except RunError as error:
            self._fail(error)
        except Exception as error:
            log.exception("The RolloutController can no longer look after its replicas.")
            self._fail(RunError(repr(error)))

    def _presence(self, front: ControllerServer) -> Heartbeat:
        return Heartbeat(
            address=front.address,
            beat=0,
            job_id="",
            trainer=HostProcess(socket.gethostname(), os.getpid()),
            activity="a program of your own",
            replicas=views_of(self.backlog),
        )

    async def _keep_jobs(self) -> None:
        """Replaces replicas that have gone. While all are here, it asks the scheduler nothing."""
        while True:
            await asyncio.sleep(self._reconciler.executor.pace)
            productive, self._productive = self._productive, {}
            with suppress(OSError):
                await asyncio.to_thread(self.run.state.update, partial(_after_work, productive))
            if len(self.backlog.replicas) < self._expected:
                with suppress(ReconcilerBusy, SchedulerUnavailable):
                    await asyncio.to_thread(self._reconciler.reconcile)
            state = await asyncio.to_thread(self.run.state.read)
            if state.ending:
                raise RunError(state.ending.reason)
            if state.refusal not in ("", self._refusal):
                log.warning("%s", state.refusal)
            self._refusal = state.refusal
            self._expected = plan.expected_replicas(state)
            self.stir()

    def _note_work(self, index: int) -> None:
        if replica := self.backlog.replicas.get(index):
            self._productive[index] = replica.hello.job_id

    def _fail(self, error: RunError) -> None:
        self.failure = self.failure or error
        self.backlog.abandon(self.failure)
        self.stir()

    async def _shut(self) -> None:
        self._fail(RunError("The RolloutController was destroyed."))
        await self.dismiss_replicas()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    def _release(self) -> None:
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


def _after_work(productive: dict[int, str], state: State) -> State:
    """A later crash of these jobs counts as their first, and is not put down to their nodes."""
    for index, job_id in productive.items():
        state = plan.reset_crash_count(state, Slot("rollout", index))
        if job_id not in state.productive:
            state = plan.record_progress(state, job_id, time.time())
    return state
