"""Checks of stored files: checksums, stamps and format numbers."""

import os
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import xxhash
from msgspec import Struct, json

from hpc_rl.fs.atomic import open_fresh

_BLOCK_BYTES = 4096
# A stamp reads a file of up to this size whole, and samples blocks of a larger one.
_READ_WHOLE_BYTES = 32 * 2**20
_SAMPLED_BLOCKS = 256


class Damaged(Exception):
    """The error for a file that is missing, or that differs from what was written."""


class _FormatField(Struct):
    format: int


def format_of(data: bytes | memoryview, decode: Callable[..., _FormatField] = json.decode) -> int:
    """The `format` field of a stored record. Read it first: another format may not decode."""
    return decode(data, type=_FormatField).format


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


class Stamp(Struct, frozen=True, array_like=True):
    """A cheap fingerprint of a file that may be too large to read. Stored in a run's state."""

    size: int
    modified_ns: int
    digest: str


def stamp_of(path: Path) -> Stamp:
    digest = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        if status.st_size <= _READ_WHOLE_BYTES:
            digest.update(file.readall())
        else:
            for offset in _sampled_offsets(file, status.st_size, path.suffix):
                digest.update(os.pread(file.fileno(), _BLOCK_BYTES, offset))
    return Stamp(status.st_size, status.st_mtime_ns, digest.hexdigest())


def is_unchanged(path: Path, stamp: Stamp) -> bool:
    """Whether the content is the same, as after a copy or a touch. It may raise OSError."""
    with open_fresh(path) as file:
        status = os.fstat(file.fileno())
    if status.st_size != stamp.size:
        return False
    return status.st_mtime_ns == stamp.modified_ns or stamp_of(path).digest == stamp.digest


def _sampled_offsets(file: BinaryIO, size: int, suffix: str) -> Iterator[int]:
    yield from range(0, size, size // _SAMPLED_BLOCKS)
    if suffix == ".safetensors":
        # Training may change only some small tensors, which even spacing would miss.
        length = int.from_bytes(file.read(8), "little")
        header = json.decode(file.read(length))
        starts = sorted(each["data_offsets"][0] for each in header.values() if "shape" in each)
        middles = [(a + b) // 2 for a, b in pairwise([*starts, size - 8 - length])]
        stride = len(middles) // (4 * _SAMPLED_BLOCKS) + 1
        yield from (8 + length + middle for middle in middles[::stride])
