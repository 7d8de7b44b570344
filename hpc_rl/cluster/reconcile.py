"""Make the jobs that exist match those that should. Doing it twice changes nothing.

Submitting, resuming, scaling, cancelling and healing each change the run's state, then call this.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from msgspec import DecodeError
from msgspec.structs import replace

from hpc_rl.cluster import plan
from hpc_rl.cluster.executors.base import (
    LIVE_PHASES,
    JobLimitReached,
    JobRefused,
    JobRequest,
    JobStatus,
    QueueFull,
    executor_for,
)
from hpc_rl.cluster.job_env import in_a_job
from hpc_rl.cluster.resources import slot_at
from hpc_rl.cluster.scripts import crash_from_log, log_file
from hpc_rl.cluster.slurm.commands import warn_if_slow
from hpc_rl.errors import BadInput
from hpc_rl.fs.lease import Lease, LeaseHeld
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import TRAINER, BadNode, ExitReason, PreviousLocation, Role, Slot, State

_LEASE_SECONDS = 20
# For a trainer that has completed the run to tidy up, so that its job doesn't end as cancelled.
_TIDYING_SECONDS = 30
# After spares were cancelled in vain to make room for work, until that is tried again.
_KEEPING_SPARES_SECONDS = 600


class ReconcilerBusy(Exception):
    """Another process is reconciling this run."""


class RunSnapshot(NamedTuple):
    state: State
    seen: dict[str, JobStatus]


class Reconciler:
    """Its methods may raise SchedulerSilent and Busy. A refused job shows in `State.refusal`."""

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
        seen = self.executor.survey(state)
        return RunSnapshot(plan.review(state, seen, self._farewells(state, seen), now), seen)

    def reconcile(self, *, by_hand: bool = False, hung: Mapping[str, str] = {}) -> RunSnapshot:
        """`hung` gives jobs that run without doing their work, with what was seen of each."""
        with self.exclusive():
            survey = self._review(hung)
            if by_hand or self.may_submit:
                self._fill(survey, by_hand)
                self._queue_spares(survey)
            return self._after_submitting(survey)

    def settle(self) -> RunSnapshot:
        """The first half of reconciling: take in what has ended, and submit nothing."""
        with self.exclusive():
            return self._review()

    def clear(self) -> None:
        """Cancel the jobs of a run that has ended. It needs no lease, whose holder may be dead."""
        seen = self.executor.survey(self._run.state.read())
        # Read after the survey, so that no job of a resume since is among those seen.
        if self._run.state.read().ending:
            self._cancel([job_id for job_id in seen if seen[job_id].phase in LIVE_PHASES[:-1]])

    def wait_for_jobs_to_end(self, limit: float = 90) -> None:
        """For a run that has ended: return when its jobs have left the queue."""
        began, pause = time.monotonic(), 0.1
        while (waited := time.monotonic() - began) < limit:
            survey = self.take_snapshot()
            phases = {sighting.phase for sighting in survey.seen.values()}
            if phases.isdisjoint(LIVE_PHASES):
                return
            # At first they are leaving by themselves.
            is_early = pause <= 1 or (waited < _TIDYING_SECONDS and _is_tidying(survey))
            if not (is_early or phases.isdisjoint(LIVE_PHASES[:-1])):
                self.settle()
            time.sleep(pause)
            pause = min(2 * pause, max(2, self.executor.pace / 3))

    @contextmanager
    def stopping(self, *roles: Role) -> Iterator[None]:
        """End these roles' jobs. None is started again until the block has changed the settings."""
        with self.exclusive():
            self._drop(self._review(), lambda job_id, slot: slot.role in roles)
            yield

    def queue_behind_replicas(self) -> None:
        """For a trainer that gives its allocation back: its successor is to wait for a replica."""
        with self.exclusive():
            survey = self._review()
            self._drop(survey, lambda job_id, slot: slot == TRAINER and job_id != self._own_job)
            replicas = [
                job_id
                for job_id, slot in survey.state.jobs.items()
                if slot != TRAINER and survey.seen[job_id].phase != "running"
            ]
            if not survey.state.ending:
                self._submit(survey, JobRequest("trainer", after_start=tuple(replicas[:16])))
            self._after_submitting(survey)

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
        seen = self.executor.survey(before)
        farewells = self._farewells(before, seen) | {
            job_id: (job_id == self._own_job and self._run.farewell(job_id))
            or ExitReason("crash", why)
            for job_id, why in hung.items()
            if job_id in seen and seen[job_id].phase == "running"
        }
        # Always written, so that others can tell that somebody has just looked.
        state = self._run.state.update(lambda state: plan.review(state, seen, farewells, now))
        unwanted = [job_id for job_id in seen if job_id not in state.jobs]
        self._cancel([job_id for job_id in unwanted if seen[job_id].phase in LIVE_PHASES[:-1]])
        for job_id in before.jobs.keys() - state.jobs.keys():
            self._run.clear_exit_reason(job_id)
        if self.may_submit and (state.bad_nodes or before.bad_nodes):
            self._avoid_bad_nodes(state, seen)
        return RunSnapshot(state, seen)

    def _avoid_bad_nodes(self, state: State, seen: dict[str, JobStatus]) -> None:
        """What a queued job can do without also changes as the run's others take nodes."""
        states = {job_id: seen[job_id].state for job_id in state.jobs if job_id in seen}
        if (state.bad_nodes, states) != self._last_avoided:
            waiting = [job_id for job_id, name in states.items() if name == "PENDING"]
            self.executor.avoid_bad_nodes(state, waiting)
            self._last_avoided = state.bad_nodes, states

    def _cancel_orphans(self) -> None:
        """The jobs of a run that has since been moved would look for it in its old folder."""
        state = self._run.state.read()
        for home in state.previous_locations:
            if _is_vacated(home):
                seen = self.executor.survey(replace(state, label=home.label, jobs={}))
                self._cancel([job_id for job_id in seen if seen[job_id].phase in LIVE_PHASES[:-1]])
        if state.previous_locations:
            self._run.state.update(lambda state: replace(state, previous_locations=[]))

    def _after_submitting(self, survey: RunSnapshot) -> RunSnapshot:
        """Whoever has ended the run meanwhile may not have seen the new jobs."""
        state = self._run.state.read()
        return self._review() if state.ending and state.jobs else survey._replace(state=state)

    def _farewells(self, state: State, seen: dict[str, JobStatus]) -> dict[str, ExitReason]:
        return {
            job_id: self._run.farewell(job_id)
            or crash_from_log(log_file(self._run, slot.role, job_id))
            for job_id, slot in state.jobs.items()
            if seen[job_id].phase not in LIVE_PHASES
        }

    def _fill(self, survey: RunSnapshot, by_hand: bool) -> None:
        state = survey.state
        needs, head = (
            plan.missing_jobs(state, survey.seen, self.executor.queues),
            plan.current_trainer(state),
        )
        if state.refusal:
            self._run.state.update(lambda state: replace(state, refusal=""))
        if needs.trainer:
            head = next(iter(self._submit(survey, JobRequest("trainer", by_hand=by_hand))), None)
        if needs.replicas and (head or not needs.trainer):
            crashed = any(
                plan.crash_record_of(state, slot_at(state.job, n)).crashes for n in needs.replicas
            )
            delay = state.job.rollout.restart_delay if crashed else 0
            after = (head,) if head and survey.seen[head].phase != "running" else ()
            self._submit(survey, JobRequest("rollout", needs.replicas, by_hand, after, delay=delay))
        # Last, and worked out again, since the successor may just have made room for replicas.
        if plan.missing_jobs(self._run.state.read(), survey.seen, self.executor.queues).successor:
            self._submit(survey, JobRequest("trainer", after_end=head))

    def _queue_spares(self, survey: RunSnapshot) -> None:
        while not (state := self._run.state.read()).refusal and (more := plan.next_spares(state)):
            self._submit(survey, more)

    def _submit(self, survey: RunSnapshot, request: JobRequest) -> dict[str, Slot]:
        """No jobs if the scheduler refuses."""
        try:
            return self._queue(survey, request)
        except JobRefused as error:
            is_ours = isinstance(error, JobLimitReached) and not isinstance(error, QueueFull)
            jobs = (
                self._queue_at_limit(survey, request) if is_ours and not request.after_end else {}
            )
            if len(jobs) < len(request.indices):
                self._note_refusal(request, error)
            return jobs

    def _queue(self, survey: RunSnapshot, request: JobRequest) -> dict[str, Slot]:
        jobs = self.executor.submit(survey.state, request)
        self._run.state.update(lambda state: replace(state, jobs=state.jobs | jobs))
        survey.seen.update(
            {job: JobStatus(slot, "queued", "PENDING") for job, slot in jobs.items()}
        )
        return jobs

    def _queue_at_limit(self, survey: RunSnapshot, request: JobRequest) -> dict[str, Slot]:
        """Work comes before spares, and some of an array before none of it."""
        state, count = self._run.state.read(), len(request.indices)
        spares = plan.spare_jobs(state, survey.seen)[:count]
        if spares and time.monotonic() > self._keep_spares_until:
            self._drop(survey._replace(state=state), lambda job_id, _: job_id in spares)
            self._keep_spares_until = time.monotonic() + _KEEPING_SPARES_SECONDS
        else:
            count //= 2
        while count:
            try:
                jobs = self._queue(survey, request._replace(indices=request.indices[:count]))
            except JobRefused:
                count //= 2
            else:
                self._keep_spares_until = -math.inf
                return jobs
        return {}

    def _note_refusal(self, request: JobRequest, error: JobRefused) -> None:
        what = f"{request.role}'s successor" if request.after_end else f"{request.role} job"
        if not isinstance(error, JobLimitReached):
            advice = (
                f"Mend {request.role}.sbatch or cluster.sbatch. `hpc-rl submit --dry-run` shows "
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
        # The first stands, since the work that is missing matters more than its spares.
        self._run.state.update(lambda state: replace(state, refusal=state.refusal or refusal))

    def _drop(self, survey: RunSnapshot, chosen: Callable[[str, Slot], bool]) -> None:
        """Off the books first, so that the cancel isn't taken for a person's."""
        ids = [job_id for job_id, slot in survey.state.jobs.items() if chosen(job_id, slot)]
        self._run.state.update(
            lambda state: replace(state, jobs={j: s for j, s in state.jobs.items() if j not in ids})
        )
        self._cancel(ids)

    def _cancel(self, ids: list[str]) -> None:
        if others := [job_id for job_id in ids if job_id != self._own_job]:
            self.executor.cancel(others)


def _is_vacated(home: PreviousLocation) -> bool:
    """False for the original of a copy, and whenever that can't be ruled out."""
    try:
        there = RunDir(home.path)
        return not there.holds_run() or there.state.read().label != home.label
    except (OSError, BadInput, DecodeError):
        return False


def _is_tidying(survey: RunSnapshot) -> bool:
    ending = survey.state.ending
    runs = any(seen.slot == TRAINER and seen.phase == "running" for seen in survey.seen.values())
    return runs and ending is not None and ending.state == "completed"
