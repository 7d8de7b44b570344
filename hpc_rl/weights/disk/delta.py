"""A file's changes, to the bit: which of its 16-bit words differ, and their new values.

A delta is a safetensors file of two arrays, `positions` and `values`.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from hpc_rl.fs.checksums import Damaged

Bytes = NDArray[np.uint8]

# In words. The comparison and the copy that follows it then find their data in the cache.
_STRIDE = 2**17


class Changes:
    """Updates a copy of a file's bytes, and remembers which words changed, in one bit each."""

    def __init__(self, copy: Bytes) -> None:
        self._copy = copy
        self._words = copy[: len(copy) // 2 * 2].view(np.uint16)
        self._masks: list[tuple[int, Bytes]] = []
        # It doesn't hold for a tensor that begins or ends in the middle of a word.
        self._describable = True

    def update(self, place: slice, data: Bytes) -> None:
        if place.start % 2 or place.stop % 2:
            self._copy[place], self._describable = data, False
            return
        words = data.view(np.uint16)
        for offset in range(0, len(words), _STRIDE):
            new, start = words[offset : offset + _STRIDE], place.start // 2 + offset
            old = self._words[start : start + len(new)]
            self._masks.append((start, np.packbits(old != new)))
            old[:] = new

    def encode(self, header_size: int) -> bytes | None:
        """For a file with the copy after a header. None if the file itself would be smaller."""
        kind = np.dtype(np.uint32 if header_size + len(self._copy) < 2**33 else np.uint64)
        count = sum(int(np.bitwise_count(mask).sum()) for _, mask in self._masks)
        if not self._describable or count * (kind.itemsize + 2) >= len(self._copy):
            return None
        found = [
            (np.flatnonzero(np.unpackbits(mask).view(bool)) + start).astype(kind)
            for start, mask in self._masks
        ]
        positions = np.concatenate([np.empty(0, kind), *found])
        return save({"positions": positions + header_size // 2, "values": self._words[positions]})


def apply(delta: Path, file: Path) -> None:
    """In place. Only the file's checksum can tell whether the result is right."""
    try:
        changes = load(delta.read_bytes())
        words = np.memmap(file, np.uint16, "r+", shape=file.stat().st_size // 2)
        words[changes["positions"]] = changes["values"]
    except (SafetensorError, KeyError, IndexError, ValueError) as error:
        raise Damaged(f"{delta} has changed since it was written") from error
