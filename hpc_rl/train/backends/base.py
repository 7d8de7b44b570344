"""What the learner needs from a trainer back end."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pkgutil import resolve_name
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hpc_rl.spec.sections.trainer import TrainerSettings
from hpc_rl.stats import Count, Stats, merge
from hpc_rl.train.backends import BACKENDS
from hpc_rl.train.objective import Objective
from hpc_rl.train.ranks import Ranks, mesh_of
from hpc_rl.weights.export import UNSHARDED

Part = Literal["value", "exp_avg", "exp_avg_sq"]
MOMENTS: tuple[Part, ...] = ("exp_avg", "exp_avg_sq")


class TrainBackend(ABC):
    """Holds an objective's parameters, and steps them with AdamW. Every method is a collective.

    It is made before the objective, which loads its models through `sharding`.
    """

    def __init__(self, settings: TrainerSettings, ranks: Ranks) -> None:
        self.mesh = mesh_of(ranks, settings.sequence_parallel)
        self.sharding = UNSHARDED
        self._settings = settings

    @staticmethod
    @abstractmethod
    def suits(settings: TrainerSettings, ranks: int) -> bool:
        """Whether it can train with these settings on that many ranks."""

    def attach(self, objective: Objective[Any]) -> None:
        """Take the objective over, and create the optimizer's state."""
        self._objective = objective
        # One group of parameters for each module.
        self._groups = [
            [each for each in module.parameters() if each.requires_grad]
            for module in objective.policy.values()
        ]
        self._rates = [_lr_of(name, self._settings) for name in objective.policy]
        self._parameters = [each for group in self._groups for each in group]

    def update(self, micro_batches: list[Any], lr_factor: float) -> tuple[float, Stats]:
        """Step on the sum of all ranks' losses.

        Returns the gradient's norm before clipping, and this rank's statistics. If the norm is
        not finite, the weights are left as they were.
        """
        parts: list[Stats] = []
        fillers = range(self._count_passes(len(micro_batches)) - len(micro_batches))
        micro_batches = micro_batches + [self._objective.filler() for _ in fillers]
        for number, micro_batch in enumerate(micro_batches, 1):
            loss, stats = self._accumulate(micro_batch, is_last=number == len(micro_batches))
            parts += [stats, {"loss": Count(loss.item())}]
        return self._step([lr_factor * rate for rate in self._rates]), merge(parts)

    def close(self) -> None:  # noqa: B027
        """Release what the process would need in order to train again."""

    @property
    @abstractmethod
    def updates(self) -> int:
        """Adam's step count, which is the same for every parameter."""

    @abstractmethod
    def read(self, parameter: nn.Parameter, part: Part) -> Tensor:
        """The whole float32 tensor, whichever ranks hold it."""

    @abstractmethod
    def write(self, parameter: nn.Parameter, part: Part, whole: Tensor) -> None:
        """Keep this rank's piece of `whole`. Call `resume` after the last."""

    @abstractmethod
    def resume(self, updates: int) -> None:
        """Go on from what was written, as after that many updates."""

    @abstractmethod
    def _accumulate(self, micro_batch: Any, is_last: bool) -> tuple[Tensor, Stats]:
        """Forward and backward."""

    @abstractmethod
    def _step(self, rates: list[float]) -> float:
        """With a learning rate for each group. Returns the norm."""

    def _count_passes(self, micro_batches: int) -> int:
        """How many passes a rank with that many micro-batches makes. Fillers make up the rest."""
        return max(micro_batches, 1)

    def _gradients(self) -> list[Tensor]:
        """Of unsharded parameters. As under ZeRO, one that the loss missed follows its momentum."""
        for parameter in self._parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            elif parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
        return [each.grad for each in self._parameters if each.grad is not None]


def create_backend(settings: TrainerSettings, ranks: Ranks) -> TrainBackend:
    kinds: Iterator[type[TrainBackend]] = map(resolve_name, BACKENDS)
    return next(kind for kind in kinds if kind.suits(settings, ranks.size))(settings, ranks)


def _lr_of(module: str, settings: TrainerSettings) -> float:
    if module == "critic" and settings.critic_lr is not None:
        return settings.critic_lr
    return settings.lr
