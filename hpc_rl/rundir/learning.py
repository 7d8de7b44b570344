"""A step's metrics of learning: of the groups in its batch, and of the tasks that gave none."""

from collections.abc import Iterable

from hpc_rl.rundir.journal import records
from hpc_rl.rundir.journal.records import FinishedTask, GroupSummary, Record
from hpc_rl.stats import Count, Mean, MetricValues, Stats, merge, metrics_of

_UNFILTERED = "unfiltered_"


def untrained_stats(record: Record) -> Stats:
    """What a record adds to the next step's metrics."""
    match record:
        case records.TasksRested(_, rows):
            return {"rested": Count(len(rows))}
        case records.LostTask(task, True, timed_out) if task.eval_step is None:
            return _failure_stats(timed_out)
        case records.RejectedTask(task, _, cause, _, summary) if task.eval_step is None:
            stats: Stats = {"rejected": Count(1), f"rejected/{cause or 'other'}": Count(1)}
            if cause in ("error", "timeout"):
                stats |= _failure_stats(cause == "timeout")
            return stats | (_unfiltered_stats(summary) if summary else {})
    return {}


def learning_metrics(
    batch: Iterable[FinishedTask], untrained: Stats, *, has_filter: bool
) -> MetricValues:
    groups = [group.summary for group in batch if group.summary]
    parts: list[Stats] = [{"rejected": Count(0), "failed_attempts": Count(0)}, untrained]
    parts += map(_group_stats, groups)
    parts += map(_spread_stats, groups)
    if has_filter:
        parts += map(_unfiltered_stats, groups)
    metrics = metrics_of(merge(parts))
    if groups:
        metrics["response_length_max"] = max(group.longest for group in groups)
    if scored := [group for group in groups if group.mean is not None]:
        metrics["reward_min"] = min(group.low for group in scored)
        metrics["reward_max"] = max(group.high for group in scored)
    return metrics


def before_filter(line: MetricValues) -> MetricValues:
    """A step's metrics as they would be with no filter, as far as that is known."""
    found = [name for name in line if name.startswith(_UNFILTERED)]
    return line | {name.removeprefix(_UNFILTERED): line[name] for name in found}


def _failure_stats(timed_out: bool) -> Stats:
    names = ["failed_attempts", "timed_out_attempts"] if timed_out else ["failed_attempts"]
    return dict.fromkeys(names, Count(1))


def _group_stats(group: GroupSummary) -> Stats:
    stats: Stats = {"truncated_share": Mean(group.truncated, group.rollouts)}
    return stats if group.mean is None else stats | {"mixed_share": Mean(group.is_mixed)}


def _spread_stats(group: GroupSummary) -> Stats:
    if group.mean is None:
        return {}
    stats: Stats = {"reward_std": Mean(group.std)}
    return stats | {f"{group.dataset}/reward": _reward(group)} if group.dataset else stats


def _unfiltered_stats(group: GroupSummary) -> Stats:
    stats = _group_stats(group) | {"reward": _reward(group)}
    return {_UNFILTERED + name: stat for name, stat in stats.items()}


def _reward(group: GroupSummary) -> Mean:
    return Mean(0, 0) if group.mean is None else Mean(group.mean * group.rollouts, group.rollouts)
