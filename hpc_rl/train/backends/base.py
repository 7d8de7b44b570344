"""AdamW on an objective's parameters, whoever holds them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hpc_rl.spec.sections.trainer import TrainerSettings
from hpc_rl.stats import Count, Stats, merge
from hpc_rl.train.objective import Objective

Part = Literal["value", "exp_avg", "exp_avg_sq"]
MOMENTS: tuple[Part, ...] = ("exp_avg", "exp_avg_sq")


class TrainBackend(ABC):
    """Every method is a collective."""

    def __init__(self, objective: Objective[Any], settings: TrainerSettings) -> None:
        self._settings = settings
        # One group of parameters for each module.
        self._groups = [
            [each for each in module.parameters() if each.requires_grad]
            for module in objective.policy.values()
        ]
        self._rates = [_lr_of(name, settings) for name in objective.policy]
        self._parameters = [each for group in self._groups for each in group]

    def update(
        self, micro_batches: Sequence[Any], lr_share: float, before_step: Callable[[], None]
    ) -> tuple[float, Stats]:
        """Step on the sum of all ranks' losses. Every rank must bring as many micro-batches.

        Returns the gradient's norm before clipping, and this rank's statistics. If the norm is
        not finite, the weights are left as they were.
        """
        parts: list[Stats] = []
        for number, micro_batch in enumerate(micro_batches, 1):
            loss, stats = self._accumulate(micro_batch, is_last=number == len(micro_batches))
            parts += [stats, {"loss": Count(loss.item())}]
        before_step()
        return self._step([lr_share * rate for rate in self._rates]), merge(parts)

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

    def _gradients(self) -> list[Tensor]:
        """Of unsharded parameters. As under ZeRO, one that the loss missed follows its momentum."""
        for parameter in self._parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            elif parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
        return [each.grad for each in self._parameters if each.grad is not None]


def _lr_of(module: str, settings: TrainerSettings) -> float:
    if module == "critic" and settings.critic_lr is not None:
        return settings.critic_lr
    return settings.lr
