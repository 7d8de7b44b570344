"""Submits and cancels jobs until a run has those that it should. This replaces dead jobs.

Submitting, resuming, scaling and cancelling each change the run's state and then reconcile. The
controller reconciles at intervals, and `watchdog` does while there is no controller. A dead
replica gets a new job in `Reconciler._submit_missing_jobs`. One that shares its job with others
is forked again instead, by `roles/replica_supervisor.py`.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import groupby
from typing import NamedTuple

from msgspec import DecodeError
from msgspec.structs import replace

from hpc_rl.cluster import executors, plan
from hpc_rl.cluster.executors import ACTIVE_PHASES, LIVE_PHASES, JobRequest, JobStatus, warn_if_slow
from hpc_rl.cluster.executors.local import LocalExecutor
from hpc_rl.cluster.job_env import crash_from_log, in_a_job, log_file
from hpc_rl.cluster.resources import slot_at
from hpc_rl.cluster.slurm.allocation import AllocationExecutor
from hpc_rl.cluster.slurm.executor import SlurmExecutor
from hpc_rl.errors import BadInput
from hpc_rl.fs.lease import Lease, LeaseHeld
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import (
    OTHER_TRAINER,
    TRAINER,
    BadNode,
    ExitReason,
    PreviousLocation,
    Role,
    Slot,
    State,
)

log = logging.getLogger(__name__)

_LEASE_SECONDS = 20
# For a trainer that has completed the run to clean up, so that its job doesn't end as cancelled.
_CLEANUP_SECONDS = 30
# If cancelling spares made no room for a job, how long to wait before trying that again.
_KEEP_SPARES_SECONDS = 600


class ReconcilerBusy(Exception):
    """Another process is reconciling this run."""


class RunSnapshot(NamedTuple):
    """A run's state, and what the scheduler said of its jobs, by id."""

    state: State
    seen: dict[str, JobStatus]


def executor_for(run: RunDir, state: State) -> executors.Executor:
    if state.job.cluster.executor == "slurm":
        return SlurmExecutor(run)
    if state.job.cluster.executor == "allocation":
        return AllocationExecutor(run)
    return LocalExecutor(run)


class Reconciler:
    """Makes a run's jobs match its state. Doing that twice changes nothing.

    Its methods may raise SchedulerUnavailable and ReconcilerBusy. A job that the scheduler refuses
    raises nothing, and shows in `State.refusal`.
    """

    def __init__(self, run: RunDir, own_job: str | None = None, patience: float = 90) -> None:
        state = run.state.read()
        self.executor = executor_for(run, state)
        self.may_submit = not (state.job.cluster.is_confined and in_a_job())
        self._run = run
        # Never cancelled from here: it is about to exit in good order.
        self._own_job = own_job
        self._lease, self._patience = Lease(run.lease, _LEASE_SECONDS), patience
        self._keep_spares_until = -math.inf
        self._last_avoided: tuple[list[BadNode], dict[str, str]] | None = None

    def take_snapshot(self) -> RunSnapshot:
        """What reconciling would make of the run. It changes nothing."""
        state, now = self._run.state.read(), time.time()
        seen = self.executor.job_statuses(state)
        return RunSnapshot(plan.review(state, seen, self._exit_reasons(state, seen), now), seen)

    def reconcile(self, *, by_hand: bool = False, hung: Mapping[str, str] = {}) -> RunSnapshot:
        """`hung` names running jobs to replace, each with the reason why it counts as hung."""
        with self.exclusive():
            snapshot = self._review(hung)
            if by_hand or self.may_submit:
                self._submit_missing_jobs(snapshot, by_hand)
                self._submit_spares(snapshot)
            return self._after_submitting(snapshot)

    def prune_jobs(self) -> RunSnapshot:
        """Record the jobs that have ended and cancel unwanted ones, but submit nothing."""
        with self.exclusive():
            return self._review()

    def clear(self) -> None:
        """Cancel the jobs of a run that has ended. It needs no lease, whose holder may be dead."""
        seen = self.executor.job_statuses(self._run.state.read())
        # Read after listing the jobs, so that those of a new resume are not cancelled.
        if self._run.state.read().ending:
            self._cancel(_active(seen))

    def wait_for_jobs_to_end(self, limit: float = 90) -> None:
        """For a run that has ended: return when its jobs have left the queue."""
        began, pause = time.monotonic(), 0.1
        while (waited := time.monotonic() - began) < limit:
            snapshot = self.take_snapshot()
            phases = {status.phase for status in snapshot.seen.values()}
            if phases.isdisjoint(LIVE_PHASES):
                return
            # At first they are leaving by themselves.
            is_early = pause <= 1 or (waited < _CLEANUP_SECONDS and _is_cleaning_up(snapshot))
            if not (is_early or phases.isdisjoint(ACTIVE_PHASES)):
                self.prune_jobs()
            time.sleep(pause)
            pause = min(2 * pause, max(2, self.executor.poll_seconds / 3))

    @contextmanager
    def stopping(self, *roles: Role) -> Iterator[None]:
        """End these roles' jobs. None is started again until the block has changed the settings."""
        with self.exclusive():
            self._drop(self._review(), lambda job_id, slot: slot.role in roles)
            yield

    def queue_behind_replicas(self) -> None:
        """For a trainer that gives its allocation back: its successor is to wait for a replica."""
        with self.exclusive():
            snapshot = self._review()
            if snapshot.state.jobs.get(self._own_job or "") == OTHER_TRAINER:
                return
            self._run.state.update(lambda state: replace(state, larger_trainer=0))
            self._drop(snapshot, lambda job, slot: slot.role == "trainer" and job != self._own_job)
            replicas = plan.awaited_jobs(snapshot.state, snapshot.seen)
            if not snapshot.state.ending:
                self._submit(snapshot, JobRequest("trainer", after_start=tuple(replicas[:16])))
            self._after_submitting(snapshot)

    def take_over(self) -> bool:
        """For a larger job that has started: become the trainer's, if it is still wanted."""
        with self.exclusive():
            before, job_id = self._review().state, self._own_job or ""
            if not (before.larger_trainer and before.jobs.get(job_id) == OTHER_TRAINER):
                return False
            after = self._run.state.update(lambda state: plan.taken_over(state, job_id))
            self._cancel([job for job in before.jobs if job not in after.jobs])
            # An earlier job that is only queued has nothing to hand over.
            self._review()
            return True

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Nobody else submits or cancels a job of the run meanwhile."""
        with ExitStack() as holding:
            try:
                with warn_if_slow("Waiting for another process that is changing the run's jobs."):
                    holding.enter_context(self._lease.hold(self._patience))
            except LeaseHeld as error:
                raise ReconcilerBusy(str(error)) from None
            yield

    def _review(self, hung: Mapping[str, str] = {}) -> RunSnapshot:
        self._cancel_orphans()
        before, now = self._run.state.read(), time.time()
        seen = self.executor.job_statuses(before)
        exit_reasons = self._exit_reasons(before, seen) | {
            job_id: (job_id == self._own_job and self._run.exit_reason(job_id))
            or ExitReason("crash", why)
            for job_id, why in hung.items()
            if job_id in seen and seen[job_id].phase == "running"
        }
        # Always written, so that watchdogs can tell that the run was just reconciled.
        state = self._run.state.update(lambda state: plan.review(state, seen, exit_reasons, now))
        self._cancel([job_id for job_id in _active(seen) if job_id not in state.jobs])
        for job_id in before.jobs.keys() - state.jobs.keys():
            self._run.clear_exit_reason(job_id)
        if self.may_submit and (state.bad_nodes or before.bad_nodes):
            self._avoid_bad_nodes(state, seen)
        return RunSnapshot(state, seen)

    def _avoid_bad_nodes(self, state: State, seen: dict[str, JobStatus]) -> None:
        """Which nodes a queued job can avoid also changes when the run's other jobs start."""
        states = {job_id: seen[job_id].state for job_id in state.jobs if job_id in seen}
        if (state.bad_nodes, states) != self._last_avoided:
            self.executor.avoid_bad_nodes(state, {job_id: seen[job_id] for job_id in states})
            self._last_avoided = state.bad_nodes, states

    def _cancel_orphans(self) -> None:
        """The jobs of a run that has since been moved would look for it in its old folder."""
        state = self._run.state.read()
        for location in state.previous_locations:
            if _is_vacated(location):
                seen = self.executor.job_statuses(replace(state, label=location.label, jobs={}))
                self._cancel(_active(seen))
        if state.previous_locations:
            self._run.state.update(lambda state: replace(state, previous_locations=[]))

    def _after_submitting(self, snapshot: RunSnapshot) -> RunSnapshot:
        """If the run has ended meanwhile, cancel the new jobs: whoever ended it missed them."""
        state = self._run.state.read()
        return self._review() if state.ending and state.jobs else snapshot._replace(state=state)

    def _exit_reasons(self, state: State, seen: dict[str, JobStatus]) -> dict[str, ExitReason]:
        return {
            job_id: self._run.exit_reason(job_id)
            or crash_from_log(log_file(self._run, slot.role, job_id))
            for job_id, slot in state.jobs.items()
            if seen[job_id].phase not in LIVE_PHASES
        }

    def _submit_missing_jobs(self, snapshot: RunSnapshot, by_hand: bool) -> None:
        state = snapshot.state
        missing = plan.missing_jobs(state, snapshot.seen, self.executor.queues)
        trainer = plan.current_trainer(state)
        if state.refusal:
            self._run.state.update(lambda state: replace(state, refusal=""))
        if missing.trainer:
            trainer = next(
                iter(self._submit(snapshot, JobRequest("trainer", by_hand=by_hand))), None
            )
        slots = [*(slot_at(state.job, first) for first in missing.replicas), *missing.served]
        for role, group in groupby(
            slots if trainer or not missing.trainer else (), lambda s: s.role
        ):
            own = list(group)
            crashed = any(plan.crash_record_of(state, slot).crashes for slot in own)
            delay = state.job.rollout.restart_delay if crashed else 0
            after = (trainer,) if trainer and snapshot.seen[trainer].phase != "running" else ()
            indices = tuple(slot.index for slot in own)
            self._submit(snapshot, JobRequest(role, indices, by_hand, after, delay=delay))
        # Last, and worked out again, since the successor may just have made room for replicas.
        if plan.missing_jobs(self._run.state.read(), snapshot.seen, self.executor.queues).successor:
            self._submit(snapshot, JobRequest("trainer", after_end=trainer))
        if plan.lacks_larger_trainer(state := self._run.state.read()):
            try:
                self._submit_once(snapshot, JobRequest("trainer", least_nodes=state.larger_trainer))
            except executors.JobRefused as error:
                log.warning("Slurm refused a larger job for the trainer: %s", error)
                self._run.state.update(lambda state: replace(state, larger_trainer=0))

    def _submit_spares(self, snapshot: RunSnapshot) -> None:
        while not (state := self._run.state.read()).refusal and (more := plan.next_spares(state)):
            self._submit(snapshot, more)

    def _submit(self, snapshot: RunSnapshot, request: JobRequest) -> dict[str, Slot]:
        """Returns the new jobs. If the scheduler refuses any, that is recorded in the state."""
        try:
            return self._submit_once(snapshot, request)
        except executors.JobRefused as error:
            # A subclass, QueueFull, is not the user's own limit.
            may_retry = type(error) is executors.JobLimitReached and not request.after_end
            jobs = self._submit_at_limit(snapshot, request) if may_retry else {}
            if len(jobs) < len(request.indices):
                self._record_refusal(request, error)
            return jobs

    def _submit_once(self, snapshot: RunSnapshot, request: JobRequest) -> dict[str, Slot]:
        jobs = self.executor.submit(snapshot.state, request)
        self._run.state.update(lambda state: replace(state, jobs=state.jobs | jobs))
        snapshot.seen.update({job_id: JobStatus(slot, "queued") for job_id, slot in jobs.items()})
        return jobs

    def _submit_at_limit(self, snapshot: RunSnapshot, request: JobRequest) -> dict[str, Slot]:
        """At the user's job limit, cancel spares to make room, or submit part of the array."""
        state, count = self._run.state.read(), len(request.indices)
        spares = plan.spare_jobs(state, snapshot.seen)[:count]
        if spares and time.monotonic() > self._keep_spares_until:
            self._drop(snapshot._replace(state=state), lambda job_id, _: job_id in spares)
            self._keep_spares_until = time.monotonic() + _KEEP_SPARES_SECONDS
        else:
            count //= 2
        while count:
            try:
                jobs = self._submit_once(
                    snapshot, request._replace(indices=request.indices[:count])
                )
            except executors.JobRefused:
                count //= 2
            else:
                self._keep_spares_until = -math.inf
                return jobs
        return {}

    def _record_refusal(self, request: JobRequest, error: executors.JobRefused) -> None:
        what = f"{request.role}'s successor" if request.after_end else f"{request.role} job"
        if not isinstance(error, executors.JobLimitReached):
            advice = (
                f"Fix {request.role}.sbatch or cluster.sbatch. `hpc-rl submit --dry-run` shows "
                "what was asked for."
            )
            if in_a_job():
                advice += " If compute nodes can't submit, set cluster.jobs_may_submit: false."
        elif request.after_end:
            advice = "The run goes on without it, and asks again."
        else:
            advice = (
                "It takes more jobs once others have ended. Fewer replicas need fewer jobs, and so "
                "do cluster.replicas_per_node and cluster.layout: het."
            )
        refusal = f"Slurm refused the {what}:\n{error}\n{advice}"
        # The first refusal is kept, since missing work matters more than missing spares.
        self._run.state.update(lambda state: replace(state, refusal=state.refusal or refusal))

    def _drop(self, snapshot: RunSnapshot, chosen: Callable[[str, Slot], bool]) -> None:
        """Remove jobs from the state before cancelling, or it would look like a user's cancel."""
        ids = [job_id for job_id, slot in snapshot.state.jobs.items() if chosen(job_id, slot)]
        self._run.state.update(
            lambda state: replace(state, jobs={j: s for j, s in state.jobs.items() if j not in ids})
        )
        self._cancel(ids)

    def _cancel(self, ids: list[str]) -> None:
        if others := [job_id for job_id in ids if job_id != self._own_job]:
            self.executor.cancel(others)


def _active(seen: dict[str, JobStatus]) -> list[str]:
    return [job_id for job_id, status in seen.items() if status.phase in ACTIVE_PHASES]


def _is_vacated(location: PreviousLocation) -> bool:
    """Whether the run has left there. False for a copy's original, or if that is unknown."""
    try:
        there = RunDir(location.path)
        return not there.holds_run() or there.state.read().label != location.label
    except (OSError, BadInput, DecodeError):
        return False


def _is_cleaning_up(snapshot: RunSnapshot) -> bool:
    ending = snapshot.state.ending
    runs = any(seen.slot == TRAINER and seen.phase == "running" for seen in snapshot.seen.values())
    return runs and ending is not None and ending.state == "completed"
