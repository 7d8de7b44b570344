"""The summary of a group that the journal keeps for good."""

from statistics import fmean, pstdev

from msgspec.structs import replace

from hpc_rl.lm.rewards.scores import as_score
from hpc_rl.lm.rollout.workflow_engine import GroupSettings
from hpc_rl.lm.rollout.workflows import mixed_rewards
from hpc_rl.lm.sample import Sample, Status
from hpc_rl.rundir.journal.records import GroupSummary


def summary_of(
    rollouts: list[list[Sample]], row: int, dataset: str, settings: GroupSettings
) -> GroupSummary:
    """A rollout counts once, with the mean reward of its siblings."""
    samples = [sample for siblings in rollouts for sample in siblings]
    truncated = sum(any(_is_cut_off(each, settings) for each in siblings) for siblings in rollouts)
    longest = max(sample.response_length for sample in samples)
    summary = GroupSummary(row, dataset, len(rollouts), truncated, longest)
    if any(sample.reward is None for sample in samples):
        return summary
    rewards = [fmean(as_score(each.reward) for each in siblings) for siblings in rollouts]
    return replace(
        summary,
        mean=fmean(rewards),
        low=min(rewards),
        high=max(rewards),
        std=pstdev(rewards),
        is_mixed=mixed_rewards(samples),
    )


def _is_cut_off(sample: Sample, settings: GroupSettings) -> bool:
    """In an environment, it is normal for an episode to end at a limit. Its replies count."""
    if settings.workflow == "env":
        return sample.longest_turn >= settings.sampling.max_new_tokens
    return sample.status == Status.TRUNCATED
