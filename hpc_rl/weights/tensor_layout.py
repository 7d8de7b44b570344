"""How tensors lie in a bucket: end to end, as in a safetensors file and in SGLang's broadcasts."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import TypeVar

import msgspec

# By torch's name: safetensors' name, and the bytes of an element.
_DTYPES = {
    "float64": ("F64", 8), "float32": ("F32", 4), "float16": ("F16", 2), "bfloat16": ("BF16", 2),
    "int64": ("I64", 8), "int32": ("I32", 4), "int16": ("I16", 2), "int8": ("I8", 1),
    "uint8": ("U8", 1), "bool": ("BOOL", 1),
}  # fmt: skip
T = TypeVar("T")


class TensorSpec(msgspec.Struct, frozen=True, array_like=True):
    """A tensor's name, type and shape."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def width(self) -> int:
        return _DTYPES[self.dtype][1]

    @property
    def size(self) -> int:
        return self.width * math.prod(self.shape)


def into_shards(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> list[list[T]]:
    """In order, and at most `limit` bytes each. An item that is larger has a shard to itself."""
    shards: list[list[T]] = []
    room = -1
    for item in items:
        if (size := size_of(item)) > room:
            shards.append([])
            room = limit
        shards[-1].append(item)
        room -= size
    return shards


def spans(entries: Sequence[TensorSpec]) -> dict[str, slice]:
    """Where each tensor's bytes are."""
    ends = accumulate(entry.size for entry in entries)
    return {e.name: slice(end - e.size, end) for e, end in zip(entries, ends, strict=True)}


def header(entries: Sequence[TensorSpec]) -> bytes:
    """What makes a safetensors file of those bytes.

    The library would copy them first, and could not tell where in the file a change falls.
    """
    table: dict[str, object] = {"__metadata__": {"format": "pt"}}
    for entry, span in zip(entries, spans(entries).values(), strict=True):
        place = {"shape": entry.shape, "data_offsets": (span.start, span.stop)}
        table[entry.name] = {"dtype": _DTYPES[entry.dtype][0], **place}
    text = msgspec.json.encode(table)
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
