"""Advantages: from a group's rewards, or token by token from PPO's critic."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hpc_rl.algorithms.advantages import (
    generalized_advantages,
    group_advantages,
    leave_one_out_advantages,
    overlong_penalty,
)
from hpc_rl.algorithms.user_functions import load_function
from hpc_rl.errors import RunError
from hpc_rl.lm.sample import Sample
from hpc_rl.lm.training.packing import TokenLayout
from hpc_rl.lm.training.row_part import RowPart
from hpc_rl.spec.sections.trainer import ADVANTAGES, TrainerSettings
from hpc_rl.stats import Mean, Stats, merge
from hpc_rl.train.ranks import Ranks


class AdvantageEstimator:
    """Turns rewards into advantages, one group at a time, so the number of ranks has no effect."""

    def __init__(self, settings: TrainerSettings, max_new_tokens: int) -> None:
        self._settings = settings
        self._limit = max_new_tokens
        self._custom = None
        if settings.advantage not in ADVANTAGES:
            self._custom = load_function("trainer.advantage", settings.advantage)

    def assign(self, group: list[Sample]) -> tuple[list[float], Stats]:
        """Each sample's advantage, or for GAE the reward that its last token earns."""
        reported = {"reward": [sample.reward or 0.0 for sample in group]}
        rewards = reported["reward"]
        if self._settings.overlong_buffer:
            penalties = reported["overlong_penalty"] = list(map(self._penalty, group))
            rewards = [reward - each for reward, each in zip(rewards, penalties, strict=True)]
        if self._custom:
            reported["reward"], advantages = self._call_custom(group, rewards)
        else:
            advantages = self._built_in(group, rewards)
        return advantages, _by_rollout(group, reported)

    def _penalty(self, sample: Sample) -> float:
        """The overlong penalty of its longest turn, since the limit applies to one generation."""
        turns = (len(list(run)) for sampled, run in groupby(sample.loss_mask) if sampled)
        buffer = self._settings.overlong_buffer * self._limit
        return overlong_penalty(max(turns, default=0), self._limit, buffer)

    def _built_in(self, group: list[Sample], rewards: list[float]) -> list[float]:
        if self._settings.advantage == "gae":
            return rewards
        if len(set(rewards)) == 1:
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

    def _call_custom(self, group: list[Sample], rewards: list[float]) -> tuple[list[float], ...]:
        assert self._custom
        pairs = zip(group, rewards, strict=True)
        answer = self._custom([replace(sample, reward=reward) for sample, reward in pairs])
        try:
            raw, processed = ([float(each) for each in column] for column in answer)
        except (TypeError, ValueError):
            raw = processed = []
        if len(raw) == len(processed) == len(group) and all(map(math.isfinite, raw + processed)):
            return raw, processed
        raise RunError(
            f"trainer.advantage {self._settings.advantage} must return (rewards, advantages), each "
            f"with a finite number for every sample. For the {len(group)} samples of group "
            f"{group[0].group_index} it returned {answer!r:.200}."
        )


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


class Critic(nn.Module):
    """A causal model with a value head in place of its output layer. Values start at 0."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.body = network.base_model
        width = network.get_output_embeddings().in_features
        self.head = nn.Linear(width, 1, dtype=network.dtype)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, layout: TokenLayout, ranks: Ranks) -> Tensor:
        """The value of the state in which each trained token was chosen. `ranks` share the row."""
        part = RowPart(layout, self.body, ranks)
        hidden = self.body(**part.inputs, use_cache=False).last_hidden_state
        return part.with_other_parts(self.head(part.at_predictors(hidden)).squeeze(-1).float())


def token_advantages(
    values: Sequence[Tensor], rewards: Sequence[float], *, gamma: float, lam: float
) -> list[Tensor]:
    """GAE over each sample's trained tokens. The last one earns the reward, and is terminal."""
    if not values:
        return []
    table = pad_sequence(list(values))
    lengths = torch.tensor([len(each) for each in values])
    ends = torch.arange(len(table))[:, None] == lengths - 1
    earned = ends * torch.tensor(rewards)
    advantages = generalized_advantages(
        earned, table, table.roll(-1, 0), ends, torch.zeros_like(ends), gamma=gamma, lam=lam
    )
    return [column[: len(each)] for column, each in zip(advantages.T, values, strict=True)]
