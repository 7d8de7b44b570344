"""Counting the operations of a pass through a `transformers` model, for the metric `mfu`."""

from collections import Counter
from typing import Any

import numpy as np
from torch import nn

from hpc_rl.lm.model.shape import attention_windows, expert_count, layer_config
from hpc_rl.lm.training.packing import TokenLayout
from hpc_rl.weights.export import Sharding


class FlopCounter:
    """Counts a model's matrix products: two operations for each weight that a token passes."""

    def __init__(self, body: Any, head: nn.Module, sharding: Sharding) -> None:
        config = body.config.get_text_config()
        settings = config.to_dict()
        experts = expert_count(settings)
        used = settings["num_experts_per_tok"] / experts if experts else 1
        # A model that names no body stands for it, with its head.
        inner = {name: module for name, module in body.named_modules() if module is not head}
        self._body = _weights(inner, used, sharding)
        self._head = _weights(dict(head.named_modules()), used, sharding)
        # By the size of a window: the width of all attention layers that have it, together.
        self._widths: Counter[float] = Counter()
        for number, window in enumerate(attention_windows(config)):
            self._widths[window] += _attention_width(layer_config(config, number))

    def count(self, layout: TokenLayout, *, backward: bool) -> float:
        """The backward pass repeats each product for its input, and for its weight if trained."""
        seen = layout.context_lengths
        pairs = sum(n * int(np.minimum(seen, window).sum()) for window, n in self._widths.items())
        # For a query and a key: their product, and the value's part in the sum.
        flops: float = 4 * pairs * (3 if backward else 1)
        for weights, tokens in ((self._body, len(seen)), (self._head, sum(layout.sizes))):
            frozen, trained = weights
            flops += 2 * tokens * (2 * frozen + 3 * trained if backward else frozen + trained)
        return flops


def _attention_width(layer: Any) -> int:
    heads, head_size = (getattr(layer, name, 0) for name in ("num_attention_heads", "head_dim"))
    if not heads:
        return 0
    return int(heads * head_size if head_size else layer.hidden_size)


def _weights(
    modules: dict[str, nn.Module], share_of_experts: float, sharding: Sharding
) -> list[float]:
    """How many frozen weights, and how many trained ones, each token is multiplied with."""
    counts = [0.0, 0.0]
    for name, module in modules.items():
        share = share_of_experts if "experts" in name.split(".") else 1
        for weight in module.parameters(recurse=False):
            shape = sharding.whole_shape(weight)
            if len(shape) > 1 and not isinstance(module, nn.Embedding):
                counts[weight.requires_grad] += share * shape.numel()
    return counts
