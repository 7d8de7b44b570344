"""The trainer's copies of a `transformers` model."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import logging

from hpc_rl.errors import RunError
from hpc_rl.lm.model.files import empty_network
from hpc_rl.spec.sections.trainer import TrainerSettings
from hpc_rl.train.objective import dtype_for
from hpc_rl.weights.export import Sharding

if TYPE_CHECKING:
    from hpc_rl.lm.training.lora import LoraAdapter


def load_frozen(
    model: Path, settings: TrainerSettings, trust_remote_code: bool, sharding: Sharding
) -> Any:
    return _load(model, settings, trust_remote_code, sharding).requires_grad_(False)


def load_trainable(
    model: Path, settings: TrainerSettings, trust_remote_code: bool, sharding: Sharding
) -> tuple[Any, "LoraAdapter | None"]:
    network = _load(model, settings, trust_remote_code, sharding)
    if settings.activation_checkpointing:
        _checkpoint_layers(network)
    if settings.lora is None:
        return network, None
    # peft takes seconds to import.
    from hpc_rl.lm.training.lora import LoraAdapter

    return network, LoraAdapter(network, settings.lora)


def _load(
    model: Path, settings: TrainerSettings, trust_remote_code: bool, sharding: Sharding
) -> Any:
    logging.disable_progress_bar()
    dtype = dtype_for(settings.precision)
    if torch.get_default_device().type == "meta":
        return empty_network(model, trust_remote_code, dtype=dtype)
    with sharding.loading():
        return AutoModelForCausalLM.from_pretrained(
            model, dtype=dtype, trust_remote_code=trust_remote_code
        )


def _checkpoint_layers(network: Any) -> None:
    """`transformers` does this only in training mode, which would also turn dropout on."""
    layers = [each for each in network.modules() if isinstance(each, GradientCheckpointingLayer)]
    if not layers:
        raise RunError(
            f"{type(network).__name__} marks no layers for trainer.activation_checkpointing. "
            "Set it to false."
        )
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
