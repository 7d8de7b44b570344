"""A key-value cache that grows in place. That of `transformers` is copied whole for each token."""

from typing import Any
from weakref import ref

from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

# It is copied to make room for so many more tokens, or for an eighth more if that is more.
_LEAST_ROOM = 16


def growing_cache() -> DynamicCache:
    """With no config it keeps all of a sliding window's past, so its layers stay aligned."""
    cache = DynamicCache()
    cache.layer_class_to_replicate = _GrowingLayer
    return cache


class _GrowingLayer(DynamicLayer):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._stores = _Store(), _Store()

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


class _Store:
    """Shapes are [rows, heads, tokens, width]. Each head's tokens have room after them."""

    # Weak, so that the memory goes as soon as rows are chosen or joined into another tensor.
    _last: ref[Tensor] | None = None

    def extended(self, old: Tensor, new: Tensor) -> Tensor:
        rows, heads, start, width = old.shape
        end = start + new.shape[2]
        if self._last and self._last() is old and end * width <= old.stride(1):
            longer = old.as_strided((rows, heads, end, width), old.stride())
        else:
            room = max(_LEAST_ROOM, end // 8)
            longer = old.new_empty(rows, heads, end + room, width)[:, :, :end]
            longer[:, :, :start] = old
        longer[:, :, start:] = new
        self._last = ref(longer)
        return longer
