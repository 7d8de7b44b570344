"""The part of the controller that has dead and hung jobs replaced, and watches time limits."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress

from hpc_rl.cluster import plan
from hpc_rl.cluster.executors import SchedulerUnavailable
from hpc_rl.cluster.job_env import time_left
from hpc_rl.cluster.reconcile import Reconciler, ReconcilerBusy, RunSnapshot
from hpc_rl.cluster.resources import replica_count
from hpc_rl.cluster.watchdog import ABSENCE_FACTOR, CALM_POLLS, SETUP_FACTOR
from hpc_rl.rollout.controller.dispatcher import Dispatcher
from hpc_rl.rollout.controller.replica_pool import ReplicaPool
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import TRAINER, Ending, Slot, State, served_role
from hpc_rl.spec.sections.cluster import ClusterSettings

log = logging.getLogger(__name__)

# Time kept free before a job's limit: for exiting, and for the scheduler's clock against ours.
MARGIN_SECONDS = 10
_TICK_SECONDS = 0.5
# In multiples of the executor's poll_seconds: time for a dead replica's job to end.
_EXIT_POLLS = 0.2
# A longer gap between two ticks means that this process was suspended.
_SUSPENDED_SECONDS = 3


class JobMonitor:
    """Decides when to reconcile, and which replicas count as hung. `Reconciler` resubmits them.

    It also drains a replica that is near its time limit. `own_job` is empty for a script.
    """

    def __init__(
        self,
        run: RunDir,
        cluster: ClusterSettings,
        pool: ReplicaPool,
        dispatcher: Dispatcher,
        event: Callable[..., None],
        reconciler: Reconciler,
        own_job: str,
    ) -> None:
        self.snapshot: RunSnapshot | None = None
        # Set once the run has been ended, for example by `hpc-rl cancel`.
        self.ending: Ending | None = None
        self.scheduler_error = ""
        self._run = run
        self._silence_limit = cluster.silence_limit
        self._pool = pool
        self._served = dispatcher.served
        self._dispatcher = dispatcher
        self._event = event
        self._reconciler = reconciler
        self._own_job = own_job
        self._has_progressed = False
        self._expected_replicas = self._expected_served = 0
        self._began = self._ticked_at = time.monotonic()
        left = time_left() if own_job else None
        self._own_deadline = math.inf if left is None else self._began + left
        # By job id: when it counts as hung, when its time is up, and how long it had at first.
        self._hung_at: dict[str, float] = {}
        self._deadlines: dict[str, float] = {}
        self._lifetimes: dict[str, float] = {}
        self._reconciling = asyncio.Lock()

    def seconds_left(self) -> float:
        """Until the time limit of the controller's own job."""
        return self._own_deadline - time.monotonic()

    def idle_limit(self) -> float:
        """How long the own job may hold its GPUs idle. No limit if it could not queue again."""
        state = self.snapshot and self.snapshot.state
        can_queue = self._reconciler.executor.queues and self._reconciler.may_submit
        return state.idle_limit if state and can_queue and self._own_job in state.jobs else math.inf

    async def run(self) -> None:
        """Runs until it is cancelled."""
        await asyncio.gather(self._replace_jobs(), self._watch_clock(), self._watch_progress())

    async def record_own_progress(self) -> None:
        if not self._has_progressed:
            self._has_progressed = True
            await self._record_progress(TRAINER, self._own_job)

    def update(self, snapshot: RunSnapshot) -> None:
        now, state = time.monotonic(), snapshot.state
        self._report_changes(state)
        self.snapshot, self.ending, self.scheduler_error = snapshot, state.ending, ""
        self._expected_replicas = len(_expected_replicas(snapshot))
        self._expected_served = len(plan.wanted_served(state))
        running = {job: seen for job, seen in snapshot.seen.items() if seen.phase == "running"}
        self._deadlines = {
            job: now + seen.time_left for job, seen in running.items() if seen.time_left is not None
        }
        self._own_deadline = self._deadlines.get(self._own_job, self._own_deadline)
        self._lifetimes = {
            job: self._lifetimes.get(job, end - now) for job, end in self._deadlines.items()
        }
        replicas = {
            job: each.slot.replicas for job, each in running.items() if each.slot.role != "trainer"
        }
        # One that has served an earlier trainer is past its set-up, and may have died with it.
        factors = {j: ABSENCE_FACTOR if j in state.productive else SETUP_FACTOR for j in replicas}
        self._hung_at = {
            job: self._hung_at.get(job, now + factor * self._silence_limit)
            for job, factor in factors.items()
        }
        self._pool.requeue_absent(expected=set[int]().union(*replicas.values()))
        self._pool.set_wanted(plan.wanted_replicas(state))

    async def _replace_jobs(self) -> None:
        """Asks the scheduler soon after a replica goes, but at most once in `poll_seconds`."""
        poll = self._reconciler.executor.poll_seconds
        while True:
            await asyncio.sleep((1 - _EXIT_POLLS) * poll)
            await self._dispatcher.wait_until(self._needs_checking, (CALM_POLLS - 1) * poll)
            await asyncio.sleep(_EXIT_POLLS * poll)
            await self.reconcile()

    def _needs_checking(self) -> bool:
        return (
            not self.snapshot
            or bool(self.scheduler_error)
            or len(self._pool.replicas) < self._expected_replicas
            or len(self._served.replicas) < self._expected_served
        )

    async def reconcile(self) -> None:
        now = self._now()
        why = "It kept running without contacting the controller."
        hung = {job: why for job, when in self._hung_at.items() if now > when}
        try:
            async with self._reconciling:
                self.update(await asyncio.to_thread(self._reconciler.reconcile, hung=hung))
        except (ReconcilerBusy, SchedulerUnavailable) as error:
            if self._reconciler.may_submit:
                log.warning("The run's jobs could not be checked: %s", error)
                self.scheduler_error = "" if isinstance(error, ReconcilerBusy) else str(error)
            self.ending = (await asyncio.to_thread(self._run.state.read)).ending

    async def _watch_clock(self) -> None:
        while True:
            now, longest_task = self._now(), max(self._pool.task_seconds)
            for replica in self._pool.replicas.values():
                job = replica.hello.job_id
                if job != self._own_job:
                    self._hung_at[job] = now + ABSENCE_FACTOR * self._silence_limit
                if job in self._deadlines and must_drain(
                    self._deadlines[job] - now, longest_task, self._lifetimes[job]
                ):
                    self._pool.drain(replica)
                if self._is_surplus(job):
                    self._pool.drain(replica)
            for served in self._served.replicas.values():
                self._hung_at[served.hello.job_id] = now + ABSENCE_FACTOR * self._silence_limit
            if now - self._began > self._silence_limit:
                self._pool.requeue_absent()
            self._dispatcher.wake()
            await asyncio.sleep(_TICK_SECONDS)

    def _is_surplus(self, job: str) -> bool:
        """Not one that was added after the last snapshot."""
        state = self.snapshot.state if self.snapshot else None
        if not (state and state.job.rollout.autoscale and job in state.jobs):
            return False
        return state.jobs[job].index >= replica_count(state.job)

    async def _watch_progress(self) -> None:
        while True:
            await self._dispatcher.wait_until(
                lambda: self._pool.first_results or self._served.first_results
            )
            while self._served.first_results:
                hello = self._served.first_results.pop()
                assert hello.served
                slot = Slot(served_role(hello.served.name), hello.index)
                await self._record_progress(slot, hello.job_id)
            for hello in self._pool.take_first_results():
                job = "" if hello.job_id == self._own_job else hello.job_id
                await self._record_progress(Slot("rollout", hello.index), job)

    async def _record_progress(self, slot: Slot, job_id: str) -> None:
        """The job's next crash then counts as its first, and its node is not blamed."""

        def change(state: State) -> State:
            state = plan.reset_crash_count(state, slot)
            return plan.record_progress(state, job_id, time.time()) if job_id else state

        with suppress(OSError):
            await asyncio.to_thread(self._run.state.update, change)

    def _report_changes(self, state: State) -> None:
        before = self.snapshot.state if self.snapshot else None
        known = {bad.names for bad in before.bad_nodes} if before else set()
        for bad in state.bad_nodes:
            if bad.names not in known:
                self._event("node_avoided", nodes=bad.names, reason=bad.reason)
        if state.refusal and not (before and before.refusal == state.refusal):
            log.warning("%s", state.refusal)

    def _now(self) -> float:
        """Time in which this process was suspended is not held against the replicas."""
        now = time.monotonic()
        if (gap := now - self._ticked_at) > _SUSPENDED_SECONDS:
            self._hung_at = {job: when + gap for job, when in self._hung_at.items()}
        self._ticked_at = now
        return now


def _expected_replicas(snapshot: RunSnapshot) -> set[int]:
    """A run that sizes itself may have replicas queued for days, which is no cause for haste."""
    wanted = plan.wanted_replicas(snapshot.state)
    if not snapshot.state.job.rollout.autoscale:
        return wanted
    queued = (job for job in snapshot.seen.values() if job.phase == "queued")
    return wanted.difference(*(job.slot.replicas for job in queued))


def must_drain(seconds_left: float, longest_task: float, lifetime: float) -> bool:
    """Whether a replica should take no more tasks. It works for at least half of its lifetime."""
    return seconds_left < min(1.5 * longest_task + MARGIN_SECONDS, lifetime / 2)
