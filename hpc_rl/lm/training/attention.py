"""Attention over a packed row, in which each token sees only the earlier tokens of its samples."""

import inspect
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.flex_attention import flex_attention_forward
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from hpc_rl.lm.model.shape import attention_windows, layer_config
from hpc_rl.lm.training.packing import TokenLayout
from hpc_rl.train.objective import Attention

_BLOCK = 128
_IN_BLOCKS = "hpc_rl_blocks"
_MASKED_KINDS = {"full_attention", "sliding_attention"}
# Passes with and without gradients, adapters and windows each compile a variant.
_MAX_VARIANTS = 64
# FlexAttention's kernels are tuned for heads up to this size.
_MAX_HEAD_SIZE = 256


def takes_packed_rows(network: Any) -> bool:
    """Whether our masks alone decide what a token sees. Recurrent layers would ignore them."""
    config = network.config.get_text_config()
    windows = _windows(config)
    masked = windows.keys() <= _MASKED_KINDS and all(len(each) == 1 for each in windows.values())
    if set(attention_windows(config)) != {math.inf}:
        # A config.json may have these keys though its architecture ignores them.
        own = inspect.signature(type(config)).parameters
        reads_kinds = "layer_types" in own or not getattr(config, "layer_types", None)
        slides = hasattr(inspect.getmodule(network), "create_sliding_window_causal_mask")
        masked = masked and reads_kinds and slides
    plain = network.is_backend_compatible() and not getattr(network, "_is_stateful", False)
    return bool(masked and plain and network.config._attn_implementation == "sdpa")


def skip_hidden_blocks(network: Any) -> None:
    """Make attention skip the blocks that its mask hides.

    FlexAttention does that on a GPU, but has no backward pass on a CPU.
    """
    config = network.config.get_text_config()
    layers = (layer_config(config, number) for number in range(len(attention_windows(config))))
    head_size = max(getattr(layer, "head_dim", None) or 0 for layer in layers)
    if not network._supports_flex_attn or head_size > _MAX_HEAD_SIZE:
        return
    if torch.cuda.is_available():
        AttentionInterface.register(name := "flex_attention", _attend_compiled)
    else:
        AttentionInterface.register(name := _IN_BLOCKS, _attend_in_blocks)
        AttentionMaskInterface.register(name, sdpa_mask)
    network.set_attn_implementation(name)


def share_attention(network: Any, together: Callable[[Attention], Attention]) -> None:
    """Make each layer's attention one over the whole row, of which this rank has a part."""
    own = network.config._attn_implementation
    AttentionInterface.register(shared := f"shared_{own}", together(AttentionInterface()[own]))
    AttentionMaskInterface.register(shared, AttentionMaskInterface()[own])
    network.set_attn_implementation(shared)
    # Where `transformers` can't switch, it only warns.
    assert network.config._attn_implementation == shared


def model_inputs(layout: TokenLayout, network: Any, parts: int = 1) -> dict[str, Any]:
    """A packed row is padded, so that it can be cut into that many equal parts."""
    tokens = layout.tokens.to(network.device)
    if layout.positions is None or layout.seen_until is None:
        return {"input_ids": tokens}
    is_flex = network.config._attn_implementation.endswith("flex_attention")
    # Whole blocks, and at least two, so that the kernel is compiled for few shapes.
    length = max(tokens.numel(), 2 * _BLOCK if is_flex else 0)
    length += -length % math.lcm(parts, _BLOCK if is_flex else 1)
    extra = (0, length - tokens.numel())
    tokens, positions = pad(tokens, extra), pad(layout.positions.to(tokens), extra)
    seen_until = pad(layout.seen_until.to(tokens), extra, value=length)
    masks = {
        kind: (_block_mask if is_flex else _dense_mask)(seen_until, positions, window)
        for kind, (window,) in _windows(network.config.get_text_config()).items()
    }
    # A model with several kinds of layer takes a mask for each.
    mask = masks if len(masks) > 1 else masks.popitem()[1]
    return {"input_ids": tokens, "position_ids": positions[None], "attention_mask": mask}


def _windows(config: Any) -> dict[str, set[float]]:
    """The sizes of the attention windows, by kind of layer."""
    sizes = attention_windows(config)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(sizes)
    pairs = set(zip(kinds, sizes, strict=True))
    return {kind: {size for other, size in pairs if other == kind} for kind in kinds}


def _attend_compiled(*arguments: Any, **options: Any) -> Any:
    """Past its limit Dynamo would run it uncompiled, with a score for every pair of tokens.

    The limit is set at each call because it is a thread's own, and autograd has its own threads.
    """
    with torch._dynamo.config.patch(
        recompile_limit=_MAX_VARIANTS, fail_on_recompile_limit_hit=True
    ):
        return flex_attention_forward(*arguments, **options)


def _attend_in_blocks(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **rest: Any
) -> tuple[Tensor, None]:
    """Attend from each block of queries to only the keys that any of them sees."""
    is_ours = attention_mask is not None and attention_mask.dtype == torch.bool
    if not is_ours or query.shape[2] <= _BLOCK or rest.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **rest)
    parts = []
    for queries, mask in zip(query.split(_BLOCK, 2), attention_mask.split(_BLOCK, 2), strict=True):
        seen = mask.any(dim=(0, 1, 2)).nonzero()[:, 0]
        keys, values = key.index_select(2, seen), value.index_select(2, seen)
        parts.append(sdpa_attention_forward(module, queries, keys, values, mask[..., seen], **rest))
    return torch.cat([output for output, _ in parts], dim=1), None


def _rule(seen_until: Tensor, positions: Tensor, window: float) -> Callable[..., Tensor]:
    def sees(row: object, head: object, query: Tensor, key: Tensor) -> Tensor:
        in_sample = (key <= query) & (query < seen_until[key])
        if window == math.inf:
            return in_sample
        return in_sample & (positions[query] - positions[key] < window)

    return sees


def _dense_mask(seen_until: Tensor, positions: Tensor, window: float) -> Tensor:
    places = torch.arange(len(positions), device=positions.device)
    sees = _rule(seen_until, positions, window)
    return sees(None, None, places[:, None], places[None, :])[None, None]


def _block_mask(seen_until: Tensor, positions: Tensor, window: float) -> BlockMask:
    create = _compiled_create_block_mask() if positions.is_cuda else create_block_mask
    sees, length = _rule(seen_until, positions, window), len(positions)
    return create(sees, None, None, length, length, device=positions.device)


@cache
def _compiled_create_block_mask() -> Callable[..., BlockMask]:
    """When compiled, it never holds the dense mask in memory."""
    return torch.compile(create_block_mask)
