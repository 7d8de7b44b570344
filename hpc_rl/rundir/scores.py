"""An evaluation's metrics, in which a rollout that has no score counts as failed.

A failed rollout has not passed. It earns 0, or the lowest reward of any evaluation so far if that
is less, so failing never raises a score.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hpc_rl.stats import Count, Distribution, Mean, MetricValues, Stats

# The prefix of a reward's range. No data set or module has a colon in its name.
_RANGE = "range:"


class EvaluationSize(NamedTuple):
    """The number of tasks and rollouts in a whole evaluation."""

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
    """By metric, the lowest value below 0 among those in `lowest` and those in `stats`."""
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
    """`stats` cover the rollouts that were scored, and `lowest` covers earlier evaluations."""
    lowest = with_lowest(lowest, stats)
    by_set: dict[str, Stats] = {name: {} for name in ("", *size.tasks)}
    for key, stat in stats.items():
        dataset, _, name = key.partition("/")
        if name and dataset in size.tasks:
            by_set[dataset][name] = stat
        else:
            by_set[""][key] = stat
    metrics = _set_metrics(by_set.pop(""), sum(size.tasks.values()), size, lowest)
    if metrics["reward"] is not None:
        for own in by_set.values():
            own.setdefault("reward", Mean(0, 0))
        if metrics["failed"]:
            metrics["failed_reward"] = lowest.get("reward", 0.0)
    for dataset, own in by_set.items():
        found = _set_metrics(own, size.tasks[dataset], size, lowest)
        metrics |= {f"{dataset}/{name}": value for name, value in found.items()}
    return metrics


def ranking_key(
    metrics: MetricValues, rollouts: int, lowest: Mapping[str, float]
) -> tuple[float, float]:
    """The key by which evaluations are compared: the reward, then the number of scored rollouts.

    Failures are counted at today's lowest reward: a later evaluation may have found a lower one.
    """
    reward, count, failed, failed_reward = (
        metrics.get(name) or 0 for name in ("reward", "count", "failed", "failed_reward")
    )
    scored = count - failed
    total = reward * count - failed * failed_reward + (rollouts - scored) * lowest.get("reward", 0)
    return total / rollouts, scored


def _set_metrics(
    stats: Stats, tasks: int, size: EvaluationSize, lowest: Mapping[str, float]
) -> MetricValues:
    scored, count = stats.get("count", Count(0)).total, tasks * size.samples
    failed = count - scored
    metrics: MetricValues = {"reward": None, "count": count, "failed": failed}
    metrics |= {f"pass@{k}": 0.0 for k in size.pass_at}
    for name, stat in stats.items():
        if name.startswith("pass@"):
            metrics[name] = stat.total / tasks
        elif isinstance(stat, Mean):
            metrics |= stat.merged(Mean(failed * lowest.get(name, 0), failed)).metrics(name)
    return metrics
