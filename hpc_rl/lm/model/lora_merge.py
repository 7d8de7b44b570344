"""Reading a published LoRA adapter, and merging it into the starting model's weights."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from hpc_rl.fs.atomic import staged
from hpc_rl.weights.disk.node_cache import exclusively

# The adapter has a subfolder. Beside the weights, `transformers` would apply it a second time.
ADAPTER = "adapter"
ADAPTER_FILE = f"{ADAPTER}/adapter_model.safetensors"
ADAPTER_CONFIG = f"{ADAPTER}/adapter_config.json"
# peft's name for the model that it wraps.
PEFT_PREFIX = "base_model.model."


class AdapterFiles(NamedTuple):
    """The content of `adapter/`."""

    # By layer, the matrices that project down and up.
    matrices: dict[str, tuple[Tensor, Tensor]]
    scale: float
    # Whether the layers keep their weights as [inputs, outputs], as GPT-2 does.
    transposed: bool


def read_adapter(folder: Path) -> AdapterFiles:
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    tensors = load_file(folder / ADAPTER_FILE)
    layers = {name.partition(".lora_")[0] for name in tensors}
    matrices = {
        layer.removeprefix(PEFT_PREFIX): (
            tensors[f"{layer}.lora_A.weight"],
            tensors[f"{layer}.lora_B.weight"],
        )
        for layer in layers
    }
    return AdapterFiles(matrices, config["lora_alpha"] / config["r"], config["fan_in_fan_out"])


def merged_weight(
    weight: Tensor, down: Tensor, up: Tensor, scale: float, transposed: bool
) -> Tensor:
    """In float32: bfloat16 would keep a sixth of a change whose `up` has entries of 1e-4."""
    change = up.float() @ down.float()
    return torch.add(weight.float(), change.T if transposed else change, alpha=scale)


def locate_weights(model: Path, layers: Iterable[str]) -> dict[str, tuple[Path, str]]:
    """The file and the name of each layer's weight in the starting model, where it has one."""
    stored: dict[str, Path] = {}
    for file in model.glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            stored |= dict.fromkeys(tensors.keys(), file)
    # Some models were saved without their head, and so without the first part of each name.
    return {
        layer: (stored[name], name)
        for layer in layers
        for name in (f"{layer.partition('.')[2]}.weight", f"{layer}.weight")
        if name in stored
    }


def merge_adapter(folder: Path, model: Path) -> Path:
    """A folder with the weights that the adapter in `folder` changes. A node makes it once."""
    if any(folder.glob("*.safetensors")):
        return folder
    target = folder / "merged"
    with exclusively(folder / ADAPTER):
        if not target.exists():
            with staged(target) as draft:
                draft.mkdir()
                _merge(folder, model, draft)
    return target


def _merge(folder: Path, model: Path, target: Path) -> None:
    matrices, scale, transposed = read_adapter(folder)
    places = locate_weights(model, matrices)
    for file in {file for file, _ in places.values()}:
        tensors = {}
        with safe_open(file, "pt") as base:
            for layer in (layer for layer, (home, _) in places.items() if home == file):
                down, up = matrices[layer]
                weight = base.get_tensor(places[layer][1]).to(down.dtype)
                merged = merged_weight(weight, down, up, scale, transposed)
                tensors[f"{layer}.weight"] = merged.to(down.dtype).contiguous()
        save_file(tensors, target / file.name, {"format": "pt"})
    shutil.copyfile(model / "config.json", target / "config.json")
