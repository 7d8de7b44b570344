"""PPO on fragments that may be stale, for each module on the steps of its own agents."""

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
from hpc_rl.spec.sections.trainer import TrainerSettings
from hpc_rl.stats import Count, Mean, MetricValues, Stats, merge
from hpc_rl.train.objective import Objective, RankBatch, SuspectSample, UpdatePlan, standardised
from hpc_rl.train.ranks import Ranks
from hpc_rl.weights.export import Export, ExportPart


class ModuleSteps(NamedTuple):
    steps: Steps
    # How many steps the module has in this update, on all ranks.
    total: float


# Every trained module has a portion, if only an empty one: ZeRO 2 reduces what the loss reached.
PpoMinibatch = dict[str, ModuleSteps]


class _FragmentSummary(NamedTuple):
    """What every rank needs to know of a fragment."""

    task: int
    env_steps: int
    episodes: list[Episode]
    # By module: of its observations, and of its discounted sums.
    summaries: dict[str, tuple[BatchMoments, BatchMoments]]


class PpoObjective(Objective[PpoMinibatch]):
    """`policy` holds the trained modules alone, so DeepSpeed never casts or moves a frozen one."""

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
        # A lone module's figures are the job's.
        self._apart = {name: RecentReturns() for name in modules if len(modules) > 1}
        self.recent_apart = nn.ModuleList(self._apart.values())

    def plan(self, share: RankBatch) -> UpdatePlan[PpoMinibatch]:
        oldest = share.version - self._max_staleness
        fragments = [without_actions_before(oldest, decode_fragment(data)) for data in share.groups]
        digests = _gathered(fragments, share.ranks)
        self.env_steps += sum(digest.env_steps for digest in digests)
        if fault := self._wild_numbers(digests):
            return UpdatePlan([], {}, fault)
        # First, so that what is published was trained with its statistics. To the loss, the shift
        # is one more difference between the behaviour policy and the proximal one.
        self._take_note(digests)
        steps = {name: self._steps(name, fragments, share.ranks) for name in self._trained}
        counts: Stats = {
            f"{name}/agent_steps": Count(len(each.actions))
            for name, each in steps.items()
            if name in self._apart
        }
        return UpdatePlan(self._updates(steps, fragments, share), counts)

    def forward(self, micro_batch: PpoMinibatch) -> tuple[Tensor, Stats]:
        losses, parts = [], []
        for name, (steps, total) in micro_batch.items():
            loss, stats = self._loss(self._trained[name], steps)
            losses.append(loss / total)
            parts.append(stats)
            if name in self._apart:
                parts.append({f"{name}/{key}": each for key, each in stats.items()})
        return sum(losses[1:], losses[0]), merge(parts)

    def filler(self) -> PpoMinibatch:
        return {name: ModuleSteps(no_steps(module), 1) for name, module in self._trained.items()}

    def export(self) -> Export:
        pieces, files = [], {}
        for name, module in self.module_set.items():
            state = module.state_dict(keep_vars=True)
            convert = partial(_named, list(state))
            pieces.append(ExportPart(list(state.values()), convert, f"{name}/{WEIGHTS_FILE}"))
            files[f"{name}/{DESCRIPTION_FILE}"] = module.description.encode()
        return Export(pieces, files)

    def figures(self, stats: Stats) -> MetricValues:
        rewards = {f"{name}/reward": each.mean() for name, each in self._apart.items()}
        counters = {"env_steps": int(self.env_steps), "episodes": int(self.recent.episodes)}
        return {**super().figures({"reward": self.recent.mean(), **rewards, **stats}), **counters}

    def suspect(self, groups: list[bytes]) -> SuspectSample:
        rewards = (
            (float(trajectories.rewards[np.abs(trajectories.rewards).argmax()]), fragment.task)
            for fragment in map(decode_fragment, groups)
            for trajectories in fragment.trajectories.values()
        )
        suspects = (
            SuspectSample(abs(reward), f"{reward:g}, in task {task}") for reward, task in rewards
        )
        return max(suspects, default=SuspectSample())

    def _wild_numbers(self, digests: list[_FragmentSummary]) -> str:
        """Normalising would hide them from the gradient, and spoil the statistics for good."""
        for name, module in self._trained.items():
            own = [each for each in digests if name in each.summaries]
            kinds = [("observations", module.seen), ("rewards", module.earned)]
            for number, (kind, so_far) in enumerate(kinds if own else []):
                sizes = outliers([each.summaries[name][number] for each in own], so_far)
                if size := max(sizes):
                    task = own[sizes.index(size)].task
                    return f"Task {task} has {kind} of about {size:.0e}, far beyond all others."
        return ""

    def _take_note(self, digests: list[_FragmentSummary]) -> None:
        for digest in digests:
            for name, (seen, earned) in digest.summaries.items():
                self._trained[name].seen.add(seen)
                self._trained[name].earned.add(earned)
        episodes = [each for digest in digests for each in digest.episodes]
        for name, module in self._trained.items():
            most = largest_return(module.earned)
            episodes = [each for each in episodes if abs(each.by_module.get(name, 0)) <= most]
        self.recent.add([each.reward for each in episodes])
        for name, recent in self._apart.items():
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
        self, steps: dict[str, Steps], fragments: list[Fragment], share: RankBatch
    ) -> Iterator[list[PpoMinibatch]]:
        """Each fragment is dealt out by its own seed, so that its rank makes no difference."""
        count = self._settings.minibatches
        randoms = [np.random.default_rng([share.seed, each.task]) for each in fragments]
        for _ in range(self._settings.passes):
            minibatches: list[PpoMinibatch] = [{} for _ in range(count)]
            for name, module in self._trained.items():
                dealt = [
                    (random.permutation(len(fragment.trajectories[name].rewards)) + fragment.task)
                    % count
                    for fragment, random in zip(fragments, randoms, strict=True)
                    if name in fragment.trajectories
                ]
                minibatch_of = np.concatenate([np.empty(0, int), *dealt])
                totals = share.ranks.sum(np.bincount(minibatch_of, minlength=count).tolist())
                for number, total in enumerate(totals):
                    rows = module.tensor(np.flatnonzero(minibatch_of == number))
                    minibatches[number][name] = ModuleSteps(steps[name].chosen(rows), max(total, 1))
            yield from ([minibatch] for minibatch in minibatches)

    def _loss(self, module: ActorCritic, steps: Steps) -> tuple[Tensor, Stats]:
        """The sum over the steps."""
        logprobs, entropies, values = module.judge(steps.observations, steps.actions)
        known = steps.proximal_logprobs, steps.behaviour_logprobs, steps.advantages
        sequences = torch.arange(len(logprobs), device=logprobs.device)
        policy_losses, stats = self._policy_loss(Actions(logprobs, *known, sequences))
        value_loss, entropy = (values - steps.value_targets).square().sum(), entropies.sum()
        loss = policy_losses.sum() + self._settings.value_weight * value_loss
        stats["value_loss"] = Mean(value_loss.item(), len(logprobs))
        stats["entropy"] = Mean(entropy.item(), len(logprobs))
        return loss - self._settings.entropy_weight * entropy, stats


def _gathered(fragments: list[Fragment], ranks: Ranks) -> list[_FragmentSummary]:
    """In the order of tasks, so that the number of ranks makes no difference."""
    shares = ranks.gather(list(map(_digest, fragments)), list[_FragmentSummary])
    return sorted((each for share in shares for each in share), key=lambda each: each.task)


def _digest(fragment: Fragment) -> _FragmentSummary:
    summaries = {
        name: (
            moments_of(trajectories.observations[0]),
            moments_of(trajectories.discounted[:, None]),
        )
        for name, trajectories in fragment.trajectories.items()
    }
    return _FragmentSummary(fragment.task, fragment.env_steps, fragment.episodes, summaries)


def _named(names: list[str], *values: Tensor) -> dict[str, Tensor]:
    return {name: storable_copy(value) for name, value in zip(names, values, strict=True)}


# MERGED: The returns of the newest episodes.

_KEPT = 100


class RecentReturns(nn.Module):
    # Since the run began.
    episodes: Tensor
    # The newest is last.
    returns: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("episodes", torch.tensor(0))
        self.register_buffer("returns", torch.zeros(_KEPT, dtype=torch.float64))

    def add(self, returns: list[float]) -> None:
        self.episodes += len(returns)
        self.returns.copy_(torch.cat([self.returns, self.returns.new_tensor(returns)])[-_KEPT:])

    def mean(self) -> Mean:
        return Mean(float(self.returns.sum()), min(int(self.episodes), _KEPT))
