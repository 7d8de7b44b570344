"""The PPO objective of a control job. Each module trains on the steps of its own agents."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hpc_rl.algorithms.losses import Actions, policy_loss
from hpc_rl.control.fragment import Episode, Fragment, decode_fragment, without_actions_before
from hpc_rl.control.policies.actor_critic import ActorCritic, ModuleSet, storable_copy
from hpc_rl.control.policies.normalization import BatchMoments, largest_return, moments_of, outliers
from hpc_rl.control.policies.saved import DESCRIPTION_FILE, WEIGHTS_FILE
from hpc_rl.control.training.steps import Steps, concatenated, no_steps, steps_of
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.trainer import TrainerSettings
from hpc_rl.stats import Count, Mean, MetricValues, Stats, merge
from hpc_rl.train.objective import Objective, RankBatch, SuspectSample, UpdatePlan, standardised
from hpc_rl.train.ranks import Ranks
from hpc_rl.weights.export import Export, ExportPart

_RECENT_EPISODES = 100


class ModuleSteps(NamedTuple):
    """One module's part of a minibatch."""

    steps: Steps
    # How many steps the module has in this update, on all ranks.
    total: float


# Every trained module is in it, even with no steps: all ranks must reduce the same gradients.
PpoMinibatch = dict[str, ModuleSteps]


class _FragmentSummary(NamedTuple):
    """What every rank needs to know of a fragment."""

    task: int
    env_steps: int
    episodes: list[Episode]
    # By module, those of its observations and those of its discounted sums.
    moments: dict[str, tuple[BatchMoments, BatchMoments]]


class RecentReturns(nn.Module):
    """The returns of the last 100 episodes, as buffers so that checkpoints hold them."""

    # The number since the run began.
    episodes: Tensor
    # The newest is last.
    returns: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("episodes", torch.tensor(0))
        self.register_buffer("returns", torch.zeros(_RECENT_EPISODES, dtype=torch.float64))

    def add(self, returns: list[float]) -> None:
        self.episodes += len(returns)
        self.returns.copy_(
            torch.cat([self.returns, self.returns.new_tensor(returns)])[-_RECENT_EPISODES:]
        )

    def mean(self) -> Mean:
        return Mean(float(self.returns.sum()), min(int(self.episodes), _RECENT_EPISODES))


class PpoObjective(Objective[PpoMinibatch]):
    """PPO on fragments that may be stale.

    `policy` holds only the trained modules, so that the back end never casts or moves a frozen one.
    """

    env_steps: Tensor

    def __init__(
        self,
        modules: Mapping[str, ActorCritic],
        settings: TrainerSettings,
        frozen: Collection[str] = (),
        max_staleness: int = 1,
    ) -> None:
        super().__init__({})
        self.module_set = ModuleSet(modules)
        self._trained = {name: each for name, each in modules.items() if name not in frozen}
        # A ModuleDict refuses the names of its own methods, such as cpu or train.
        self.policy._modules.update(self._trained)
        self._settings = settings
        self._max_staleness = max_staleness
        self._policy_loss = policy_loss(settings)
        self.register_buffer("env_steps", torch.tensor(0))
        self.recent = RecentReturns()
        # A single module's metrics are the job's, and are not repeated under its name.
        self._returns_by_module = {name: RecentReturns() for name in modules if len(modules) > 1}
        # This puts them into checkpoints, which hold the name.
        self.recent_apart = nn.ModuleList(self._returns_by_module.values())

    def use_settings(self, job: Job) -> None:
        self._settings, self._max_staleness = job.trainer, job.rollout.max_staleness
        self._policy_loss = policy_loss(job.trainer)

    def plan(self, batch: RankBatch) -> UpdatePlan[PpoMinibatch]:
        oldest = batch.version - self._max_staleness
        fragments = [without_actions_before(oldest, decode_fragment(data)) for data in batch.groups]
        parts = batch.ranks.gather(list(map(_summarize, fragments)), list[_FragmentSummary])
        # In the order of tasks, so that the number of ranks makes no difference.
        summaries = sorted((each for part in parts for each in part), key=lambda each: each.task)
        self.env_steps += sum(summary.env_steps for summary in summaries)
        if fault := self._find_outlier(summaries):
            return UpdatePlan([], {}, fault)
        # Update them first, so that published weights were trained with their own statistics. To
        # the loss, the shift is one more difference between the behaviour and proximal policies.
        self._update_statistics(summaries)
        steps = {name: self._steps(name, fragments, batch.ranks) for name in self._trained}
        counts: Stats = {
            f"{name}/agent_steps": Count(len(each.actions))
            for name, each in steps.items()
            if name in self._returns_by_module
        }
        successes = (each.success_stats() for fragment in fragments for each in fragment.episodes)
        return UpdatePlan(self._updates(steps, fragments, batch), merge([counts, *successes]))

    def forward(self, micro_batch: PpoMinibatch) -> tuple[Tensor, Stats]:
        losses, parts = [], []
        for name, (steps, total) in micro_batch.items():
            loss, stats = self._loss(self._trained[name], steps)
            losses.append(loss / total)
            parts.append(stats)
            if name in self._returns_by_module:
                parts.append({f"{name}/{key}": each for key, each in stats.items()})
        return sum(losses[1:], losses[0]), merge(parts)

    def filler(self) -> PpoMinibatch:
        return {name: ModuleSteps(no_steps(module), 1) for name, module in self._trained.items()}

    def export(self) -> Export:
        parts, files = [], {}
        for name, module in self.module_set.items():
            state = module.state_dict(keep_vars=True)
            convert = partial(_named, list(state))
            parts.append(ExportPart(list(state.values()), convert, f"{name}/{WEIGHTS_FILE}"))
            files[f"{name}/{DESCRIPTION_FILE}"] = module.description.encode()
        return Export(parts, files)

    def metrics(self, stats: Stats) -> MetricValues:
        rewards = {f"{name}/reward": each.mean() for name, each in self._returns_by_module.items()}
        counters = {"env_steps": int(self.env_steps), "episodes": int(self.recent.episodes)}
        return {**super().metrics({"reward": self.recent.mean(), **rewards, **stats}), **counters}

    def suspect(self, groups: list[bytes]) -> SuspectSample:
        rewards = (
            (float(packed.rewards[np.abs(packed.rewards).argmax()]), fragment.task)
            for fragment in map(decode_fragment, groups)
            for packed in fragment.trajectories.values()
        )
        suspects = (
            SuspectSample(abs(reward), f"{reward:g}, in task {task}") for reward, task in rewards
        )
        return max(suspects, default=SuspectSample())

    def _find_outlier(self, summaries: list[_FragmentSummary]) -> str:
        """Normalising would hide one from the gradient, and spoil the statistics for good."""
        for name, module in self._trained.items():
            own = [each for each in summaries if name in each.moments]
            kinds = [("observations", module.seen), ("rewards", module.earned)]
            for number, (kind, running) in enumerate(kinds if own else []):
                sizes = outliers([each.moments[name][number] for each in own], running)
                if size := max(sizes):
                    task = own[sizes.index(size)].task
                    return f"Task {task} has {kind} of about {size:.0e}, far beyond all others."
        return ""

    def _update_statistics(self, summaries: list[_FragmentSummary]) -> None:
        for summary in summaries:
            for name, (observations, returns) in summary.moments.items():
                self._trained[name].seen.add(observations)
                self._trained[name].earned.add(returns)
        episodes = [each for summary in summaries for each in summary.episodes]
        for name, module in self._trained.items():
            most = largest_return(module.earned)
            episodes = [each for each in episodes if abs(each.by_module.get(name, 0)) <= most]
        self.recent.add([each.reward for each in episodes])
        for name, recent in self._returns_by_module.items():
            recent.add([each.by_module[name] for each in episodes if name in each.by_module])

    def _steps(self, name: str, fragments: list[Fragment], ranks: Ranks) -> Steps:
        module = self._trained[name]
        trajectories = (each.trajectories[name] for each in fragments if name in each.trajectories)
        parts = (steps_of(each, module, self._settings) for each in trajectories)
        steps = concatenated([no_steps(module), *parts])
        if self._settings.scale_advantages:
            return steps._replace(advantages=standardised(steps.advantages, ranks))
        return steps

    def _updates(
        self, steps: dict[str, Steps], fragments: list[Fragment], batch: RankBatch
    ) -> Iterator[list[PpoMinibatch]]:
        """Each fragment is shuffled by its own seed, so that its rank makes no difference."""
        count = self._settings.minibatches
        randoms = [np.random.default_rng([batch.seed, each.task]) for each in fragments]
        for _ in range(self._settings.passes):
            minibatches: list[PpoMinibatch] = [{} for _ in range(count)]
            for name, module in self._trained.items():
                assigned = [
                    (random.permutation(len(fragment.trajectories[name].rewards)) + fragment.task)
                    % count
                    for fragment, random in zip(fragments, randoms, strict=True)
                    if name in fragment.trajectories
                ]
                minibatch_of = np.concatenate([np.empty(0, int), *assigned])
                totals = batch.ranks.sum(np.bincount(minibatch_of, minlength=count).tolist())
                for number, total in enumerate(totals):
                    rows = module.tensor(np.flatnonzero(minibatch_of == number))
                    minibatches[number][name] = ModuleSteps(steps[name].select(rows), max(total, 1))
            yield from ([minibatch] for minibatch in minibatches)

    def _loss(self, module: ActorCritic, steps: Steps) -> tuple[Tensor, Stats]:
        """The sum over the steps."""
        logprobs, entropies, values = module.score_actions(steps.observations, steps.actions)
        known = steps.proximal_logprobs, steps.behaviour_logprobs, steps.advantages
        sequences = torch.arange(len(logprobs), device=logprobs.device)
        policy_losses, stats = self._policy_loss(Actions(logprobs, *known, sequences))
        value_loss, entropy = (values - steps.value_targets).square().sum(), entropies.sum()
        loss = policy_losses.sum() + self._settings.value_weight * value_loss
        stats["value_loss"] = Mean(value_loss.item(), len(logprobs))
        stats["entropy"] = Mean(entropy.item(), len(logprobs))
        return loss - self._settings.entropy_weight * entropy, stats


def _summarize(fragment: Fragment) -> _FragmentSummary:
    moments = {
        name: (moments_of(packed.observations[0]), moments_of(packed.discounted[:, None]))
        for name, packed in fragment.trajectories.items()
    }
    return _FragmentSummary(fragment.task, fragment.env_steps, fragment.episodes, moments)


def _named(names: list[str], *values: Tensor) -> dict[str, Tensor]:
    return {name: storable_copy(value) for name, value in zip(names, values, strict=True)}
