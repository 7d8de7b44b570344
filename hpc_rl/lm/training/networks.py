"""The trainer's copies of a `transformers` model."""

import math
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import logging

from hpc_rl.errors import RunError
from hpc_rl.lm.model.files import empty_network
from hpc_rl.spec.sections.trainer import TrainerSettings
from hpc_rl.train.objective import dtype_for
from hpc_rl.weights.export import Sharding

if TYPE_CHECKING:
    from hpc_rl.lm.training.lora import LoraAdapter


def load_network(
    model: Path,
    settings: TrainerSettings,
    trust_remote_code: bool,
    sharding: Sharding,
    random_weights: bool,
) -> Any:
    logging.disable_progress_bar()
    options: dict[str, Any] = {"dtype": dtype_for(settings.precision)}
    options["trust_remote_code"] = trust_remote_code
    if torch.get_default_device().type == "meta":
        return empty_network(model, **options)
    with sharding.loading():
        if random_weights:
            config = AutoConfig.from_pretrained(model, trust_remote_code=trust_remote_code)
            return AutoModelForCausalLM.from_config(config, **options)
        return AutoModelForCausalLM.from_pretrained(model, **options)


def make_trainable(network: Any, settings: TrainerSettings) -> "LoraAdapter | None":
    """Returns the adapter that it has put into the network, if the job has one."""
    if settings.activation_checkpointing is True and not checkpoint_layers(network):
        raise RunError(
            f"{type(network).__name__} marks no layers for trainer.activation_checkpointing. "
            "Set it to false."
        )
    if settings.lora is None:
        return None
    # peft takes seconds to import.
    from hpc_rl.lm.training.lora import LoraAdapter

    return LoraAdapter(network, settings.lora)


def checkpoint_layers(network: Any) -> bool:
    """Whether it has any. `transformers` does this only in training mode, which has dropout."""
    layers = [each for each in network.modules() if isinstance(each, GradientCheckpointingLayer)]
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return bool(layers)


def gpu_memory(device: torch.device) -> float:
    """Infinite for a CPU, whose memory is not planned."""
    is_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).total_memory if is_gpu else math.inf
