"""Recorded routing: the trainer sends each token to the experts that the engine chose.

Routers differ in how they score experts and weigh the chosen ones, but nearly all choose with
`topk`. Only that choice is replaced, so the weights are the router's own, with their gradient.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from hpc_rl.errors import RunError
from hpc_rl.lm.training.packing import UNRECORDED

_ROUTER_CLASS = re.compile(r"(Router|Gating)$")
_LAYER_NUMBER = re.compile(r"\.(\d+)\.")


class RecordedRouting:
    """Makes a network's routers choose the experts that it is given."""

    def __init__(self, network: nn.Module) -> None:
        self._model = type(network).__name__
        self._experts: Tensor | None = None
        self._has_routers = False
        for name, module in network.named_modules():
            if _ROUTER_CLASS.search(type(module).__name__) and (at := _LAYER_NUMBER.search(name)):
                width = getattr(module, "num_experts", None)
                module.forward = partial(self._route, module.forward, int(at[1]), width)
                self._has_routers = True

    def use(self, experts: Tensor | None) -> None:
        """Set the experts, as [tokens, layers, experts a token]. None lets the routers choose.

        It holds until the next call, since the backward pass may run a layer again.
        """
        if experts is not None and not self._has_routers:
            raise self._unknown_routers()
        self._experts = experts

    def _route(
        self, forward: Callable[..., Any], layer: int, width: int | None, *args: Any, **kwargs: Any
    ) -> Any:
        if self._experts is None:
            return forward(*args, **kwargs)
        choice = _RecordedChoice(self._experts[:, layer].long(), width)
        with choice:
            result = forward(*args, **kwargs)
        if choice.times_made != 1:
            raise self._unknown_routers()
        return result

    def _unknown_routers(self) -> RunError:
        return RunError(
            f"The trainer can't find where {self._model} chooses its experts. "
            "Set rollout.routing_replay to false."
        )


class _RecordedChoice(TorchFunctionMode):
    def __init__(self, recorded: Tensor, width: int | None) -> None:
        super().__init__()
        self.times_made = 0
        self._recorded = recorded
        self._width = width

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        # Some routers first use `topk` to choose among groups of experts.
        if func not in (torch.topk, Tensor.topk) or self._width not in (None, args[0].shape[-1]):
            return result
        self.times_made += 1
        own = result.indices.flatten(0, -2)
        # Flex attention lengthens a row to whole blocks.
        recorded = pad(self._recorded, (0, 0, 0, len(own) - len(self._recorded)), value=UNRECORDED)
        chosen = torch.where(recorded == UNRECORDED, own, recorded).view_as(result.indices)
        return torch.return_types.topk((args[0].gather(-1, chosen), chosen))
