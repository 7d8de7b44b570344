"""Whether the trainer and the replicas match in speed, and what to change if they don't."""

import math
from fnmatch import fnmatch

from hpc_rl.cluster.resources import gpu_counts
from hpc_rl.monitor.formatting import duration, summary_line
from hpc_rl.rollout.schedule import takes_turns
from hpc_rl.rundir.events import last_events
from hpc_rl.rundir.heartbeat import RecentLoad, Usage
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import State
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.backend import parse_backend

# Less than this says little.
_LEAST_SECONDS = 20
_LEAST_STEPS = 5
# The share of its time that a half may wait without remark.
_TOLERATED = 0.25


def advice(state: State, recent: RecentLoad, step: int) -> str:
    """Empty if they match, or it is too early to say."""
    job = state.job
    too_early = recent.seconds < _LEAST_SECONDS or step < _LEAST_STEPS
    if too_early or not recent.training or takes_turns(job):
        return ""
    waits, rest = 1 - recent.training / recent.seconds, 1 - recent.generating / recent.present
    have = parse_backend(job.rollout.backend).replicas
    # Seconds of generating for each second of training, however many replicas there are now.
    matching = max(1, math.ceil(recent.generating / recent.training - 0.1))
    if waits > _TOLERATED and rest > _TOLERATED:
        return _both_wait(state, waits, rest)
    if waits > _TOLERATED and matching > have:
        return _too_few(state, waits, have, matching)
    if waits > _TOLERATED and (up := recent.present / recent.seconds) < 0.9 * have:
        return (
            f"The trainer waits {waits:.0%} of the time, because only {up:.1f} of the {have} "
            "replicas are up on average."
        )
    # In synchronous training, each second more of generating is added to the step.
    if rest > _TOLERATED and matching < have and job.rollout.max_staleness:
        freed = (have - matching) * gpu_counts(state).replica
        gain = f", and free {freed:g} GPU(s)" if freed else ""
        return (
            f"The replicas wait {rest:.0%} of the time. About {matching} in place of {have} would "
            f"keep up with the trainer{gain}: `hpc-rl scale RUN {matching}`. Or give the trainer "
            "more ranks."
        )
    return ""


def _both_wait(state: State, waits: float, rest: float) -> str:
    rollout = state.job.rollout
    mend = f"rollout.max_staleness above {rollout.max_staleness}, in a new run,"
    if rollout.max_concurrent and rollout.max_concurrent < _window(state):
        mend = f"rollout.max_concurrent above {rollout.max_concurrent}"
    return (
        f"The halves hold each other up: the trainer waits {waits:.0%} of the time, and the "
        f"replicas {rest:.0%}. {mend} could make steps up to {1 / (1 - min(waits, rest)):.1f} "
        "times as fast."
    )


def _too_few(state: State, waits: float, have: int, matching: int) -> str:
    lead = f"The trainer waits for rollouts {waits:.0%} of the time."
    # A replica with no task is of no use.
    most = state.job.rollout.max_concurrent or _window(state)
    if most <= have:
        return f"{lead} Only {most} tasks may run at once, so more replicas would not help."
    useful = min(matching, most)
    gain = min(1 / (1 - waits), useful / have)
    if not state.job.rollout.max_staleness:
        gain = 1 / (1 - waits + waits * have / useful)
    return (
        f"{lead} {useful} replicas in place of {have} could make steps up to {gain:.1f} times as "
        f"fast: `hpc-rl scale RUN {useful}`."
    )


def _window(state: State) -> int:
    return (state.job.rollout.max_staleness + 1) * state.job.trainer.batch_size


# MERGED: Why a job is queued, and why a step does not come.

# By Slurm's name for the reason. The first that fits holds.
_QUEUE_REASONS = {
    "Priority": "jobs of higher priority are ahead",
    "Resources": "it is next, once nodes are free",
    "Dependency": "it waits for another job",
    "DependencyNeverSatisfied": "the job that it waits for has failed, so it will never start",
    "BeginTime": "its start is delayed, as for two minutes after a requeue",
    "ReqNodeNotAvail*": "nodes are down or reserved; before maintenance, a shorter time may fit",
    "Nodes required*": "nodes are down, or kept for another partition",
    "Reservation": "its reservation has not begun",
    "Partition[DI]*": "the partition is closed",
    "Partition*": "it asks for more than the partition allows, so it will never start",
    "*PerJob*": "it asks for more than one job may have, so it will never start",
    "JobArrayTaskLimit": "the array's limit on running tasks is reached",
    "Assoc*": "your account is at a limit",
    "QOS*": "you are at a limit of the QOS",
    "Max*": "you are at a limit of the QOS",
}
# A step is overdue after this long, and this many times as long as usual.
_OVERDUE_SECONDS = 10
_OVERDUE_STEPS = 3


def why_queued(reason: str) -> str:
    """In brackets, after a space. Empty if Slurm gives none."""
    meanings = (meaning for name, meaning in _QUEUE_REASONS.items() if fnmatch(reason, name))
    return f" ({': '.join(filter(None, [reason, next(meanings, '')]))})" if reason else ""


def why_overdue(run: RunDir, job: Job, usage: Usage, step_seconds: float, activity: str) -> str:
    """Empty unless a step is overdue."""
    quiet = usage.time - usage.progress_at
    if quiet < max(_OVERDUE_SECONDS, _OVERDUE_STEPS * step_seconds):
        return ""
    lead = f"No progress for {duration(quiet)}."
    if not activity.startswith(("waiting", "evaluating")):
        return f"{lead} trainer.step_timeout allows {duration(job.trainer.step_timeout)}."
    return " ".join([lead, *_backlog(job, usage), *_failures(run, usage.progress_at)])


def _backlog(job: Job, usage: Usage) -> list[str]:
    backlog, facts = usage.backlog, []
    if backlog.running:
        facts.append(
            f"{backlog.finished} group(s) are finished, of {job.trainer.batch_size} a step, and "
            f"{backlog.running} task(s) run, the oldest for {duration(backlog.longest_s)}. "
            f"rollout.timeout allows {duration(job.rollout.timeout)}."
        )
    if backlog.running and backlog.finished >= job.trainer.batch_size:
        facts.append("rollout.max_staleness lets no more overtake the oldest.")
    if backlog.loading:
        facts.append(f"{backlog.loading} replica(s) are loading weights.")
    if backlog.evaluations:
        facts.append(f"{backlog.evaluations} evaluation(s) are open.")
    return facts


def _failures(run: RunDir, since: float) -> list[str]:
    errors = [e["error"] for e in last_events(run) if "error" in e and e["time"] > since]
    if not errors:
        return []
    last = summary_line(errors[-1]).removeprefix("Traceback (most recent call last): ")
    return [f"At least {len(errors)} attempt(s) have failed meanwhile. The last: {last}"]
