"""A LoRA adapter beside the torch engine's weights. Merging in bfloat16 would round it away."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.hooks import RemovableHandle

from hpc_rl.errors import RunError
from hpc_rl.lm.model.lora_merge import AdapterFiles


class ServedAdapter:
    """Adds an adapter's output to that of each layer that it adapts."""

    def __init__(self, network: Any) -> None:
        self._network = network
        self._hooks: list[RemovableHandle] = []

    def replace(self, adapter: AdapterFiles) -> None:
        network, layers = self._network, dict(self._network.named_modules())
        if unknown := adapter.matrices.keys() - layers.keys():
            raise RunError(f"The adapter is for {min(unknown)}, which the engine's model lacks.")
        self.remove()
        for name, matrices in adapter.matrices.items():
            down, up = (each.to(network.device, network.dtype, copy=True) for each in matrices)
            add = partial(_add_change, down, up, adapter.scale)
            self._hooks.append(layers[name].register_forward_hook(add))

    def remove(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _add_change(
    down: Tensor, up: Tensor, scale: float, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor
) -> Tensor:
    return output.add(linear(linear(inputs[0], down), up), alpha=scale)
