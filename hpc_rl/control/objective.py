"""PPO on fragments that may be stale."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, cast

import msgspec
import numpy as np
import torch
from torch import Tensor

from hpc_rl.algorithms.advantages import generalized_advantages
from hpc_rl.algorithms.losses import Actions, policy_loss
from hpc_rl.control.description import DESCRIPTION_FILE, WEIGHTS_FILE, Description
from hpc_rl.control.fragment import Fragment, decode_fragment
from hpc_rl.control.modules import ActorCritic
from hpc_rl.spec.trainer import Trainer
from hpc_rl.stats import Figures, Mean, Stats
from hpc_rl.train.objective import Objective, Plan, Share, standardised
from hpc_rl.train.ranks import Ranks
from hpc_rl.weights.export import Export, Piece

_RECENT_EPISODES = 100


class Steps(NamedTuple):
    """Every shape begins [steps]."""

    observations: Tensor
    actions: Tensor
    behaviour_logprobs: Tensor
    proximal_logprobs: Tensor
    advantages: Tensor
    value_targets: Tensor


class Minibatch(NamedTuple):
    steps: Steps
    # How many steps the update has, on all ranks.
    total: float


class PpoObjective(Objective[Minibatch]):
    env_steps: Tensor
    episodes: Tensor
    # The newest is last.
    recent_returns: Tensor

    def __init__(self, name: str, description: Description, settings: Trainer) -> None:
        super().__init__({name: ActorCritic(description)})
        self._name = name
        self._settings = settings
        self._policy_loss = policy_loss(settings)
        self.register_buffer("env_steps", torch.tensor(0))
        self.register_buffer("episodes", torch.tensor(0))
        self.register_buffer("recent_returns", torch.zeros(_RECENT_EPISODES, dtype=torch.float64))

    @property
    def _module(self) -> ActorCritic:
        return cast(ActorCritic, self.policy[self._name])

    def plan(self, share: Share) -> Plan[Minibatch]:
        fragments = [decode_fragment(data) for data in share.groups]
        self._count(fragments, share.ranks)
        parts = [self._no_steps(), *map(self._steps_of, fragments)]
        steps = Steps(*map(torch.cat, zip(*parts, strict=True)))
        if self._settings.scale_advantages:
            steps = steps._replace(advantages=standardised(steps.advantages, share.ranks))
        return Plan(self._updates(steps, fragments, share), {})

    def forward(self, micro_batch: Minibatch) -> tuple[Tensor, Stats]:
        steps, settings = micro_batch.steps, self._settings
        logprobs, entropies = self._module.judge(steps.observations, steps.actions)
        known = steps.proximal_logprobs, steps.behaviour_logprobs, steps.advantages
        sequences = torch.arange(len(logprobs), device=logprobs.device)
        policy_losses, stats = self._policy_loss(Actions(logprobs, *known, sequences))
        value_loss = (self._module.values(steps.observations) - steps.value_targets).square().sum()
        entropy = entropies.sum()
        loss = policy_losses.sum() + settings.value_weight * value_loss
        loss = loss - settings.entropy_weight * entropy
        stats["value_loss"] = Mean(value_loss.item(), len(logprobs))
        stats["entropy"] = Mean(entropy.item(), len(logprobs))
        return loss / micro_batch.total, stats

    def filler(self) -> Minibatch:
        return Minibatch(self._no_steps(), total=1)

    def save(self, folder: Path) -> None:
        self._module.save(folder / self._name)

    def export(self) -> Export:
        state = self._module.state_dict(keep_vars=True)

        def convert(*values: Tensor) -> dict[str, Tensor]:
            return {name: value.float() for name, value in zip(state, values, strict=True)}

        return Export(
            [Piece(list(state.values()), convert, f"{self._name}/{WEIGHTS_FILE}")],
            {f"{self._name}/{DESCRIPTION_FILE}": msgspec.json.encode(self._module.description)},
        )

    def figures(self, stats: Stats) -> Figures:
        recent = Mean(float(self.recent_returns.sum()), min(int(self.episodes), _RECENT_EPISODES))
        counters = {"env_steps": int(self.env_steps), "episodes": int(self.episodes)}
        return {**super().figures({"reward": recent, **stats}), **counters}

    def _count(self, fragments: list[Fragment], ranks: Ranks) -> None:
        mine = [(each.task, each.rewards.size, each.returns) for each in fragments]
        shares = ranks.gather(mine, list[tuple[int, int, list[float]]])
        for _, steps, returns in sorted(each for share in shares for each in share):
            self.env_steps += steps
            self.episodes += len(returns)
            known = torch.cat([self.recent_returns, self.recent_returns.new_tensor(returns)])
            self.recent_returns.copy_(known[-_RECENT_EPISODES:])

    @torch.no_grad()
    def _steps_of(self, fragment: Fragment) -> Steps:
        """Values and proximal log-probabilities are the trainer's own, so they are never stale."""
        observations, actions = self._tensor(fragment.observations), self._tensor(fragment.actions)
        truncated = self._tensor(fragment.truncated)
        all_values = self._module.values(observations)
        values, next_values = all_values[:-1], all_values[1:].clone()
        next_values[truncated] = self._module.values(self._tensor(fragment.final_observations))
        advantages = generalized_advantages(
            self._tensor(fragment.rewards),
            values,
            next_values,
            self._tensor(fragment.terminated),
            truncated,
            gamma=self._settings.gamma,
            lam=self._settings.gae_lambda,
        )
        steps = Steps(
            observations=observations[:-1],
            actions=actions,
            behaviour_logprobs=self._tensor(fragment.logprobs),
            proximal_logprobs=self._module.judge(observations[:-1], actions)[0],
            advantages=advantages,
            value_targets=values + advantages,
        )
        return Steps(*(column.flatten(0, 1) for column in steps))

    def _updates(
        self, steps: Steps, fragments: list[Fragment], share: Share
    ) -> Iterator[list[Minibatch]]:
        """Each fragment is dealt out by its own seed, so that its rank makes no difference."""
        count = self._settings.minibatches
        randoms = [np.random.default_rng([share.seed, each.task]) for each in fragments]
        for _ in range(self._settings.passes):
            dealt = [
                random.permutation(fragment.rewards.size) % count
                for fragment, random in zip(fragments, randoms, strict=True)
            ]
            minibatch_of = np.concatenate([np.empty(0, int), *dealt])
            totals = share.ranks.sum(np.bincount(minibatch_of, minlength=count).tolist())
            for number, total in enumerate(totals):
                chosen = self._tensor(np.flatnonzero(minibatch_of == number))
                yield [Minibatch(Steps(*(column[chosen] for column in steps)), max(total, 1))]

    def _no_steps(self) -> Steps:
        spaces = self._module.description.spaces
        nothing = torch.empty(0, device=self.env_steps.device)
        actions = nothing.view(0, spaces.actions) if spaces.continuous else nothing.long()
        return Steps(nothing.view(0, spaces.observations), actions, *[nothing] * 4)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.env_steps.device)
