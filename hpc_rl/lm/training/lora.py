"""Low-rank adapters, through peft."""

from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from hpc_rl.errors import BadInput, did_you_mean
from hpc_rl.lm.model.files import empty_network
from hpc_rl.lm.model.lora_merge import ADAPTER_CONFIG, ADAPTER_FILE, PEFT_PREFIX, merged_weight
from hpc_rl.lm.training.hf_export import TensorRecipe, tensor_recipes
from hpc_rl.spec.sections.trainer import LoraSettings
from hpc_rl.weights.export import Export, ExportPart


class LoraAdapter:
    """A LoRA adapter inside a frozen network. The network is still called as before."""

    def __init__(self, network: Any, settings: LoraSettings) -> None:
        config = LoraConfig(
            r=settings.rank,
            lora_alpha=settings.alpha,  # type: ignore[arg-type]
            target_modules=_layers_to_adapt(network, settings),
            fan_in_fan_out=any(isinstance(each, Conv1D) for each in network.modules()),
            task_type="CAUSAL_LM",
        )
        self._network = network
        self._wrapped: Any = get_peft_model(network, config, autocast_adapter_dtype=False)

    def disabled(self) -> AbstractContextManager[None]:
        switch: AbstractContextManager[None] = self._wrapped.disable_adapter()
        return switch

    @property
    def layers(self) -> dict[str, Any]:
        modules = self._network.named_modules()
        return {name: each for name, each in modules if isinstance(each, LoraLayer)}

    def merged_recipes(self) -> dict[str, TensorRecipe]:
        """The merged model's tensors. Merging in place and back would add rounding to the base."""
        recipes = {
            name.replace(".base_layer.", "."): recipe
            for name, recipe in tensor_recipes(self._network).items()
            if ".lora_" not in name
        }
        for name, layer in self.layers.items():
            merge = partial(
                merged_weight, scale=layer.scaling["default"], transposed=layer.fan_in_fan_out
            )
            recipes[f"{name}.weight"] = TensorRecipe(
                [layer.base_layer.weight, *_lora_matrices(layer)], merge
            )
        return recipes

    def export(self) -> Export:
        """The adapter's files, as peft saves them."""
        pieces = [
            ExportPart(_lora_matrices(layer), partial(_named, name), ADAPTER_FILE)
            for name, layer in self.layers.items()
        ]
        config = self._wrapped.peft_config["default"].to_dict() | {"inference_mode": True}
        text = msgspec.json.format(msgspec.json.encode(config, order="sorted"))
        return Export(pieces, {ADAPTER_CONFIG: text})


def _lora_matrices(layer: Any) -> list[Tensor]:
    return [layer.lora_A["default"].weight, layer.lora_B["default"].weight]


def _named(layer: str, down: Tensor, up: Tensor) -> dict[str, Tensor]:
    return {f"{PEFT_PREFIX}{layer}.lora_A.weight": down, f"{PEFT_PREFIX}{layer}.lora_B.weight": up}


def check_targets(settings: LoraSettings, model: Path, trust_remote_code: bool = False) -> None:
    """Raise BadInput unless the model has the layers that the job names. No weights are read."""
    _layers_to_adapt(empty_network(model, trust_remote_code), settings)


def _layers_to_adapt(network: Any, settings: LoraSettings) -> list[str]:
    """The layers' full names, since peft takes a short name to mean fused experts as well."""
    head = network.get_output_embeddings()
    short_names = {
        name: name.rpartition(".")[2]
        for name, module in network.named_modules()
        if type(module) in (nn.Linear, Conv1D) and module is not head
    }
    linear = set(short_names.values())
    for target in settings.targets:
        if target not in linear:
            raise BadInput(
                f'trainer.lora.targets names "{target}", which is not a linear layer inside '
                f"{type(network).__name__}.{did_you_mean(target, linear)} "
                f"Choose among {', '.join(sorted(linear))}."
            )
    return [name for name, short in short_names.items() if short in (settings.targets or linear)]
