"""What a model's config says of its layers. It needs neither torch nor transformers."""

import math
from collections.abc import Mapping
from typing import Any

from hpc_rl.errors import BadInput

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
# The model types whose gradients are tested with divided experts.
_DIVISIBLE_MIXTURES = ("qwen3_moe", "mixtral")


def expert_count(config: Mapping[str, Any]) -> int:
    """The experts among which a layer routes tokens. 0 for a dense model."""
    counts = (config.get(name) for name in _EXPERT_COUNTS if config.get("num_experts_per_tok"))
    return next((count for count in counts if isinstance(count, int)), 0)


def layer_config(config: Any, number: int) -> Any:
    """Where layers differ, as in Gemma 4, the whole config refuses to give their sizes."""
    return config.per_layer_config[number] if getattr(config, "is_heterogeneous", False) else config


def attention_windows(config: Any) -> list[float]:
    """For each layer, the most tokens that one attends to. 0 for a layer without attention."""
    count = getattr(config, "num_hidden_layers", 1)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * count
    return [_window_of(layer_config(config, number), kind) for number, kind in enumerate(kinds)]


def _window_of(layer: Any, kind: str) -> float:
    if kind in ("sliding_attention", "chunked_attention"):
        sizes = (getattr(layer, name, None) for name in ("sliding_window", "attention_chunk_size"))
        return next(filter(None, sizes), math.inf)
    return math.inf if kind == "full_attention" else 0


def splits_of_heads(heads: int, key_heads: int) -> list[int]:
    """Key-value heads are divided among the GPUs, or copied where there are fewer."""
    sizes = (size for size in range(1, heads + 1) if heads % size == 0)
    return [size for size in sizes if 0 in (key_heads % size, size % key_heads)]


def check_heads(config: Any, size: int, subject: str, prefix: str = "") -> None:
    """Raise BadInput unless attention can be split `size` ways. `prefix` precedes each size."""
    for number in range(getattr(config, "num_hidden_layers", 1)):
        layer = layer_config(config, number)
        heads = getattr(layer, "num_attention_heads", None) or size
        shared = getattr(layer, "num_key_value_heads", None) or heads
        if size not in (fitting := splits_of_heads(heads, shared)):
            raise BadInput(
                f"{subject} splits the model over {size} GPUs, but it has {heads} attention heads "
                f"and {shared} key-value heads. Use {' or '.join(f'{prefix}{n}' for n in fitting)}."
            )


def can_divide_rows(config: Any) -> bool:
    # Latent attention has keys and values of different sizes.
    first = layer_config(config, 0)
    is_plain = getattr(first, "num_attention_heads", 0) and not getattr(first, "kv_lora_rank", 0)
    return bool(is_plain) and set(attention_windows(config)) == {math.inf}


def check_sequence_parallel(config: Any, size: int) -> None:
    if size == 1:
        return
    if not can_divide_rows(config):
        raise BadInput(
            f"trainer.sequence_parallel needs plain, full attention in every layer, but this "
            f"{config.model_type} model has sliding, recurrent or latent layers. Set it to 1."
        )
    check_heads(config, size, "trainer.sequence_parallel")


def splits_of_experts(config: Mapping[str, Any]) -> list[int]:
    count = expert_count(config) if config.get("model_type") in _DIVISIBLE_MIXTURES else 0
    return [size for size in range(1, max(count, 1) + 1) if count % size == 0]


def check_expert_parallel(config: Any, size: int) -> None:
    if size in (fitting := splits_of_experts(settings := config.to_dict())):
        return
    if fitting == [1]:
        raise BadInput(
            f"trainer.expert_parallel needs a model of type {' or '.join(_DIVISIBLE_MIXTURES)} "
            f"with experts to divide, but this is a {config.model_type} model. Set it to 1."
        )
    raise BadInput(
        f"trainer.expert_parallel is {size}, which does not divide the model's "
        f"{expert_count(settings)} experts. Use {' or '.join(map(str, fitting))}."
    )


def is_classifier(config: Any) -> bool:
    """Whether it is a reward model, with a head that scores a whole sequence."""
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
