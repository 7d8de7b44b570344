"""Turning trajectories into steps to train on, with their advantages."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hpc_rl.algorithms.advantages import generalized_advantages
from hpc_rl.control.fragment import PackedTrajectories
from hpc_rl.control.policies.actor_critic import ActorCritic
from hpc_rl.control.policies.spaces import DiscreteActions
from hpc_rl.spec.sections.trainer import TrainerSettings


class Steps(NamedTuple):
    """One module's environment steps, ready for the loss. Every shape begins with [steps]."""

    observations: list[Tensor]
    actions: Tensor
    behaviour_logprobs: Tensor
    proximal_logprobs: Tensor
    advantages: Tensor
    value_targets: Tensor

    def select(self, rows: Tensor) -> "Steps":
        return Steps([each[rows] for each in self.observations], *(each[rows] for each in self[1:]))


def concatenated(parts: Sequence[Steps]) -> Steps:
    observations = zip(*(part.observations for part in parts), strict=True)
    others = zip(*(part[1:] for part in parts), strict=True)
    return Steps(list(map(torch.cat, observations)), *map(torch.cat, others))


def no_steps(module: ActorCritic) -> Steps:
    spaces = module.description.spaces
    if isinstance(spaces.actions, DiscreteActions):
        actions = np.empty((0, len(spaces.actions.sizes)), np.int64)
    else:
        actions = np.empty((0, spaces.actions.outputs), np.float32)
    nothing = module.tensor(np.empty(0, np.float32))
    return Steps(list(map(module.tensor, spaces.blank(0))), module.tensor(actions), *[nothing] * 4)


@torch.no_grad()
def steps_of(packed: PackedTrajectories, module: ActorCritic, settings: TrainerSettings) -> Steps:
    """Values and proximal log-probabilities are the trainer's own, so they are never stale."""
    tensor, lengths = module.tensor, packed.lengths
    last_rows = (lengths + 1).cumsum() - 1
    observations = [tensor(np.delete(each, last_rows, axis=0)) for each in packed.observations]
    actions, rewards = tensor(packed.actions), tensor(packed.rewards)
    logprobs, _, values = module.score_actions(observations, actions)
    next_values, last_steps = values.roll(-1), tensor(lengths.cumsum() - 1)
    next_values[last_steps] = module([tensor(each[last_rows]) for each in packed.observations])[1]
    if module.description.shape.normalize_returns:
        rewards = module.earned.scaled(rewards)

    # A column for each trajectory. The zeros below a short one add nothing to its advantages.
    places = np.arange(lengths.max())
    present, is_last = places < lengths[:, None], places == lengths[:, None] - 1
    filled, ended = tensor(present), packed.terminated[:, None]
    advantages = generalized_advantages(
        _in_columns(rewards, filled),
        _in_columns(values, filled),
        _in_columns(next_values, filled),
        terminated=tensor(is_last & ended).T,
        truncated=tensor(is_last & ~ended).T,
        gamma=settings.gamma,
        lam=settings.gae_lambda,
    ).T[filled]
    behaviour = tensor(packed.logprobs)
    return Steps(observations, actions, behaviour, logprobs, advantages, values + advantages)


def _in_columns(values: Tensor, filled: Tensor) -> Tensor:
    return values.new_zeros(filled.shape).masked_scatter(filled, values).T
