"""Loading and reading parameters that ZeRO 3 has divided among the ranks."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from hpc_rl.spec.sections.trainer import TrainerSettings
from hpc_rl.train.backends.deepspeed.config import deepspeed_config, user_config_errors
from hpc_rl.weights.export import Sharding


class Zero3Sharding(Sharding):
    """ZeRO 3 leaves each parameter empty, and notes its shape and this rank's part on it."""

    is_divided = True

    def __init__(self, settings: TrainerSettings) -> None:
        self._settings = settings

    @contextmanager
    def loading(self) -> Iterator[None]:
        from transformers.integrations.deepspeed import HfDeepSpeedConfig

        with user_config_errors(self._settings):
            # While such an object lives, `transformers` divides each parameter as it is read.
            config = HfDeepSpeedConfig(deepspeed_config(self._settings))
            yield
            del config

    def whole_shape(self, tensor: Tensor) -> torch.Size:
        return torch.Size(getattr(tensor, "ds_shape", tensor.shape))

    def gather(self, tensor: Tensor) -> Tensor:
        """DeepSpeed's own gathering takes twice the memory, and frees what it keeps for a step."""
        if not hasattr(tensor, "ds_tensor"):
            return tensor.detach()
        mine: Tensor = tensor.ds_tensor.detach().to(tensor.device)
        group, shape = vars(tensor)["ds_process_group"], self.whole_shape(tensor)
        parts = mine.new_empty(dist.get_world_size(group), len(mine))
        if parts.is_cuda:
            from deepspeed.comm import all_gather_into_tensor

            # torch has renamed this, and DeepSpeed knows both names.
            all_gather_into_tensor(parts.view(-1), mine, group)
        else:
            # gloo would gather into a buffer of its own.
            parts[dist.get_rank(group)] = mine
            for rank, part in enumerate(parts):
                dist.broadcast(part, group=group, group_src=rank)
        return parts.view(-1)[: shape.numel()].view(shape)
