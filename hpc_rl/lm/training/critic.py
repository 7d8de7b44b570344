"""PPO's critic, and the advantages that follow from its values."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hpc_rl.algorithms.advantages import generalized_advantages
from hpc_rl.lm.training.packing import PerToken, TokenLayout
from hpc_rl.lm.training.row_part import RowPart
from hpc_rl.spec.sections.trainer import TrainerSettings
from hpc_rl.train.objective import standardised
from hpc_rl.train.ranks import Ranks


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


def critic_advantages(
    values: PerToken, rewards: PerToken, settings: TrainerSettings, ranks: Ranks
) -> tuple[PerToken, PerToken]:
    """Each trained token's advantage by GAE, and its value target. A sample's last is terminal."""
    found = _gae(list(values.values()), [rewards[each] for each in values], settings)
    targets = {each: values[each] + gain for each, gain in zip(values, found, strict=True)}
    if settings.scale_advantages:
        scaled = standardised(torch.cat([torch.empty(0), *found]), ranks)
        found = list(scaled.split([len(each) for each in found]))
    return dict(zip(values, found, strict=False)), targets


def _gae(values: list[Tensor], rewards: list[Tensor], settings: TrainerSettings) -> list[Tensor]:
    if not values:
        return []
    table = pad_sequence(values)
    ends = torch.arange(len(table))[:, None] == torch.tensor([len(each) for each in values]) - 1
    advantages = generalized_advantages(
        pad_sequence(rewards),
        table,
        table.roll(-1, 0),
        ends,
        torch.zeros_like(ends),
        gamma=settings.gamma,
        lam=settings.gae_lambda,
    )
    return [column[: len(each)] for column, each in zip(advantages.T, values, strict=True)]
