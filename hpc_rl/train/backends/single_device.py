"""The back end for one rank with nothing to shard or reduce.

DeepSpeed would do nothing for it, and `torch.optim` imports the compiler. Together they take longer
to import than CartPole takes to learn, at every start and after every preemption.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hpc_rl.spec.sections.trainer import TrainerSettings
from hpc_rl.stats import Stats
from hpc_rl.train.backends.base import MOMENTS, Part, Piece, TrainBackend
from hpc_rl.train.objective import Objective, dtype_for


class SingleDeviceBackend(TrainBackend):
    """torch's fused AdamW kernel, called directly, for one rank in float32."""

    @staticmethod
    def suits(settings: TrainerSettings, ranks: int) -> bool:
        is_plain = not (settings.zero or settings.deepspeed) and settings.offload == "none"
        return ranks == 1 and is_plain and dtype_for(settings.precision) == torch.float32

    def attach(self, objective: Objective[Any]) -> None:
        super().attach(objective)
        for module in objective.modules():
            if isinstance(module, nn.Embedding) and not module.scale_grad_by_freq:
                # Or each backward pass fills a table of the vocabulary's size with zeros.
                module.sparse = True
        self._updates = 0
        self._groups = self._module_parameters()
        self._moments = {
            moment: {each: torch.zeros_like(each) for each in self._parameters}
            for moment in MOMENTS
        }

    @property
    def updates(self) -> int:
        return self._updates

    def pieces(self, parameter: nn.Parameter, part: Part) -> list[Piece]:
        whole = parameter.detach() if part == "value" else self._moments[part][parameter]
        return [Piece(0, whole.view(-1))]

    def resume(self, updates: int) -> None:
        self._updates = updates

    def _accumulate(self, micro_batch: Any, is_last: bool) -> tuple[Tensor, Stats]:
        loss, stats = self._objective(micro_batch)
        loss.backward()
        return loss, stats

    @torch.no_grad()
    def _step(self, rates: list[float]) -> float:
        norm = nn.utils.get_total_norm(self._gradients(), foreach=True)
        if math.isfinite(found := norm.item()):
            self._updates += 1
            scalar = partial(torch.tensor, dtype=torch.float32, device=norm.device)
            count = scalar(self._updates)
            # The kernel divides the gradient by this as it reads it, which saves a pass.
            excess = scalar(max(1, (found + 1e-6) / self._settings.max_grad_norm))
            for group, rate in zip(self._groups, rates, strict=True):
                torch.ops.aten._fused_adamw_(
                    group,
                    [each.grad for each in group],
                    *([self._moments[moment][each] for each in group] for moment in MOMENTS),
                    [],
                    [count] * len(group),
                    lr=rate,
                    beta1=self._settings.adam_beta1,
                    beta2=self._settings.adam_beta2,
                    eps=self._settings.adam_epsilon,
                    weight_decay=self._settings.weight_decay,
                    amsgrad=False,
                    maximize=False,
                    grad_scale=excess,
                )
        for parameter in self._parameters:
            parameter.grad = None
        return found
