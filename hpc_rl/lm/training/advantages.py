"""From a batch's rewards to each token's advantage, or to each token's reward for the critic."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from hpc_rl.algorithms.advantages import (
    group_advantages,
    leave_one_out_advantages,
    overlong_penalty,
)
from hpc_rl.algorithms.user_functions import load_function
from hpc_rl.errors import RunError
from hpc_rl.lm.sample import Sample, decode_group
from hpc_rl.lm.training.packing import PerToken, example_of
from hpc_rl.spec.sections.rollout import Sampling
from hpc_rl.spec.sections.trainer import ADVANTAGES, TrainerSettings
from hpc_rl.stats import Count, Mean, Stats, merge

_DIGITS = 12


class AdvantageEstimator:
    """Turns rewards into advantages, one group at a time, so the number of ranks has no effect."""

    def __init__(self, settings: TrainerSettings, sampling: Sampling) -> None:
        self._settings = settings
        self._sampling = sampling
        self._custom = None
        if settings.advantage not in ADVANTAGES:
            self._custom = load_function("trainer.advantage", settings.advantage)

    def examples_of(self, groups: list[bytes]) -> tuple[PerToken, Stats]:
        """Each trained token's advantage, or for GAE its reward, and the batch's statistics."""
        credit: PerToken = {}
        parts: list[Stats] = []
        for group in map(decode_group, groups):
            amounts, stats = self._assign(group)
            for sample, amount in zip(group, amounts, strict=True):
                if example := example_of(sample, self._sampling.temperature or 1.0):
                    credit[example] = torch.from_numpy(amount[example.offsets]).float()
            lengths = Mean(sum(sample.response_length for sample in group), len(group))
            parts += [stats, kept_set_stats(group), {"response_length": lengths}]
        tokens = Count(sum(len(example.targets) for example in credit))
        # Where nothing is scored, the metric is there and empty.
        return credit, merge([*parts, {"tokens": tokens, "reward": Mean(0, 0)}])

    def _assign(self, group: list[Sample]) -> tuple[list[np.ndarray], Stats]:
        """For each sample, a number for each token of its response."""
        rewards = [sample.reward or 0.0 for sample in group]
        reported = {"reward": rewards} if all(each.reward is not None for each in group) else {}
        if self._settings.overlong_buffer:
            penalties = reported["overlong_penalty"] = list(map(self._penalty, group))
            rewards = [reward - each for reward, each in zip(rewards, penalties, strict=True)]
        if self._custom:
            reported["reward"], amounts = self._call_custom(group, rewards)
        elif self._settings.advantage == "gae":
            amounts = list(map(_token_rewards, group, rewards))
        else:
            amounts = self._by_turn(group, rewards)
        return amounts, _by_rollout(group, reported)

    def _penalty(self, sample: Sample) -> float:
        """The overlong penalty of its longest turn, since the limit applies to one generation."""
        limit = self._sampling.max_new_tokens
        return overlong_penalty(sample.longest_turn, limit, self._settings.overlong_buffer * limit)

    def _by_turn(self, group: list[Sample], rewards: list[float]) -> list[np.ndarray]:
        """Each turn's return, which leaves out what earlier turns earned, against the group's.

        A sample with fewer turns stands with its last. So if only last turns earn anything, every
        token gets what it would get with no turns at all.
        """
        returns = list(map(_returns, group, rewards))
        amounts = [np.zeros(sample.response_length) for sample in group]
        for turn in range(max(map(len, returns))):
            compared = [each[min(turn, len(each) - 1)] for each in returns]
            advantages = self._compare(group, [value for _, value in compared])
            for amount, (start, _), advantage, own in zip(
                amounts, compared, advantages, returns, strict=True
            ):
                if turn < len(own):
                    amount[start:] = advantage
        return amounts

    def _compare(self, group: list[Sample], rewards: list[float]) -> list[float]:
        if self._settings.advantage == "none" or len(set(rewards)) == 1:
            # Exactly 0: subtracting the mean would leave rounding errors.
            return [0.0] * len(rewards)
        columns = (
            torch.tensor(rewards, dtype=torch.float64),
            torch.tensor([sample.group_index for sample in group]),
            torch.tensor([sample.rollout_id for sample in group]),
        )
        if self._settings.advantage == "leave_one_out":
            return leave_one_out_advantages(*columns).tolist()
        return group_advantages(*columns, scale=self._settings.scale_advantages).tolist()

    def _call_custom(
        self, group: list[Sample], rewards: list[float]
    ) -> tuple[list[float], list[np.ndarray]]:
        assert self._custom
        pairs = zip(group, rewards, strict=True)
        answer = self._custom([replace(sample, reward=reward) for sample, reward in pairs])
        with suppress(TypeError, ValueError):
            raw, given = answer
            raw = [float(each) for each in raw]
            amounts = [
                np.broadcast_to(np.asarray(each, float), sample.response_length)
                for sample, each in zip(group, given, strict=True)
            ]
            if len(raw) == len(group) and np.isfinite(np.concatenate([raw, *amounts])).all():
                return raw, amounts
        raise RunError(
            f"trainer.advantage {self._settings.advantage} must return (rewards, advantages), each "
            "with a finite number for every sample. An advantage may also be a list, with a "
            f"number for each token of the response. For the {len(group)} samples of group "
            f"{group[0].group_index} it returned {answer!r:.200}."
        )


def _returns(sample: Sample, reward: float) -> list[tuple[int, float]]:
    """Where each turn begins in the response, and all that is earned from there on."""
    returns = [(0, reward)]
    for end, earned in sample.turn_rewards:
        if 1 in sample.loss_mask[end:]:
            # Rounded, or two equal returns that differ in their last bits would be told apart.
            returns.append((end, round(returns[-1][1] - earned, _DIGITS)))
    return returns


def _token_rewards(sample: Sample, reward: float) -> np.ndarray:
    """A turn's reward goes to its last trained token, and the rest to the sample's last."""
    rewards, trained = np.zeros(sample.response_length), np.flatnonzero(sample.loss_mask)
    for end, earned in sample.turn_rewards:
        rewards[trained[trained < end][-1:]] += earned
    rewards[trained[-1:]] += reward - rewards.sum()
    return rewards


def kept_set_stats(samples: Iterable[Sample]) -> Stats:
    """The mean size of the kept sets over the trained tokens that have one, if there are any."""
    ids = tokens = 0
    for sample in samples:
        if sample.kept_offsets is None or sample.removed:
            continue
        sizes = np.diff(sample.kept_offsets)
        if sample.loss_mask:
            sizes = sizes[np.asarray(sample.loss_mask, bool)]
        ids, tokens = ids + int(sizes.sum()), tokens + int(np.count_nonzero(sizes))
    return {"top_p_kept_vocab_per_token": Mean(ids, tokens)} if tokens else {}


def _by_rollout(group: Sequence[Sample], reported: dict[str, list[float]]) -> Stats:
    """Means in which a rollout counts once, however many siblings it has."""
    siblings = Counter(sample.rollout_id for sample in group)
    parts: list[Stats] = []
    for number, sample in enumerate(group):
        values = {name: column[number] for name, column in reported.items()}
        values |= {f"reward/{name}": value for name, value in sample.reward_parts.items()}
        share = 1 / siblings[sample.rollout_id]
        parts.append({name: Mean(share * value, share) for name, value in values.items()})
    return merge(parts)
