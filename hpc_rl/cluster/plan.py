"""Which jobs should exist, given those that do: reconcile's decisions, as pure functions."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from hpc_rl.cluster.executors.base import LIVE_PHASES, JobRequest, JobStatus
from hpc_rl.cluster.resources import replica_count, rollout_slots
from hpc_rl.rundir.state import TRAINER, BadNode, CrashRecord, Ending, ExitReason, Slot, State

JobStatuses = Mapping[str, JobStatus]

# How long new jobs stay away from a node where one failed to start.
_AVOIDING_SECONDS = 3600


class MissingJobs(NamedTuple):
    trainer: bool = False
    # A second trainer job, queued behind the one that runs. It starts however that one ends.
    successor: bool = False
    # The first replica of each job that is missing.
    replicas: tuple[int, ...] = ()


def review(
    state: State, seen: JobStatuses, farewells: Mapping[str, ExitReason], now: float
) -> State:
    """Take in the jobs that have ended, adopt strays, and let go of those that aren't wanted.

    A job that is alive and not in the result's `jobs` is to be cancelled. One that has a farewell
    here counts as ended whatever the scheduler says: that is how a hung job is got rid of.
    """
    jobs: dict[str, Slot] = {}
    state = replace(state, bad_nodes=[bad for bad in state.bad_nodes if bad.until > now])
    for job_id, slot in state.jobs.items():
        if job_id not in seen or (seen[job_id].phase in LIVE_PHASES and job_id not in farewells):
            jobs[job_id] = slot
        # A successor that was cancelled while its forerunner lives is simply queued again.
        elif not state.ending and slot not in jobs.values():
            state = _after_end(state, job_id, seen[job_id], farewells.get(job_id), now)
    strays = sorted(seen.keys() - state.jobs.keys(), key=lambda job_id: (len(job_id), job_id))
    jobs |= {stray: seen[stray].slot for stray in strays if seen[stray].phase in LIVE_PHASES[:-1]}
    state = replace(state, ending=state.ending or _ending(state))
    jobs = _wanted(state, jobs)
    productive = {
        job_id: when
        for job_id, when in state.productive.items()
        if job_id in jobs and not _is_requeued(seen.get(job_id), now - when)
    }
    return replace(state, jobs=jobs, productive=productive)


def missing_jobs(state: State, seen: JobStatuses, queues: bool) -> MissingJobs:
    """Of a state that has been reviewed."""
    if state.ending:
        return MissingJobs()
    trainers = [seen[job_id].phase for job_id, slot in state.jobs.items() if slot == TRAINER]
    filled, wanted = set(state.jobs.values()), wanted_replicas(state)
    missing = tuple(
        slot.index
        for slot in rollout_slots(state.job)
        if slot not in filled and not wanted.isdisjoint(slot.replicas)
    )
    return MissingJobs(
        trainer=not trainers and not state.attached,
        successor=queues and trainers == ["running"],
        # Until it has ended, there is no telling which job they should wait for.
        replicas=() if trainers[:1] == ["ending"] else missing,
    )


def next_spares(state: State) -> JobRequest | None:
    """Jobs that can't submit have their successors queued for them, each behind the last."""
    chains: dict[Slot, list[str]] = {}
    for job_id, slot in state.jobs.items():
        chains.setdefault(slot, []).append(job_id)
    # An array's tasks share the id before the underscore.
    short = {
        s: ids[-1].partition("_")[0] for s, ids in chains.items() if len(ids) <= _spares(state)
    }
    if not short:
        return None
    first = min(short, key=lambda slot: (len(chains[slot]), slot != TRAINER))
    indices = tuple(slot.index for slot, last in short.items() if last == short[first])
    return JobRequest(first.role, indices, after_end=short[first])


def spare_jobs(state: State, seen: JobStatuses) -> list[str]:
    """Those that are queued behind another of their slot, the latest first."""
    firsts = {slot: job_id for job_id, slot in reversed(state.jobs.items())}
    return [
        job_id
        for job_id, slot in reversed(state.jobs.items())
        if job_id != firsts[slot] and job_id in seen and seen[job_id].phase == "queued"
    ]


def current_trainer(state: State) -> str | None:
    return next((job_id for job_id, slot in state.jobs.items() if slot == TRAINER), None)


def wanted_replicas(state: State) -> set[int]:
    """All but those that have failed for good, or were cancelled."""
    return set(range(replica_count(state.job))) - _given_up(state).keys()


def expected_replicas(state: State) -> int:
    return len(wanted_replicas(state))


def crash_record_of(state: State, slot: Slot) -> CrashRecord:
    return next(
        (trouble for trouble in state.crash_records if trouble.slot == slot), CrashRecord(slot)
    )


def reset_crash_count(state: State, slot: Slot) -> State:
    """The trainer or a replica has made progress, so its crashes were not a bug that stops it."""

    def is_its(other: Slot) -> bool:
        return other.role == slot.role and other.index <= slot.index < other.index + other.room

    crash_records = [
        trouble for trouble in state.crash_records if trouble.final or not is_its(trouble.slot)
    ]
    if crash_records == state.crash_records and not state.missed:
        return state
    return replace(state, missed=0, crash_records=crash_records)


def record_progress(state: State, job_id: str, now: float) -> State:
    """The job has trained a step or handed in a group. It may be a stray, not yet adopted."""
    return replace(state, productive=state.productive | {job_id: now})


def may_retry_elsewhere(state: State, job_id: str) -> bool:
    """Whether a replicas' job that gives up is tried once more, since its node may be at fault."""
    slot, job = state.jobs.get(job_id, TRAINER), state.job
    can_choose = job.cluster.executor == "slurm" and not job.cluster.is_confined
    if slot == TRAINER or not (can_choose and job.rollout.restarts):
        return False
    return job_id not in state.productive and not crash_record_of(state, slot).moved


def record_crash(state: State, slot: Slot, how: str, farewell: ExitReason | None) -> State:
    """The slot's job or process has crashed or given up. `how` says how it ended."""
    before, subject = crash_record_of(state, slot), str(slot).capitalize()
    crashes = before.crashes
    if farewell and farewell.cause == "gave up":
        reason = f"{subject} gave up:\n{farewell.reason}"
        return _with(state, replace(before, reason=reason, final="failed"))
    job = state.job
    allowed = job.trainer.max_crashes - 1 if slot == TRAINER else job.rollout.restarts
    again = f" {crashes + 1} times with no progress in between" if crashes else ""
    reason = f"{subject} crashed{again}. {how}:\n{farewell.reason if farewell else ''}"
    after = replace(before, crashes=crashes + 1, reason=reason)
    return _with(state, replace(after, final="failed" if 0 <= allowed <= crashes else None))


def _after_end(
    state: State, job_id: str, sighting: JobStatus, farewell: ExitReason | None, now: float
) -> State:
    slot, cause = sighting.slot, farewell.cause if farewell else None
    if sighting.phase == "cancelled" or (sighting.phase, cause) == ("unknown", "cancelled"):
        crashes, reason = (
            crash_record_of(state, slot).crashes,
            f"Job {job_id}, {slot}, was cancelled.",
        )
        return _with(state, CrashRecord(slot, crashes, reason, "cancelled"))
    if cause == "gave up" or (sighting.phase != "stopped" and cause in ("crash", None)):
        return _after_failure(state, job_id, sighting, farewell, now)
    return replace(state, missed=max(state.missed, farewell.missed if farewell else 0))


def _after_failure(
    state: State, job_id: str, sighting: JobStatus, farewell: ExitReason | None, now: float
) -> State:
    """A job that fails before it has done any work may have had a bad node."""
    slot, nodes = sighting.slot, (farewell and farewell.node) or sighting.nodes
    how = "" if sighting.phase == "running" else f" as {sighting.state}"
    after = record_crash(state, slot, f"Job {job_id} ended{how}", farewell)
    if not nodes or job_id in state.productive or state.job.cluster.executor != "slurm":
        return after
    known = next((bad for bad in state.bad_nodes if bad.names == nodes), None)
    if known and job_id in known.excused:
        return state
    if farewell and farewell.cause == "gave up" and may_retry_elsewhere(state, job_id):
        after = _with(
            after, CrashRecord(slot, reason=crash_record_of(after, slot).reason, moved=True)
        )
    reason = f"Job {job_id}, {slot}, failed there before it had done any work."
    excused = known.excused if known else list(state.jobs)
    others = [bad for bad in state.bad_nodes if bad is not known]
    return replace(
        after, bad_nodes=[*others, BadNode(nodes, reason, now + _AVOIDING_SECONDS, excused)]
    )


def _is_requeued(sighting: JobStatus | None, seconds: float) -> bool:
    """Within so many seconds. A job keeps its id then, and runs its set-up lines again."""
    if not sighting or sighting.time_used is None:
        return False
    # Slurm counts whole seconds, and its answer took a moment.
    return sighting.time_used + 2 < seconds


def _with(state: State, trouble: CrashRecord) -> State:
    others = [other for other in state.crash_records if other.slot != trouble.slot]
    return replace(state, crash_records=[*others, trouble])


def _given_up(state: State) -> dict[int, CrashRecord]:
    finals = (trouble for trouble in state.crash_records if trouble.final)
    return {index: trouble for trouble in finals for index in trouble.slot.replicas}


def _ending(state: State) -> Ending | None:
    if (trainer := crash_record_of(state, TRAINER)).final:
        return Ending(trainer.final, trainer.reason)
    given_up, makers = _given_up(state), range(state.job.eval.replicas, replica_count(state.job))
    if not all(index in given_up for index in makers):
        return None
    worst = max((given_up[index] for index in makers), key=lambda each: each.final == "failed")
    assert worst.final
    return Ending(worst.final, f"No replica is left. {worst.reason}")


def _spares(state: State) -> int:
    cluster = state.job.cluster
    is_queued_ahead = cluster.executor == "slurm" and cluster.is_confined and not state.attached
    return cluster.spares if is_queued_ahead else 0


def _wanted(state: State, jobs: dict[str, Slot]) -> dict[str, Slot]:
    """The oldest in each slot."""
    if state.ending:
        return {}
    wanted, depth = wanted_replicas(state), 1 + _spares(state)
    room = {s: depth for s in rollout_slots(state.job) if not wanted.isdisjoint(s.replicas)}
    room[TRAINER] = 0 if state.attached else max(2, depth)
    kept = {}
    for job_id, slot in jobs.items():
        if room.get(slot):
            room[slot] -= 1
            kept[job_id] = slot
    return kept
