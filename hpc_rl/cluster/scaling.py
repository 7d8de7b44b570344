"""Pure functions that say how many replicas and trainer nodes a run should ask for."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hpc_rl.spec.sections.rollout import AutoscaleSettings

# Replicas are added while the trainer waits for more than the first share of the time, and given
# back while it waits for less than the second.
_GROW_ABOVE, _SHRINK_BELOW = 0.1, 0.05
_HEADROOM = 1.15
# Added replicas stay if they give this much of the speed that they would give at best.
_LEAST_GAIN = 0.25
# For so many measurements, a size that has proved wrong is not tried again.
_HOLD = 30
# A larger trainer has at least this many times the nodes, and saves this many times its restart.
_LEAST_GROWTH, _PAYBACK = 1.5, 3


class Measurement(NamedTuple):
    """How some whole steps went. All but `steps` are in seconds."""

    steps: int
    seconds: float
    training: float
    # Summed over the replicas that make training rollouts.
    present: float
    generating: float

    @property
    def waiting_share(self) -> float:
        return 1 - self.training / self.seconds


class CurrentReplicas(NamedTuple):
    """The replicas that a run has, without those that only evaluate."""

    wanted: int
    # The numbers of those that are at work, from 0 and in order.
    serving: Sequence[int]
    # More could have no task.
    most_useful: int
    # How many share a job. A node is asked for and given back whole.
    per_job: int = 1
    # How many have a job, if Slurm has refused one.
    accepted: int | None = None


class Scaling(NamedTuple):
    """A number of replicas with its reason, and what the next decision has to remember."""

    replicas: int
    reason: str = ""
    # The number before the last change, and the steps a second that it gave.
    before: tuple[int, float] | None = None
    floor: int = 0
    ceiling: float = math.inf
    # How many more measurements `floor` and `ceiling` hold for.
    hold: int = 0


def within_limits(settings: AutoscaleSettings, wanted: int, gpu_hours: float) -> Scaling | None:
    """The size that the settings force, whatever has been measured."""
    if settings.gpu_hours is not None and gpu_hours >= settings.gpu_hours:
        spent = f"the {settings.gpu_hours:g} GPU-hours of rollout.autoscale are spent"
        return Scaling(settings.min, spent)
    allowed = settings.clamp(wanted)
    return Scaling(allowed, "rollout.autoscale has other limits") if allowed != wanted else None


def next_scaling(
    settings: AutoscaleSettings, last: Scaling, now: CurrentReplicas, measured: Measurement
) -> Scaling:
    """It asks for more only once all that it has asked for are at work, and at most doubles."""
    have, unit, waits = now.wanted, now.per_job, measured.waiting_share
    rate, matching = measured.steps / measured.seconds, measured.generating / measured.training
    same = last._replace(replicas=have, hold=last.hold - 1)
    if last.hold <= 0:
        same = Scaling(have, last.reason, last.before)

    def bounded(count: float) -> int:
        whole_jobs = math.ceil(count / unit) * unit
        most = min(settings.max, same.ceiling, now.most_useful)
        return int(max(settings.min, min(max(whole_jobs, same.floor), most)))

    if now.accepted is not None:
        fewer = max(settings.min, min(now.accepted, have - unit))
        return Scaling(fewer, "Slurm takes no more jobs", ceiling=fewer, hold=_HOLD)
    if waits < _SHRINK_BELOW:
        # The highest numbers go first, and lower ones may still be queued.
        needed = max(1, math.ceil(matching * _HEADROOM))
        if needed <= len(now.serving) and (fewer := bounded(now.serving[needed - 1] + 1)) < have:
            idle = 1 - measured.generating / measured.present
            reason = f"the replicas waited {idle:.0%} of the time"
            return same._replace(replicas=fewer, reason=reason, before=(have, rate))
    if measured.present < 0.95 * have * measured.seconds:
        return same
    earlier, earlier_rate = last.before or (have, rate)
    same = same._replace(before=None)
    if waits <= _GROW_ABOVE:
        return same
    reason = f"the trainer waited {waits:.0%} of the time"
    if earlier > have:
        return Scaling(min(earlier, settings.max), reason, floor=earlier, hold=_HOLD)
    if earlier < have and rate / earlier_rate - 1 < _LEAST_GAIN * (have / earlier - 1):
        reason = f"{have} made the steps only {rate / earlier_rate:.2f} times as fast as {earlier}"
        return Scaling(max(earlier, settings.min), reason, ceiling=earlier, hold=_HOLD)
    if (more := bounded(min(matching * _HEADROOM, 2 * have))) > have and matching > have:
        return same._replace(replicas=more, reason=reason, before=(have, rate))
    return same


def larger_trainer(
    sizes: Sequence[int],
    nodes: int,
    measured: Measurement,
    most_replicas: float,
    steps_left: int,
    restart_seconds: float,
) -> int:
    """The fewest nodes that are worth a restart, or 0. Steps are no faster than their rollouts."""
    step, training = measured.seconds / measured.steps, measured.training / measured.steps
    rollouts = measured.generating / measured.steps / most_replicas if most_replicas else 0
    for size in sizes:
        saved = min(training * (1 - nodes / size), step - rollouts)
        is_felt = saved > _GROW_ABOVE * step and saved * steps_left > _PAYBACK * restart_seconds
        if size >= _LEAST_GROWTH * nodes and is_felt:
            return size
    return 0
