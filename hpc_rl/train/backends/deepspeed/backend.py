"""The back end for several ranks, bfloat16 or offloading. It handles every ZeRO stage."""

import os
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hpc_rl.spec.sections.trainer import TrainerSettings
from hpc_rl.stats import Stats
from hpc_rl.train.backends.base import MOMENTS, Part, Piece, TrainBackend
from hpc_rl.train.backends.deepspeed.config import deepspeed_config, user_config_errors
from hpc_rl.train.backends.deepspeed.experts import ExpertSharding, autoep_config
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
        self._experts = None
        if settings.expert_parallel > 1:
            self.sharding = self._experts = ExpertSharding(self.sharding)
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
        elements = sum(self.sharding.whole_shape(each).numel() for each in self._parameters)
        config = deepspeed_config(settings, elements)
        with user_config_errors(settings), ExitStack() as replacing:
            if self._experts:
                model_type = replacing.enter_context(objective.dividing_experts())
                replacing.enter_context(self._experts.following(objective))
                config["expert_parallel"] = autoep_config(settings.expert_parallel, model_type)
            self._engine, *_ = deepspeed.initialize(
                model=objective, optimizer=self._create_adam, config=config
            )
        self._stage = config["zero_optimization"]["stage"]
        self.is_replicated = self._stage == 0
        self._create_moments()

    def close(self) -> None:
        import deepspeed

        # DeepSpeed caches its process groups, which are about to be destroyed.
        groups = deepspeed.utils.groups
        groups._WORLD_GROUP = None
        groups._EXPERT_PARALLEL_GROUP.clear()
        groups._EXPERT_DATA_PARALLEL_GROUP.clear()

    @property
    def updates(self) -> int:
        return int(next(iter(self._adam.state.values()))["step"])

    def pieces(self, parameter: nn.Parameter, part: Part) -> list[Piece]:
        held = partial(self._zero_pieces, part)
        return self._experts.pieces(parameter, held) if self._experts else held(parameter)

    def resume(self, updates: int) -> None:
        for state in self._adam.state.values():
            state["step"].fill_(updates)
        # The model computes with copies of the pieces.
        optimizer = self._engine.optimizer
        if self._stage in (1, 2):
            optimizer.update_lp_params()
        elif self._stage == 3:
            optimizer.checkpoint_event_prologue()
            for group in range(len(optimizer.fp32_partitioned_groups_flat)):
                optimizer._reassign_or_swap_out_partitioned_parameters(group)
            optimizer.checkpoint_event_epilogue()

    def _zero_pieces(self, part: Part, parameter: Any) -> list[Piece]:
        """DeepSpeed's public getters gather, or copy to the GPU."""
        key = None if part == "value" else part
        if self._stage == 0:
            whole = self._adam.state[parameter][key] if key else parameter
            return [Piece(0, whole.detach().view(-1))]
        if self._stage == 3:
            padded, _ = self._engine.optimizer._get_fp32_opt_state_partition(parameter, False, key)
            start = dist.get_rank(parameter.ds_process_group) * len(padded)
            left = parameter.ds_numel - start
            return [Piece(start, padded.detach()[:left])] if left > 0 else []
        if (held := parameter._hp_mapping) is None:
            return []
        return [Piece(held.lp_fragment_address.start, held.get_hp_fragment(key).detach())]

    def _move_to_device(self, objective: Objective[Any]) -> None:
        # A GPU may have no room for all experts. DeepSpeed moves what is left of them.
        if not self._experts or self._settings.zero == 3:
            super()._move_to_device(objective)

    def _create_adam(self, _: object) -> torch.optim.AdamW:
        """DeepSpeed calls this after it has replaced layers. Its own AdamW would be compiled."""
        groups: list[dict[str, Any]] = []
        for module, parameters in enumerate(self._module_parameters()):
            # ZeRO divides an expert only among the ranks that have it.
            shared = [each for each in parameters if getattr(each, "allreduce", True)]
            groups.append({"params": shared, "module": module})
            if experts := [each for each in parameters if not getattr(each, "allreduce", True)]:
                name = vars(experts[0])["group_name"]
                groups.append({"params": experts, "module": module, "moe": True, "name": name})
        self._groups = [list(group["params"]) for group in groups]
        self._adam = torch.optim.AdamW(groups, fused=True)
        return self._adam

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
        settings = self._settings
        for group in self._adam.param_groups:
            group["lr"], group["weight_decay"] = rates[group["module"]], settings.weight_decay
            group["betas"] = (settings.adam_beta1, settings.adam_beta2)
            group["eps"] = settings.adam_epsilon
        return self._step_whole() if self.is_replicated else self._step_sharded()

    def _step_sharded(self) -> float:
        self._engine.optimizer.clip_grad = self._settings.max_grad_norm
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
