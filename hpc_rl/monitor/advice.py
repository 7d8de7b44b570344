"""Whether the trainer and the replicas match in speed, and what to change if they don't."""

import math

from hpc_rl.cluster.gpus import gpus_of
from hpc_rl.rollout.schedule import takes_turns
from hpc_rl.rundir.heartbeat import RecentLoad
from hpc_rl.rundir.state import State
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
        freed = (have - matching) * gpus_of(state).replica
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
