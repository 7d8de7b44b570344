"""Making a LoRA policy's weights from its adapter and the starting model's files."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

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


def merged_weight(
    weight: Tensor, down: Tensor, up: Tensor, scale: float, transposed: bool
) -> Tensor:
    change = up.float() @ down.float()
    return torch.add(weight, change.T if transposed else change, alpha=scale).to(down.dtype)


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
    """Make a folder of the weights that the adapter in `folder` changes, once on each node."""
    target = folder / "merged"
    with exclusively(folder / ADAPTER):
        if not target.exists():
            with staged(target) as draft:
                draft.mkdir()
                _merge(folder, model, draft)
    return target


def _merge(folder: Path, model: Path, target: Path) -> None:
    adapter = load_file(folder / ADAPTER_FILE)
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    scale, transposed = config["lora_alpha"] / config["r"], config["fan_in_fan_out"]
    places = locate_weights(
        model, {name.removeprefix(PEFT_PREFIX).split(".lora_")[0] for name in adapter}
    )
    for file in {file for file, _ in places.values()}:
        tensors = {}
        with safe_open(file, "pt") as base:
            for layer in (layer for layer, (home, _) in places.items() if home == file):
                down, up = (adapter[f"{PEFT_PREFIX}{layer}.lora_{part}.weight"] for part in "AB")
                weight = base.get_tensor(places[layer][1]).to(down.dtype)
                tensors[f"{layer}.weight"] = merged_weight(
                    weight, down, up, scale, transposed
                ).contiguous()
        save_file(tensors, target / file.name, {"format": "pt"})
    shutil.copyfile(model / "config.json", target / "config.json")
