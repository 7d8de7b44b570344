"""Advice on a slow run: whether the trainer and replicas match, and why a step is overdue."""

import math

from hpc_rl.cluster.resources import gpu_counts, takes_turns
from hpc_rl.monitor.formatting import duration, summary_line
from hpc_rl.rundir.events import last_events
from hpc_rl.rundir.heartbeat import RecentLoad, Usage
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import State
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.backend import parse_backend

# A shorter measurement is not reliable.
_MIN_SECONDS = 20
_MIN_STEPS = 5
# The share of time that the trainer or the replicas may wait before there is any advice.
_TOLERATED = 0.25
# A step is overdue after this long, and this many times as long as usual.
_OVERDUE_SECONDS = 10
_OVERDUE_STEPS = 3


def advice(state: State, recent: RecentLoad, step: int) -> str:
    """What to change. Empty if the trainer and replicas match in speed, or it is too early."""
    job = state.job
    too_early = recent.seconds < _MIN_SECONDS or step < _MIN_STEPS
    if too_early or not recent.training or takes_turns(job) or job.trainer.is_supervised:
        return ""
    waits, idle = 1 - recent.training / recent.seconds, 1 - recent.generating / recent.present
    have = parse_backend(job.rollout.backend).replicas
    # Seconds of generating for each second of training, however many replicas there are now.
    matching = max(1, math.ceil(recent.generating / recent.training - 0.1))
    if waits > _TOLERATED and idle > _TOLERATED:
        return _both_wait(state, waits, idle)
    if job.rollout.autoscale and not state.scaled_by_hand:
        is_held_back = waits > _TOLERATED and matching > have == job.rollout.autoscale.max
        return (
            f"The trainer waits {waits:.0%} of the time. Raise rollout.autoscale.max."
            * is_held_back
        )
    if waits > _TOLERATED and matching > have:
        return _too_few_replicas(state, waits, have, matching)
    if waits > _TOLERATED and (up := recent.present / recent.seconds) < 0.9 * have:
        return (
            f"The trainer waits {waits:.0%} of the time, because only {up:.1f} of the {have} "
            "replicas are up on average."
        )
    # In synchronous training, each second more of generating is added to the step.
    if idle > _TOLERATED and matching < have and job.rollout.max_staleness:
        freed = (have - matching) * gpu_counts(state).replica
        gain = f", and free {freed:g} GPU(s)" if freed else ""
        return (
            f"The replicas wait {idle:.0%} of the time. About {matching} in place of {have} would "
            f"keep up with the trainer{gain}: `hpc-rl scale RUN {matching}`. Or give the trainer "
            "more ranks."
        )
    return ""


def _both_wait(state: State, waits: float, idle: float) -> str:
    rollout = state.job.rollout
    fix = f"rollout.max_staleness above {rollout.max_staleness}, in a fork,"
    if rollout.max_concurrent and rollout.max_concurrent < _window(state):
        fix = f"rollout.max_concurrent above {rollout.max_concurrent}"
    return (
        f"The trainer and the replicas wait for each other: the trainer {waits:.0%} of the time, "
        f"and the replicas {idle:.0%}. {fix} could make steps up to "
        f"{1 / (1 - min(waits, idle)):.1f} times as fast."
    )


def _too_few_replicas(state: State, waits: float, have: int, matching: int) -> str:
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
        facts.append("The step must wait for the oldest, because of rollout.max_staleness.")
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
