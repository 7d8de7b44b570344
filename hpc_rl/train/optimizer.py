"""AdamW under DeepSpeed, alike for every ZeRO stage and precision."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hpc_rl.spec.trainer import Trainer
from hpc_rl.stats import Count, Stats, merge
from hpc_rl.train.deepspeed_config import blaming_own_settings, deepspeed_config
from hpc_rl.train.objective import Objective
from hpc_rl.train.ranks import Ranks
from hpc_rl.train.snapshot import MOMENTS, Part
from hpc_rl.weights.buckets import whole_shape


class Optimizer:
    def __init__(self, objective: Objective[Any], settings: Trainer, ranks: Ranks) -> None:
        # Not before `join_ranks`, which tells DeepSpeed what the device is.
        import deepspeed

        self._ranks = ranks
        self._max_grad_norm = settings.max_grad_norm
        # One group of parameters for each module.
        self._groups = [
            [each for each in module.parameters() if each.requires_grad]
            for module in objective.policy.values()
        ]
        self._rates = [_lr_of(name, settings) for name in objective.policy]
        self._parameters = [each for group in self._groups for each in group]
        # Naming AdamW in DeepSpeed's settings instead would compile an extension.
        self._adam = torch.optim.AdamW(
            [{"params": group} for group in self._groups],
            weight_decay=settings.weight_decay,
            fused=True,
        )
        elements = sum(whole_shape(each).numel() for each in self._parameters)
        config = deepspeed_config(settings, elements)
        with blaming_own_settings(settings):
            self._engine, *_ = deepspeed.initialize(
                model=objective, optimizer=self._adam, config=config
            )
        self._stage = config["zero_optimization"]["stage"]
        self._sharded = self._stage > 0
        # A lone rank has nothing to reduce, yet would copy all its gradients to do so.
        self._engine.enable_backward_allreduce = self._sharded or ranks.size > 1
        self._create_moments()

    def scale_lr(self, share: float) -> None:
        for group, rate in zip(self._adam.param_groups, self._rates, strict=True):
            group["lr"] = share * rate

    def update(
        self, micro_batches: Sequence[Any], before_step: Callable[[], None]
    ) -> tuple[float, Stats]:
        """Step on the sum of all ranks' losses. Every rank must bring as many micro-batches.

        Returns the gradient's norm before clipping, and this rank's statistics. If the norm is
        not finite, the weights are left as they were.
        """
        parts: list[Stats] = []
        for number, micro_batch in enumerate(micro_batches, 1):
            self._engine.set_gradient_accumulation_boundary(number == len(micro_batches))
            loss, stats = self._engine(micro_batch)
            # DeepSpeed averages over ranks.
            self._engine.backward(loss * self._ranks.size)
            parts += [stats, {"loss": Count(loss.item())}]
        before_step()
        return self._step_sharded() if self._sharded else self._step_whole(), merge(parts)

    @property
    def updates(self) -> int:
        """Adam's step count, which is the same for every parameter."""
        return int(next(iter(self._adam.state.values()))["step"])

    def read(self, parameter: nn.Parameter, part: Part) -> Tensor:
        """The whole float32 tensor, whichever ranks hold it. A collective."""
        from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

        if not self._sharded:
            return self._local(parameter, part).float()
        whole: Tensor = (
            safe_get_full_fp32_param(parameter)
            if part == "value"
            else safe_get_full_optimizer_state(parameter, part)
        )
        return whole

    def write(self, parameter: nn.Parameter, part: Part, whole: Tensor) -> None:
        """Keep this rank's piece of `whole`. Call `resume` after the last."""
        from deepspeed.utils import safe_set_full_fp32_param, safe_set_full_optimizer_state

        if not self._sharded:
            self._local(parameter, part).copy_(whole)
        elif self._stage == 3:
            self._write_scattered(parameter, part, whole)
        elif part == "value":
            safe_set_full_fp32_param(parameter, whole)
        else:
            safe_set_full_optimizer_state(parameter, whole, part)

    def resume(self, updates: int) -> None:
        """Go on from what was written, as after that many updates. A collective."""
        for state in self._adam.state.values():
            state["step"].fill_(updates)
        if self._stage in (1, 2):
            self._engine.optimizer.update_lp_params()

    def _write_scattered(self, parameter: Any, part: Part, whole: Tensor) -> None:
        """DeepSpeed's own setter fails where the ranks don't divide the parameter."""
        from deepspeed.runtime.zero import GatheredParameters
        from deepspeed.utils import safe_set_local_fp32_param, safe_set_local_optimizer_state

        size = parameter.ds_tensor.ds_numel
        mine = whole.flatten()[self._ranks.rank * size :][:size]
        mine = nn.functional.pad(mine, (0, size - len(mine)))
        if part != "value":
            safe_set_local_optimizer_state(parameter, mine, part)
            return
        safe_set_local_fp32_param(parameter, mine)
        with GatheredParameters([parameter], modifier_rank=0):
            if self._ranks.rank == 0:
                parameter.detach().copy_(whole)

    def _local(self, parameter: nn.Parameter, part: Part) -> Tensor:
        return parameter.detach() if part == "value" else self._adam.state[parameter][part]

    def _step_sharded(self) -> float:
        self._engine.step()
        norm = float(self._engine.get_global_grad_norm())
        # Some of DeepSpeed's optimizers write -1 for a norm that is not finite.
        return norm if norm >= 0 else float("nan")

    def _step_whole(self) -> float:
        """Without ZeRO, DeepSpeed neither reports the norm nor looks whether it is finite."""
        for parameter in self._parameters:
            # As under ZeRO, a parameter that the loss did not reach still follows its momentum.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        norm = nn.utils.clip_grad_norm_(self._parameters, self._max_grad_norm, foreach=True)
        if norm.isfinite():
            self._engine.step()
        else:
            self._adam.zero_grad()
        return float(norm)

    def _create_moments(self) -> None:
        """Adam would wait for its first step, but a checkpoint is loaded into them before that."""
        from deepspeed.utils import lazy_init_hp_params_optimizer_state

        # Under ZeRO, DeepSpeed has put flat float32 shards in place of the parameters.
        stepped = [tensor for group in self._adam.param_groups for tensor in group["params"]]
        if self._stage == 3:
            stepped = self._engine.optimizer.fp32_partitioned_groups_flat
        for tensor in stepped:
            self._adam.state[tensor] = {
                "step": torch.zeros((), device=tensor.device),
                **{moment: torch.zeros_like(tensor) for moment in MOMENTS},
            }
        if self._stage in (1, 2):
            for parameters, shard in zip(self._groups, stepped, strict=True):
                lazy_init_hp_params_optimizer_state(parameters, shard, self._adam.state)


def _lr_of(module: str, settings: Trainer) -> float:
    if module == "critic" and settings.critic_lr is not None:
        return settings.critic_lr
    return settings.lr
