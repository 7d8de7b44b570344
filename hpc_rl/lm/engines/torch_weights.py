"""The torch engine's weights, from tensors as `transformers` publishes them."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from hpc_rl.errors import RunError
from hpc_rl.lm.engines.model import ServedModel
from hpc_rl.lm.engines.torch_linear import put_weights_first

Tensors = dict[str, torch.Tensor]


def load_model(model: ServedModel) -> Any:
    logging.disable_progress_bar()
    network: Any = AutoModelForCausalLM.from_pretrained(
        model.folder, dtype=model.dtype, trust_remote_code=model.trust_remote_code
    )
    if (model.device, model.dtype) == ("cpu", "float32"):
        put_weights_first(network)
    return network.to(model.device).eval().requires_grad_(False)


def read_weights(folder: Path) -> Tensors:
    files = [file for file in folder.iterdir() if file.suffix == ".safetensors"]
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def fitted(weights: Tensors, network: Any, partial: bool, origin: str) -> Tensors:
    """By the network's own names. Unless `partial`, one for each of its tensors, or of its ties."""
    own = network.state_dict(keep_vars=True)
    known = all(name in own and own[name].shape == each.shape for name, each in weights.items())
    if known and (partial or {own[name] for name in weights} == set(own.values())):
        return weights
    return _converted(weights, network, origin)


def _converted(weights: Tensors, network: Any, origin: str) -> Tensors:
    """The slow way, for what `transformers` renames or fuses as it loads, such as experts."""
    twin, report = type(network).from_pretrained(
        None,
        state_dict=weights,
        config=network.config,
        dtype=network.dtype,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    _refuse(origin, "lack", report["missing_keys"])
    _refuse(origin, "hold the unknown", report["unexpected_keys"])
    _refuse(origin, "have another shape for", [name for name, *_ in report["mismatched_keys"]])
    return dict(twin.state_dict())


def _refuse(origin: str, fault: str, names: Collection[str]) -> None:
    if names:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise RunError(f"The weights {origin} {fault} tensor {min(names)}{more}.")
