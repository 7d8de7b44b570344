"""An evaluation's figures, in which a rollout that has no score counts as failed.

A failed rollout has not passed. It earns 0, or the lowest reward of any evaluation so far if that
is less, so failing never raises a score.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hpc_rl.stats import Count, Distribution, Mean, MetricValues, Stats

# No data set or module has a colon in its name.
_RANGE = "range:"


class EvaluationSize(NamedTuple):
    """What a whole evaluation consists of."""

    # How many prompts or episodes each data set has. A single set has no name.
    tasks: Mapping[str, int]
    # The rollouts of each task.
    samples: int = 1
    pass_at: Sequence[int] = ()


def reward_stats(name: str, rewards: Sequence[float]) -> Stats:
    """The mean of one task's rewards, and their range if the mean would hide a negative one."""
    stats: Stats = {name: Mean(sum(rewards), len(rewards))}
    if min(rewards) < 0:
        stats[_RANGE + name] = Distribution.of(rewards)
    return stats


def with_lowest(lowest: Mapping[str, float], stats: Stats) -> dict[str, float]:
    """By figure, the lowest value below 0: of those in `lowest` and those in `stats`."""
    found = dict(lowest)
    for key, stat in stats.items():
        if isinstance(stat, Count):
            continue
        name = key.removeprefix(_RANGE)
        value = stat.low if isinstance(stat, Distribution) else stat.total / (stat.weight or 1)
        if value < found.get(name, 0):
            found[name] = value
    return found


def evaluation_metrics(
    stats: Stats, size: EvaluationSize, lowest: Mapping[str, float]
) -> MetricValues:
    """`stats` are of the rollouts that were scored, and `lowest` is of earlier ones."""
    lowest = with_lowest(lowest, stats)
    by_set: dict[str, Stats] = {name: {} for name in ("", *size.tasks)}
    for key, stat in stats.items():
        dataset, _, name = key.partition("/")
        if name and dataset in size.tasks:
            by_set[dataset][name] = stat
        else:
            by_set[""][key] = stat
    figures = _of_set(by_set.pop(""), sum(size.tasks.values()), size, lowest)
    if figures["reward"] is not None:
        for own in by_set.values():
            own.setdefault("reward", Mean(0, 0))
        if figures["failed"]:
            figures["failed_reward"] = lowest.get("reward", 0.0)
    for dataset, own in by_set.items():
        found = _of_set(own, size.tasks[dataset], size, lowest)
        figures |= {f"{dataset}/{name}": value for name, value in found.items()}
    return figures


def ranking_key(
    figures: MetricValues, rollouts: int, lowest: Mapping[str, float]
) -> tuple[float, float]:
    """Of a finished evaluation: its reward by what a failure earns now, then its scored rollouts.

    A later evaluation may have shown that a reward can be lower than this one assumed.
    """
    reward, count, failed, earned = (
        figures.get(name) or 0 for name in ("reward", "count", "failed", "failed_reward")
    )
    scored = count - failed
    total = reward * count - failed * earned + (rollouts - scored) * lowest.get("reward", 0)
    return total / rollouts, scored


def _of_set(
    stats: Stats, tasks: int, size: EvaluationSize, lowest: Mapping[str, float]
) -> MetricValues:
    scored, count = stats.get("count", Count(0)).total, tasks * size.samples
    failed = count - scored
    figures: MetricValues = {"reward": None, "count": count, "failed": failed}
    figures |= {f"pass@{k}": 0.0 for k in size.pass_at}
    for name, stat in stats.items():
        if name.startswith("pass@"):
            figures[name] = stat.total / tasks
        elif isinstance(stat, Mean):
            figures |= stat.merged(Mean(failed * lowest.get(name, 0), failed)).metrics(name)
    return figures
