"""The back end for several ranks, bfloat16 or offloading. It handles every ZeRO stage."""

import os
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hpc_rl.spec.sections.trainer import TrainerSettings
from hpc_rl.stats import Stats
from hpc_rl.train.backends.base import MOMENTS, Part, TrainBackend
from hpc_rl.train.backends.deepspeed.config import deepspeed_config, user_config_errors
from hpc_rl.train.backends.deepspeed.sharding import Zero3Sharding
from hpc_rl.train.backends.deepspeed.ulysses import ulysses_attention
from hpc_rl.train.objective import Objective
from hpc_rl.train.ranks import Ranks


class DeepSpeedBackend(TrainBackend):
    """torch's AdamW inside a DeepSpeed engine."""

    def __init__(self, settings: TrainerSettings, ranks: Ranks) -> None:
        super().__init__(settings, ranks)
        if settings.zero == 3:
            self.sharding = Zero3Sharding(settings)
        # DeepSpeed reads these when it is imported.
        os.environ["DS_ACCELERATOR"] = ranks.device.type
        # It takes this for the GPU's number, and prefers Open MPI's where that is set.
        os.environ["LOCAL_RANK"] = str(ranks.device.index or 0)
        os.environ.pop("OMPI_COMM_WORLD_LOCAL_RANK", None)
        import deepspeed

        # Otherwise a CPU rank first compiles a shared-memory extension, for over a minute.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)

    @staticmethod
    def suits(settings: TrainerSettings, ranks: int) -> bool:
        return True

    def attach(self, objective: Objective[Any]) -> None:
        import deepspeed

        super().attach(objective)
        settings, sequence = self._settings, self.mesh.sequence
        if sequence.size > 1:
            objective.divide_rows(sequence, partial(ulysses_attention, ranks=sequence))
        # Naming AdamW in DeepSpeed's settings instead would compile an extension.
        self._adam = torch.optim.AdamW(
            [{"params": group} for group in self._groups],
            betas=(settings.adam_beta1, settings.adam_beta2),
            eps=settings.adam_epsilon,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        elements = sum(self.sharding.whole_shape(each).numel() for each in self._parameters)
        config = deepspeed_config(settings, elements)
        with user_config_errors(settings):
            self._engine, *_ = deepspeed.initialize(
                model=objective, optimizer=self._adam, config=config
            )
        self._stage = config["zero_optimization"]["stage"]
        self._sharded = self._stage > 0
        self._create_moments()

    def close(self) -> None:
        import deepspeed

        # DeepSpeed caches its copy of the process group, which is about to be destroyed.
        deepspeed.utils.groups._WORLD_GROUP = None

    @property
    def updates(self) -> int:
        return int(next(iter(self._adam.state.values()))["step"])

    def read(self, parameter: nn.Parameter, part: Part) -> Tensor:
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
        for state in self._adam.state.values():
            state["step"].fill_(updates)
        if self._stage in (1, 2):
            self._engine.optimizer.update_lp_params()

    def _count_passes(self, micro_batches: int) -> int:
        """As many as the busiest rank: ZeRO 2 reduces after each, and would hang."""
        return int(self.mesh.world.max([max(micro_batches, 1)])[0])

    def _accumulate(self, micro_batch: Any, is_last: bool) -> tuple[Tensor, Stats]:
        self._engine.set_gradient_accumulation_boundary(is_last)
        loss, stats = self._engine(micro_batch)
        # DeepSpeed averages over ranks.
        self._engine.backward(loss * self.mesh.world.size)
        return loss, stats

    def _step(self, rates: list[float]) -> float:
        for group, rate in zip(self._adam.param_groups, rates, strict=True):
            group["lr"] = rate
        return self._step_sharded() if self._sharded else self._step_whole()

    def _write_scattered(self, parameter: Any, part: Part, whole: Tensor) -> None:
        """DeepSpeed's own setter fails where the ranks don't divide the parameter."""
        from deepspeed.runtime.zero import GatheredParameters
        from deepspeed.utils import safe_set_local_fp32_param, safe_set_local_optimizer_state

        size = parameter.ds_tensor.ds_numel
        mine = whole.flatten()[self.mesh.world.rank * size :][:size]
        mine = nn.functional.pad(mine, (0, size - len(mine)))
        if part != "value":
            safe_set_local_optimizer_state(parameter, mine, part)
            return
        safe_set_local_fp32_param(parameter, mine)
        with GatheredParameters([parameter], modifier_rank=0):
            if self.mesh.world.rank == 0:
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
        norm = nn.utils.get_total_norm(self._gradients(), foreach=True)
        nn.utils.clip_grads_with_norm_(self._parameters, self._settings.max_grad_norm, norm, True)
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
