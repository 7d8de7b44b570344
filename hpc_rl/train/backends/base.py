"""What the learner needs from a trainer back end."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from hpc_rl.spec.sections.trainer import TrainerSettings, check_parallel_ranks
from hpc_rl.stats import Count, Stats, merge
from hpc_rl.train.backends import BACKENDS
from hpc_rl.train.objective import Objective
from hpc_rl.train.ranks import Ranks, mesh_of
from hpc_rl.weights.export import UNSHARDED

Part = Literal["value", "exp_avg", "exp_avg_sq"]
MOMENTS: tuple[Part, ...] = ("exp_avg", "exp_avg_sq")
PARTS: tuple[Part, ...] = ("value", *MOMENTS)


class Piece(NamedTuple):
    """Consecutive elements of a flattened tensor."""

    start: int
    values: Tensor

    @property
    def stop(self) -> int:
        return self.start + len(self.values)

    def between(self, start: int, stop: int) -> Tensor:
        return self.values[start - self.start : stop - self.start]


class TrainBackend(ABC):
    """Holds an objective's parameters, and steps them with AdamW. All ranks make the same calls.

    It is made before the objective, which loads its models through `sharding`.
    """

    # Whether every rank has all of the optimizer's state.
    is_replicated = True

    def __init__(self, settings: TrainerSettings, ranks: Ranks) -> None:
        check_parallel_ranks(settings, ranks.size)
        self.mesh = mesh_of(ranks, settings.sequence_parallel)
        self.sharding = UNSHARDED
        self._settings = settings
        self._readers: list[Future[Any]] = []

    @staticmethod
    @abstractmethod
    def suits(settings: TrainerSettings, ranks: int) -> bool:
        """Whether it can train with these settings on that many ranks."""

    def attach(self, objective: Objective[Any]) -> None:
        """Take the objective over, and create the optimizer's state."""
        self._objective = objective
        self._move_to_device(objective)
        self.trained = {n: each for n, each in objective.named_parameters() if each.requires_grad}
        for parameter in self.trained.values():
            # A piece must be a view.
            parameter.data = parameter.data.contiguous()
        self._parameters = list(self.trained.values())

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
        self.wait_for_state()
        rates = [lr_factor * _lr_of(name, self._settings) for name in self._objective.policy]
        return self._step(rates), merge(parts)

    def use_settings(self, settings: TrainerSettings) -> None:
        """They differ from the first ones only in the optimizer and the loss."""
        self._settings = settings

    def hold_state_until(self, reader: Future[Any]) -> None:
        """Change no piece until `reader` is done. The passes of an update may run before that."""
        self._readers.append(reader)

    def wait_for_state(self) -> None:
        """Block until the pieces may be changed."""
        wait(self._readers)
        self._readers.clear()

    def close(self) -> None:  # noqa: B027
        """Release what the process would need in order to train again."""

    @property
    @abstractmethod
    def updates(self) -> int:
        """Adam's step count, which is the same for every parameter."""

    @abstractmethod
    def pieces(self, parameter: nn.Parameter, part: Part) -> list[Piece]:
        """What this rank holds of the float32 tensor, as views of the optimizer's own memory."""

    @abstractmethod
    def resume(self, updates: int) -> None:
        """Go on from what was written into the pieces, as after that many updates."""

    @abstractmethod
    def _accumulate(self, micro_batch: Any, is_last: bool) -> tuple[Tensor, Stats]:
        """Forward and backward."""

    @abstractmethod
    def _step(self, rates: list[float]) -> float:
        """With a learning rate for each module. Returns the norm."""

    def _module_parameters(self) -> list[list[nn.Parameter]]:
        """The trained parameters of each module, which has its own learning rate."""
        modules = self._objective.policy.values()
        return [[each for each in one.parameters() if each.requires_grad] for one in modules]

    def _move_to_device(self, objective: Objective[Any]) -> None:
        objective.to(self.mesh.world.device)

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
