"""A batch of sequences that are decoded together, and its key-value cache."""

import inspect
from collections.abc import Sequence
from functools import cache
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

# What the argument is called depends on the model and on the release of transformers.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
# A full cache is copied with room for this many more tokens, or an eighth more if that is more.
_MIN_GROWTH = 16


def has_plain_cache(network: Any) -> bool:
    """Whether the model's whole state is keys and values by position, which can be padded."""
    if "position_ids" not in _parameters_of(network.__class__):
        return False
    layers = DynamicCache(config=network.config).layers
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)


class DecodeBatch:
    """Sequences that share one key-value cache, padded on the left so that they end together.

    `logits` are those of each row's next token. Without a `plain` cache, rows are not padded.
    """

    logits: torch.Tensor

    def __init__(self, network: Any, sequences: Sequence[Sequence[int]], plain: bool) -> None:
        self._network = network
        self._plain = plain
        self._cache: Any = growing_cache() if plain else None
        width = max(map(len, sequences))
        self._mask = self._tensor([[0] * (width - len(row)) + [1] * len(row) for row in sequences])
        self._forward(self._tensor([[0] * (width - len(row)) + list(row) for row in sequences]))

    def advance(self, tokens: list[int]) -> None:
        self._mask = pad(self._mask, (0, 1), value=1)
        self._forward(self._tensor(tokens)[:, None])

    def select(self, rows: list[int]) -> None:
        """Keep these rows, repeating those that are named more than once."""
        if rows == list(range(len(self._mask))):
            return
        index = self._tensor(rows)
        self._mask, self.logits = self._mask[index], self.logits[index]
        if self._plain:
            self._set_width(int(self._mask.sum(1).max()))
        self._cache.reorder_cache(index)

    def join(self, other: "DecodeBatch") -> None:
        """Append the other's rows. Both must have plain caches."""
        width = max(self._mask.shape[1], other._mask.shape[1])
        self._set_width(width)
        other._set_width(width)
        self._mask = torch.cat([self._mask, other._mask])
        self.logits = torch.cat([self.logits, other.logits])
        for ours, theirs in zip(self._filled_layers(), other._filled_layers(), strict=True):
            ours.keys = torch.cat([ours.keys, theirs.keys])
            ours.values = torch.cat([ours.values, theirs.values])

    def _set_width(self, width: int) -> None:
        """Add padding, or cut off what no row needs."""
        if extra := width - self._mask.shape[1]:
            self._mask = pad(self._mask, (extra, 0))
            for layer in self._filled_layers():
                layer.keys = pad(layer.keys, (0, 0, extra, 0))
                layer.values = pad(layer.values, (0, 0, extra, 0))

    def _filled_layers(self) -> list[Any]:
        return [layer for layer in self._cache.layers if layer.is_initialized]

    def _forward(self, tokens: torch.Tensor) -> None:
        accepted = _parameters_of(self._network.__class__)
        cache_name = next((name for name in _CACHE_NAMES if name in accepted), _CACHE_NAMES[0])
        options = {
            "attention_mask": self._mask if self._plain else None,
            "position_ids": (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :],
            "logits_to_keep": 1,
        }
        options = {name: value for name, value in options.items() if name in accepted}
        options[cache_name] = self._cache
        output = self._network(input_ids=tokens, use_cache=True, **options)
        self._cache = output[cache_name]
        self.logits = output.logits[:, -1]

    def _tensor(self, values: Sequence[Any]) -> torch.Tensor:
        return torch.tensor(values, device=self._network.device)


@cache
def _parameters_of(kind: Any) -> frozenset[str]:
    return frozenset(inspect.signature(kind.forward).parameters)


def growing_cache() -> DynamicCache:
    """A cache that grows in place. That of `transformers` is copied whole for each token.

    With no config it keeps all of a sliding window's past, so its layers stay aligned.
    """
    cache = DynamicCache()
    cache.layer_class_to_replicate = _GrowingLayer
    return cache


class _GrowingLayer(DynamicLayer):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._stores = _GrowingTensor(), _GrowingTensor()

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if self.keys is None or self.values is None:
            self.lazy_initialization(key_states, value_states)
            self.keys, self.values = key_states, value_states
        else:
            self.keys = self._stores[0].extended(self.keys, key_states)
            self.values = self._stores[1].extended(self.values, value_states)
        return self.keys, self.values


class _GrowingTensor:
    """Extends a [rows, heads, tokens, width] tensor into spare room after each head's tokens."""

    # Weak, so that the memory goes as soon as rows are chosen or joined into another tensor.
    _last: ref[Tensor] | None = None

    def extended(self, old: Tensor, new: Tensor) -> Tensor:
        rows, heads, start, width = old.shape
        end = start + new.shape[2]
        if self._last and self._last() is old and end * width <= old.stride(1):
            longer = old.as_strided((rows, heads, end, width), old.stride())
        else:
            room = max(_MIN_GROWTH, end // 8)
            longer = old.new_empty(rows, heads, end + room, width)[:, :, :end]
            longer[:, :, :start] = old
        longer[:, :, start:] = new
        self._last = ref(longer)
        return longer
