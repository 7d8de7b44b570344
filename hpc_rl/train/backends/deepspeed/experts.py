"""Expert parallelism by DeepSpeed's AutoEP, which gives each rank some of every layer's experts.

AutoEP replaces each mixture layer with its own, under other names and shapes. Checkpoints and
exports still speak of the model's original parameters, and this module translates.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hpc_rl.train.backends.base import Piece
from hpc_rl.weights.export import Sharding

_LAYER = r".*\.layers\.\d+\.mlp"


class _Replacement(NamedTuple):
    """The live parameters that stand for an original one."""

    shape: torch.Size
    # Each is [this rank's experts, ...]. An expert's rows are those of all parts, end to end.
    parts: list[nn.Parameter]
    # The ranks that have all experts between them. None for a router, which each has whole.
    group: dist.ProcessGroup | None = None


def autoep_config(size: int, model_type: str) -> dict[str, Any]:
    return {
        "enabled": True,
        "autoep_size": size,
        "preset_model": model_type,
        "moe_layer_pattern": _LAYER,
        "use_grouped_mm": torch.cuda.is_available(),
        # It would shift the routers' choices away from the engines'.
        "load_balance_coeff": None,
    }


class ExpertSharding(Sharding):
    """Experts divided among the ranks, on top of what ZeRO does with each rank's own."""

    is_divided = True

    def __init__(self, zero: Sharding) -> None:
        self._zero = zero
        self._replaced: dict[Tensor, _Replacement] = {}

    def loading(self) -> AbstractContextManager[None]:
        return self._zero.loading()

    @contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        """The context in which DeepSpeed replaces the model's layers."""
        layers: dict[str, Any] = {
            name: layer
            for name, layer in model.named_modules()
            if re.fullmatch(_LAYER, name) and hasattr(layer, "experts")
        }
        yield
        for name, old in layers.items():
            new: Any = model.get_submodule(name)
            self._note(old.gate.weight, [new.router.gate.weight], None)
            self._note(old.experts.gate_up_proj, [new.experts.w1, new.experts.w3], new.ep_group)
            self._note(old.experts.down_proj, [new.experts.w2], new.ep_group)

    def whole_shape(self, tensor: Tensor) -> torch.Size:
        replacement = self._replaced.get(tensor)
        return replacement.shape if replacement else self._zero.whole_shape(tensor)

    def gather(self, tensor: Tensor) -> Tensor:
        if tensor not in self._replaced:
            return self._zero.gather(tensor)
        shape, parts, group = self._replaced[tensor]
        own = torch.cat(list(map(self._zero.gather, parts)), dim=1)
        if group is None:
            return own
        whole = own.new_empty(shape)
        dist.all_gather(list(whole.split(len(own))), own, group)
        return whole

    def pieces(self, parameter: Tensor, held: Callable[[Tensor], list[Piece]]) -> list[Piece]:
        """This rank's pieces of an original parameter. `held` gives those of a live one."""
        if parameter not in self._replaced:
            return held(parameter)
        shape, parts, group = self._replaced[parameter]
        if group is None:
            return held(parts[0])
        count, size = shape[0] // group.size(), shape[1:].numel() // len(parts)
        pieces = []
        for number, part in enumerate(parts):
            for piece in held(part):
                for expert in range(piece.start // size, -(-piece.stop // size)):
                    start = max(piece.start, expert * size)
                    values = piece.between(start, min(piece.stop, (expert + 1) * size))
                    block = (group.rank() * count + expert) * len(parts) + number
                    pieces.append(Piece(block * size + start % size, values))
        return pieces

    def _note(
        self, old: Tensor, parts: list[nn.Parameter], group: dist.ProcessGroup | None
    ) -> None:
        self._replaced[old] = _Replacement(self._zero.whole_shape(old), parts, group)
        # From now on it is only a key, so its memory can go.
        old.data = old.new_empty(0)
        vars(old).clear()
