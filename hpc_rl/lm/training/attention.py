"""Attention over a packed row, in which each token sees only the earlier tokens of its samples."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from hpc_rl.lm.model.shape import has_only_full_attention
from hpc_rl.lm.training.packing import TokenLayout
from hpc_rl.train.objective import Attention

_BLOCK = 128
_IN_BLOCKS = "hpc_rl_blocks"


def takes_packed_rows(network: Any) -> bool:
    """Whether our mask alone decides what a token of this model sees.

    Ours would replace a sliding window's mask, and recurrent or convolutional layers ignore it.
    """
    full = has_only_full_attention(network.config.get_text_config())
    plain = network.is_backend_compatible() and not getattr(network, "_is_stateful", False)
    return bool(full and plain and network.config._attn_implementation == "sdpa")


def skip_hidden_blocks(network: Any) -> None:
    """Make attention skip the blocks that its mask hides.

    FlexAttention does that on a GPU, but has no backward pass on a CPU.
    """
    if not network._supports_flex_attn:
        return
    if not torch.cuda.is_available():
        AttentionInterface.register(_IN_BLOCKS, _attend_in_blocks)
        AttentionMaskInterface.register(_IN_BLOCKS, sdpa_mask)
    network.set_attn_implementation("flex_attention" if torch.cuda.is_available() else _IN_BLOCKS)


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
    # Whole blocks, so that the kernel is compiled for few shapes.
    extra = (0, -tokens.numel() % math.lcm(parts, _BLOCK if is_flex else 1))
    tokens, positions = pad(tokens, extra), pad(layout.positions.to(tokens), extra)
    seen_until = pad(layout.seen_until.to(tokens), extra, value=len(positions))
    mask: Tensor | BlockMask
    if is_flex:
        mask = _block_mask(seen_until)
    else:
        places = torch.arange(len(positions), device=tokens.device)
        mask = _sees(places[:, None], places[None, :], seen_until)[None, None]
    return {"input_ids": tokens, "position_ids": positions[None], "attention_mask": mask}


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


def _sees(query: Tensor, key: Tensor, seen_until: Tensor) -> Tensor:
    return (key <= query) & (query < seen_until[key])


def _block_mask(seen_until: Tensor) -> BlockMask:
    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return _sees(query, key, seen_until)

    create = _compiled_create_block_mask() if seen_until.is_cuda else create_block_mask
    return create(sees, None, None, len(seen_until), len(seen_until), device=seen_until.device)


@cache
def _compiled_create_block_mask() -> Callable[..., BlockMask]:
    """When compiled, it never holds the dense mask in memory."""
    return torch.compile(create_block_mask)
