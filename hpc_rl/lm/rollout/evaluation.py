"""A language job's evaluation: its size, and what one prompt's rollouts add to it."""

from collections import Counter, defaultdict
from math import comb
from pathlib import Path
from statistics import fmean

from hpc_rl.lm.data.rows import EVAL_FILE, RowFile
from hpc_rl.lm.rewards.scores import as_score
from hpc_rl.lm.sample import Sample
from hpc_rl.rundir.scores import EvaluationSize, reward_stats
from hpc_rl.rundir.state import Inputs
from hpc_rl.spec.job import EvalSettings
from hpc_rl.stats import Count, Mean, Stats


def evaluation_size(inputs: Inputs, settings: EvalSettings) -> EvaluationSize:
    sizes = {"": inputs.eval_items}
    if inputs.eval_items and (rows := RowFile(Path(inputs.folder, EVAL_FILE)))[0].dataset:
        sizes = Counter(rows[number].dataset for number in range(len(rows)))
    return EvaluationSize(sizes, settings.samples, settings.pass_at)


def evaluation_stats(rollouts: list[list[Sample]], dataset: str, settings: EvalSettings) -> Stats:
    """One prompt's statistics. A rollout counts once, with the mean of its siblings.

    A named data set also gets a copy of them under its name.
    """
    rewards = [fmean(as_score(sample.reward) for sample in siblings) for siblings in rollouts]
    stats = reward_stats("reward", rewards) | {"count": Count(len(rewards))}
    passed = sum(reward >= settings.pass_reward for reward in rewards)
    for k in settings.pass_at:
        stats[f"pass@{k}"] = Mean(pass_at(k, passed, settings.samples))
    for name, values in _parts(rollouts).items():
        stats |= reward_stats(f"reward/{name}", values)
    named = {f"{dataset}/{name}": stat for name, stat in stats.items()}
    return stats | named if dataset else stats


def pass_at(k: int, passed: int, tries: int) -> float:
    """The chance that k of the tries, drawn without replacement, include one that passed."""
    return 1 - comb(tries - passed, k) / comb(tries, k)


def _parts(rollouts: list[list[Sample]]) -> dict[str, list[float]]:
    parts = defaultdict(list)
    for siblings in rollouts:
        for name in {name: None for sample in siblings for name in sample.reward_parts}:
            values = [each.reward_parts[name] for each in siblings if name in each.reward_parts]
            parts[name].append(fmean(values))
    return parts
