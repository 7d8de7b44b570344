"""What a model's config says of its layers. It needs neither torch nor transformers."""

import math
from collections.abc import Mapping
from typing import Any

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def expert_count(config: Mapping[str, Any]) -> int:
    """The experts among which a layer routes tokens. 0 for a dense model."""
    counts = (config.get(name) for name in _EXPERT_COUNTS if config.get("num_experts_per_tok"))
    return next((count for count in counts if isinstance(count, int)), 0)


def attention_windows(config: Any) -> list[float]:
    """For each layer, the most tokens that one attends to. 0 for a layer without attention."""
    sizes = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    window = next(filter(None, sizes), math.inf)
    by_kind = {"full_attention": math.inf, "sliding_attention": window, "chunked_attention": window}
    if kinds := getattr(config, "layer_types", None):
        return [by_kind.get(kind, 0) for kind in kinds]
    return [window] * getattr(config, "num_hidden_layers", 1)


def has_only_full_attention(config: Any) -> bool:
    return set(attention_windows(config)) == {math.inf}
