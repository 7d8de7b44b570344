"""Sequence parallelism by DeepSpeed's Ulysses. For attention, ranks trade tokens for heads."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from hpc_rl.train.ranks import Ranks


def ulysses_attention(attend: Callable[..., Any], ranks: Ranks) -> Callable[..., Any]:
    """An attention function of `transformers` that takes a part of a row, and the whole mask.

    DeepSpeed's `register_with_transformers` would drop the mask, and so mix the row's samples.
    """
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

    @cache
    def exchange_for(heads: int, key_heads: int, head_size: int) -> Any:
        return UlyssesSPAttentionHF(
            attend,
            batch_size=1,
            attn_head_count=heads,
            attn_head_size=head_size,
            kv_head_count=key_heads,
            num_hidden_layers=1,
            process_group=ranks.group,
            seq_length_is_variable=True,
        )

    def attend_together(
        module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, **rest: Any
    ) -> Any:
        # DeepSpeed insists on positions. Not every model passes them, and the mask says it all.
        rest["position_ids"] = query.new_zeros((1, 1), dtype=torch.long)
        exchange = exchange_for(query.shape[1], key.shape[1], query.shape[3])
        output, weights = exchange(module, query, key, value, mask, **rest)
        return output.unflatten(2, (query.shape[1], -1)), weights

    return attend_together
