"""Pure functions that decide which jobs a run should have, given those that it has."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from hpc_rl.cluster.executors import ACTIVE_PHASES, LIVE_PHASES, JobRequest, JobStatus
from hpc_rl.cluster.resources import layout_of, replica_count, rollout_slots, served_slots
from hpc_rl.cluster.slurm.commands import array_id
from hpc_rl.rundir.state import (
    OTHER_TRAINER,
    TRAINER,
    BadNode,
    CrashRecord,
    Ending,
    ExitReason,
    Slot,
    State,
    served_name,
)

JobStatuses = Mapping[str, JobStatus]

# How long new jobs stay away from a node where one failed to start.
_AVOID_NODE_SECONDS = 3600


class MissingJobs(NamedTuple):
    """The jobs that have to be submitted."""

    trainer: bool = False
    # A second trainer job, queued behind the one that runs. It starts however that one ends.
    successor: bool = False
    # The first replica of each job that is missing.
    replicas: tuple[int, ...] = ()
    served: tuple[Slot, ...] = ()


def review(
    state: State, seen: JobStatuses, exit_reasons: Mapping[str, ExitReason], now: float
) -> State:
    """The state after recording ended jobs, adopting untracked ones and dropping unwanted ones.

    A live job that is not in the result's `jobs` is to be cancelled. A job in `exit_reasons` counts
    as ended whatever the scheduler says, which is how a hung job is removed.
    """
    jobs: dict[str, Slot] = {}
    state = replace(state, bad_nodes=[bad for bad in state.bad_nodes if bad.until > now])
    for job_id, slot in state.jobs.items():
        if job_id not in seen or (seen[job_id].phase in LIVE_PHASES and job_id not in exit_reasons):
            jobs[job_id] = slot
        elif slot == OTHER_TRAINER:
            state = replace(state, larger_trainer=0)
        # A successor that was cancelled while its predecessor lives is simply queued again.
        elif not state.ending and slot not in jobs.values():
            state = _after_end(state, job_id, seen[job_id], exit_reasons.get(job_id), now)
    untracked = sorted(seen.keys() - state.jobs.keys(), key=lambda job_id: (len(job_id), job_id))
    jobs |= {
        job_id: seen[job_id].slot for job_id in untracked if seen[job_id].phase in ACTIVE_PHASES
    }
    state = replace(state, ending=state.ending or _run_ending(state))
    jobs = _wanted_jobs(state, jobs, seen)
    productive = {
        job_id: when
        for job_id, when in state.productive.items()
        if job_id in jobs and not _is_requeued(seen.get(job_id), now - when)
    }
    return replace(state, jobs=jobs, productive=productive)


def missing_jobs(state: State, seen: JobStatuses, queues: bool) -> MissingJobs:
    """The jobs that a state from `review` lacks, such as those of dead replicas."""
    if state.ending:
        return MissingJobs()
    trainers = [seen[job_id].phase for job_id, slot in state.jobs.items() if slot == TRAINER]
    filled, wanted = set(state.jobs.values()), wanted_replicas(state)
    missing = tuple(
        slot.index
        for slot in rollout_slots(state.job)
        if slot not in filled and not wanted.isdisjoint(slot.replicas)
    )
    served = tuple(slot for slot in wanted_served(state) if slot not in filled)
    # While the trainer's job is ending, it is not known which job they should wait for.
    is_ending = trainers[:1] == ["ending"]
    return MissingJobs(
        trainer=not trainers and not state.attached,
        successor=queues and trainers == ["running"],
        replicas=() if is_ending else missing,
        served=() if is_ending else served,
    )


def may_grow(state: State) -> bool:
    """Whether a larger job could take over from the trainer's."""
    cluster = state.job.cluster
    can_queue = cluster.executor == "slurm" and not (cluster.is_confined or state.attached)
    return can_queue and layout_of(state.job) == "array"


def lacks_larger_trainer(state: State) -> bool:
    is_wanted = state.larger_trainer and may_grow(state) and not (state.ending or state.refusal)
    return bool(is_wanted) and OTHER_TRAINER not in state.jobs.values()


def taken_over(state: State, job_id: str) -> State:
    """The larger job becomes the trainer's. The earlier one's successor is no longer wanted."""
    earlier = current_trainer(state)
    others = {job: slot for job, slot in state.jobs.items() if slot.role != "trainer"}
    trainers = {job_id: TRAINER} | ({earlier: OTHER_TRAINER} if earlier else {})
    return replace(state, jobs=trainers | others, larger_trainer=0)


def next_spares(state: State) -> JobRequest | None:
    """The next spare jobs to queue. Jobs that can't submit get their successors in advance."""
    chains: dict[Slot, list[str]] = {}
    for job_id, slot in state.jobs.items():
        chains.setdefault(slot, []).append(job_id)
    short = {s: array_id(ids[-1]) for s, ids in chains.items() if len(ids) <= _spare_count(state)}
    if not short:
        return None
    first = min(short, key=lambda slot: (len(chains[slot]), slot != TRAINER))
    indices = tuple(slot.index for slot, last in short.items() if last == short[first])
    return JobRequest(first.role, indices, after_end=short[first])


def spare_jobs(state: State, seen: JobStatuses) -> list[str]:
    """The jobs that are queued behind another of their slot, the latest first."""
    firsts = {slot: job_id for job_id, slot in reversed(state.jobs.items())}
    return [
        job_id
        for job_id, slot in reversed(state.jobs.items())
        if job_id != firsts[slot] and job_id in seen and seen[job_id].phase == "queued"
    ]


def awaited_jobs(state: State, seen: JobStatuses) -> list[str]:
    """The queued jobs of which one must start before an idle trainer is of use again."""
    others = {job_id: slot.role for job_id, slot in state.jobs.items() if slot.role != "trainer"}
    running = {role for job_id, role in others.items() if seen[job_id].phase == "running"}
    queued = [job_id for job_id in others if seen[job_id].phase != "running"]
    absent = [job for job in queued if served_name(others[job]) and others[job] not in running]
    return [job for job in absent if others[job] == others[absent[0]]] or queued


def current_trainer(state: State) -> str | None:
    return next((job_id for job_id, slot in state.jobs.items() if slot == TRAINER), None)


def wanted_replicas(state: State) -> set[int]:
    """All but those that have failed for good, or were cancelled."""
    return set(range(replica_count(state.job))) - _given_up(state).keys()


def usable_replicas(state: State, most: int) -> list[int]:
    """The indices that the first `most` generating replicas can have, without those given up."""
    first, given_up = state.job.eval.replicas, _given_up(state)
    return [index for index in range(first, first + most) if index not in given_up]


def wanted_served(state: State) -> list[Slot]:
    return [slot for slot in served_slots(state.job) if not crash_record_of(state, slot).final]


def crash_record_of(state: State, slot: Slot) -> CrashRecord:
    return next((each for each in state.crash_records if each.slot == slot), CrashRecord(slot))


def reset_crash_count(state: State, slot: Slot) -> State:
    """The trainer or a replica has made progress, so its earlier crashes no longer count."""

    def holds_it(other: Slot) -> bool:
        return other.role == slot.role and other.index <= slot.index < other.index + other.room

    kept = [record for record in state.crash_records if record.final or not holds_it(record.slot)]
    if kept == state.crash_records and not state.missed:
        return state
    return replace(state, missed=0, crash_records=kept)


def record_progress(state: State, job_id: str, now: float) -> State:
    """The job has trained a step or handed in a group. It may not have been adopted yet."""
    return replace(state, productive=state.productive | {job_id: now})


def may_retry_elsewhere(state: State, job_id: str) -> bool:
    """Whether a replicas' job that gives up is tried once more, since its node may be at fault."""
    slot, job = state.jobs.get(job_id, TRAINER), state.job
    can_choose = job.cluster.executor == "slurm" and not job.cluster.is_confined
    if slot.role == "trainer" or not (can_choose and job.rollout.restarts):
        return False
    return job_id not in state.productive and not crash_record_of(state, slot).moved


def record_crash(state: State, slot: Slot, how: str, exit_reason: ExitReason | None) -> State:
    """Counts a crash of the slot's job or process. After too many, the slot stays empty."""
    before, subject = crash_record_of(state, slot), str(slot).capitalize()
    crashes = before.crashes
    if exit_reason and exit_reason.cause == "gave up":
        reason = f"{subject} gave up:\n{exit_reason.reason}"
        return _with_record(state, replace(before, reason=reason, final="failed"))
    job = state.job
    allowed = job.trainer.max_crashes - 1 if slot == TRAINER else job.rollout.restarts
    again = f" {crashes + 1} times with no progress in between" if crashes else ""
    reason = f"{subject} crashed{again}. {how}:\n{exit_reason.reason if exit_reason else ''}"
    after = replace(before, crashes=crashes + 1, reason=reason)
    return _with_record(state, replace(after, final="failed" if 0 <= allowed <= crashes else None))


def _after_end(
    state: State, job_id: str, status: JobStatus, exit_reason: ExitReason | None, now: float
) -> State:
    slot, cause = status.slot, exit_reason.cause if exit_reason else None
    if status.phase == "cancelled" or (status.phase, cause) == ("unknown", "cancelled"):
        crashes = crash_record_of(state, slot).crashes
        reason = f"Job {job_id}, {slot}, was cancelled."
        return _with_record(state, CrashRecord(slot, crashes, reason, "cancelled"))
    if cause == "gave up" or (status.phase != "stopped" and cause in ("crash", None)):
        return _after_failure(state, job_id, status, exit_reason, now)
    return replace(state, missed=max(state.missed, exit_reason.missed if exit_reason else 0))


def _after_failure(
    state: State, job_id: str, status: JobStatus, exit_reason: ExitReason | None, now: float
) -> State:
    """A job that fails before it has done any work may have had a bad node."""
    slot, nodes = status.slot, (exit_reason and exit_reason.node) or status.nodes
    how = "" if status.phase == "running" else f" as {status.state}"
    after = record_crash(state, slot, f"Job {job_id} ended{how}", exit_reason)
    if not nodes or job_id in state.productive or state.job.cluster.executor != "slurm":
        return after
    known = next((bad for bad in state.bad_nodes if bad.names == nodes), None)
    if known and job_id in known.excused:
        return state
    if exit_reason and exit_reason.cause == "gave up" and may_retry_elsewhere(state, job_id):
        retry = CrashRecord(slot, reason=crash_record_of(after, slot).reason, moved=True)
        after = _with_record(after, retry)
    reason = f"Job {job_id}, {slot}, failed there before it had done any work."
    excused = known.excused if known else list(state.jobs)
    others = [bad for bad in state.bad_nodes if bad is not known]
    return replace(
        after, bad_nodes=[*others, BadNode(nodes, reason, now + _AVOID_NODE_SECONDS, excused)]
    )


def _is_requeued(status: JobStatus | None, seconds: float) -> bool:
    """Whether it was requeued in the last `seconds`. It then keeps its id, but starts afresh."""
    if not status or status.time_used is None:
        return False
    # Slurm counts whole seconds, and its answer took a moment.
    return status.time_used + 2 < seconds


def _with_record(state: State, record: CrashRecord) -> State:
    others = [other for other in state.crash_records if other.slot != record.slot]
    return replace(state, crash_records=[*others, record])


def _given_up(state: State) -> dict[int, CrashRecord]:
    finals = (record for record in state.crash_records if record.final)
    return {index: record for record in finals for index in record.slot.replicas}


def _run_ending(state: State) -> Ending | None:
    if (trainer := crash_record_of(state, TRAINER)).final:
        return Ending(trainer.final, trainer.reason)
    job, given_up = state.job, _given_up(state)
    # Supervised training has only the replicas that evaluate.
    first = 0 if job.trainer.is_supervised else job.eval.replicas
    needed = {"No replica is left.": [given_up.get(n) for n in range(first, replica_count(job))]}
    for slot in served_slots(job):
        lack = f"The served model {served_name(slot.role)} has no replica left."
        needed.setdefault(lack, []).append(crash_record_of(state, slot))
    for lack, records in needed.items():
        ended = [each for each in records if each and each.final]
        if ended and len(ended) == len(records):
            worst = max(ended, key=lambda each: each.final == "failed")
            assert worst.final
            return Ending(worst.final, f"{lack} {worst.reason}")
    return None


def _spare_count(state: State) -> int:
    cluster = state.job.cluster
    is_queued_ahead = cluster.executor == "slurm" and cluster.is_confined and not state.attached
    return cluster.spares if is_queued_ahead else 0


def _wanted_jobs(state: State, jobs: dict[str, Slot], seen: JobStatuses) -> dict[str, Slot]:
    """The oldest jobs of each slot, as many as the slot should have, and those that are leaving."""
    if state.ending:
        return {}
    wanted, depth = wanted_replicas(state), 1 + _spare_count(state)
    room = {s: depth for s in rollout_slots(state.job) if not wanted.isdisjoint(s.replicas)}
    room |= dict.fromkeys(wanted_served(state), depth)
    room[TRAINER] = 0 if state.attached else max(2, depth)
    room[OTHER_TRAINER] = int(bool(state.larger_trainer))
    is_drained = state.job.rollout.autoscale and not state.scaled_by_hand
    for job_id, slot in jobs.items():
        is_surplus = slot.role == "rollout" and slot.index >= replica_count(state.job)
        is_running = job_id in seen and seen[job_id].phase == "running"
        if is_running and (slot == OTHER_TRAINER or (is_drained and is_surplus)):
            room[slot] = 1
    kept = {}
    for job_id, slot in jobs.items():
        if room.get(slot):
            room[slot] -= 1
            kept[job_id] = slot
    return kept
