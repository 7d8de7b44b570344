"""The torch engine's model: loading it, checking new weights, CPU tuning and recording routing."""

import re
from collections.abc import Collection
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from hpc_rl.errors import RunError
from hpc_rl.lm.engines.engine import ServedModel
from hpc_rl.lm.model.output_layer import keep_logits_in_float32

Tensors = dict[str, torch.Tensor]
# MKL has fast kernels for these numbers of columns, and is slower for those between.
_WIDTHS = (2, 4, 8, 16, 24, 32)
# transformers calls such a module with the hidden states, the experts' ids and their weights.
_EXPERTS = re.compile(r"\blayers\.(\d+)\.(?:\w+\.)*experts$")


def load_model(model: ServedModel) -> Any:
    logging.disable_progress_bar()
    # cuDNN's attention builds a plan for each shape, and decoding has a new one at every token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    network: Any = AutoModelForCausalLM.from_pretrained(
        model.folder, dtype=model.dtype, trust_remote_code=model.trust_remote_code
    )
    if (model.device, model.dtype) == ("cpu", "float32"):
        put_weights_first(network)
    keep_logits_in_float32(network)
    return network.to(model.device).eval().requires_grad_(False)


def read_weights(folder: Path) -> Tensors:
    files = [file for file in folder.iterdir() if file.suffix == ".safetensors"]
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def checked_weights(weights: Tensors, network: Any, origin: str) -> Tensors:
    """The weights under the network's own names. None may be missing."""
    own = network.state_dict(keep_vars=True)
    known = all(name in own and own[name].shape == each.shape for name, each in weights.items())
    if known and {own[name] for name in weights} == set(own.values()):
        return weights
    return _converted(weights, network, origin)


def _converted(weights: Tensors, network: Any, origin: str) -> Tensors:
    """The slow way, for what `transformers` renames or fuses as it loads, such as experts."""
    converted, report = type(network).from_pretrained(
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
    return dict(converted.state_dict())


def _refuse(origin: str, problem: str, names: Collection[str]) -> None:
    if names:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise RunError(f"The weights {origin} {problem} tensor {min(names)}{more}.")


def put_weights_first(network: nn.Module) -> None:
    """Speed up decoding on a CPU. MKL repacks a product's second factor, so make it the tokens."""
    for layer in network.modules():
        if type(layer) is nn.Linear:
            layer.forward = MethodType(_weights_first_forward, layer)  # type: ignore[method-assign]


def _weights_first_forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    count = inputs.shape[:-1].numel()
    if count > _WIDTHS[-1]:
        return nn.Linear.forward(layer, inputs)
    rows = inputs.reshape(count, layer.in_features)
    if missing := next(width for width in _WIDTHS if width >= count) - count:
        rows = nn.functional.pad(rows, (0, 0, 0, missing))
    outputs = (layer.weight @ rows.T).T[:count].contiguous()
    outputs = outputs.view(*inputs.shape[:-1], layer.out_features)
    return outputs if layer.bias is None else outputs + layer.bias


class RoutingRecorder:
    """Records the experts to which a mixture-of-experts model sends each token."""

    def __init__(self, network: Any, model: ServedModel) -> None:
        self._shape = model.routing_shape
        self._chosen: dict[int, torch.Tensor] = {}
        for name, module in network.named_modules():
            if match := _EXPERTS.search(name):
                module.register_forward_pre_hook(partial(self._record, int(match[1])))
        with torch.inference_mode():
            network(input_ids=torch.zeros((1, 1), dtype=torch.long, device=network.device))
        if {tuple(ids.shape) for ids in self._chosen.values()} != {(1, self._shape[1])}:
            raise RunError(
                f"The torch engine can't tell which experts a {model.kind} model uses. "
                "Set rollout.routing_replay: false."
            )

    def last_pass(self, rows: int) -> np.ndarray:
        """[rows, tokens, layers, experts a token], with zeros for dense layers."""
        chosen = torch.stack(list(self._chosen.values()), 1).cpu().numpy()
        experts = np.zeros((len(chosen), *self._shape), np.int32)
        experts[:, list(self._chosen)] = chosen
        return experts.reshape(rows, -1, *self._shape)

    def _record(self, layer: int, _: Any, arguments: tuple[Any, ...]) -> None:
        if len(arguments) > 1 and not arguments[1].is_floating_point():
            self._chosen[layer] = arguments[1]
