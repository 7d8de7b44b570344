"""What a family gives the trainer: an objective, which turns a batch of groups into losses."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from hpc_rl.rundir.journal.records import LogprobProbe
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.trainer import Precision
from hpc_rl.stats import MetricValues, Stats, metrics_of
from hpc_rl.train.ranks import Ranks
from hpc_rl.train.speed import Work
from hpc_rl.weights.export import Export

MicroBatch = TypeVar("MicroBatch")
# An attention function, as `transformers` calls it.
Attention = Callable[..., Any]


@dataclass(frozen=True)
class RankBatch:
    """One rank's part of a step's batch."""

    # Each is a `Group.data`. There are none where ranks outnumber groups.
    groups: list[bytes]
    # The version of the weights that are about to be trained.
    version: int
    # The same on every rank. All randomness must come from it, so that a replay is exact.
    seed: int
    ranks: Ranks


@dataclass(frozen=True)
class UpdatePlan(Generic[MicroBatch]):
    """The optimizer updates that one step consists of."""

    # The micro-batches of each optimizer update. Every rank has the same number of updates.
    updates: Iterable[list[MicroBatch]]
    # What is known of this rank's share before training on it.
    stats: Stats
    # Why the batch must not be trained on at all. The same on every rank.
    skip_reason: str = ""
    # None for a family that counts no tokens.
    work: Work | None = None


class SuspectSample(NamedTuple):
    """The sample that is likeliest to have spoilt a gradient."""

    size: float = 0.0
    description: str = ""


class Objective(nn.Module, ABC, Generic[MicroBatch]):
    """A family's models and loss, as one module. What a resume must keep is in its buffers."""

    def __init__(self, policy: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.policy = nn.ModuleDict(policy)

    @abstractmethod
    def use_settings(self, job: Job) -> None:
        """Learn as this job does from now on. It needs no model that the objective lacks."""

    @abstractmethod
    def plan(self, share: RankBatch) -> UpdatePlan[MicroBatch]:
        """Called on every rank at once, so it may use collectives."""

    @abstractmethod
    def forward(self, micro_batch: MicroBatch) -> tuple[Tensor, Stats]:
        """Its part of the loss: the parts of all micro-batches on all ranks add up to the whole."""

    @abstractmethod
    def filler(self) -> MicroBatch:
        """A cheap micro-batch with no loss, for a rank that has fewer than another."""

    @abstractmethod
    def suspect(self, groups: list[bytes]) -> SuspectSample:
        """The one with the largest reward, whatever its sign."""

    @abstractmethod
    def export(self) -> Export:
        """What replicas load, and what `final/` holds. It is asked for once."""

    def divide_rows(self, ranks: Ranks, together: Callable[[Attention], Attention]) -> None:
        """From now on, these ranks share each micro-batch. Their attention must be `together`."""
        raise NotImplementedError

    def dividing_experts(self) -> AbstractContextManager[str]:
        """The context in which a back end replaces the mixture layers. It gives the model_type."""
        raise NotImplementedError

    def export_adapter(self) -> Export | None:
        """A small part of that, if replicas can make the rest from it and the starting model."""
        return None

    def probe(self) -> LogprobProbe | None:
        """A collective: what a replica with these weights must compute for a fixed input."""
        return None

    def metrics(self, stats: Stats) -> MetricValues:
        """A step's metrics, from the statistics of all ranks."""
        return metrics_of(stats)


def standardised(values: Tensor, ranks: Ranks) -> Tensor:
    """With mean 0 and deviation 1 over all ranks."""
    exact = values.double()
    count, total, squares = ranks.sum([len(exact), exact.sum().item(), exact.square().sum().item()])
    mean = total / max(count, 1)
    deviation: float = max(squares / max(count, 1) - mean**2, 0.0) ** 0.5
    return (values - mean) / (deviation + 1e-6)


def dtype_for(precision: Precision) -> torch.dtype:
    if precision == "auto":
        fast = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if fast else torch.float32
    return torch.bfloat16 if precision == "bfloat16" else torch.float32
