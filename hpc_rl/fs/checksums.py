"""Manifests, which prove that a folder's files are the ones that were written."""

import json
import os
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import msgspec
import xxhash
from msgspec import Struct

from hpc_rl.fs.atomic import open_fresh, write_atomic


class Damaged(Exception):
    """A file is missing, or is not what its manifest says."""


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def write_manifest(manifest: Path, files: Iterable[Path]) -> str:
    """Describe files in or below the manifest's folder. Returns one checksum for them all."""
    entries = {str(file.relative_to(manifest.parent)): checksum(file) for file in sorted(files)}
    text = msgspec.json.encode(entries)
    write_atomic(manifest, text)
    return xxhash.xxh3_128_hexdigest(text)


def verify(manifest: Path, expected: str | None = None) -> None:
    try:
        text = manifest.read_bytes()
        if expected not in (None, xxhash.xxh3_128_hexdigest(text)):
            raise Damaged(f"{manifest} describes other files than were announced")
        for name, written in msgspec.json.decode(text, type=dict[str, str]).items():
            if checksum(manifest.parent / name) != written:
                raise Damaged(f"{manifest.parent / name} has changed since it was written")
    except OSError as error:
        raise Damaged(f"{error.filename} can't be read: {error.strerror}") from error
    except msgspec.DecodeError as error:
        raise Damaged(f"{manifest} is not a manifest") from error


# MERGED: Telling whether a large file is still the one that it was, without reading it all.

_BLOCK = 4096
# A file up to this size is read whole. Of a larger one, so many blocks are.
_WHOLE = 32 * 2**20
_BLOCKS = 256


class Stamp(Struct, frozen=True, array_like=True):
    """Stored in a run's state."""

    size: int
    modified_ns: int
    digest: str


def stamp_of(path: Path) -> Stamp:
    digest = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        if status.st_size <= _WHOLE:
            digest.update(file.readall())
        else:
            for offset in _sampled_offsets(file, status.st_size, path.suffix):
                digest.update(os.pread(file.fileno(), _BLOCK, offset))
    return Stamp(status.st_size, status.st_mtime_ns, digest.hexdigest())


def is_unchanged(path: Path, stamp: Stamp) -> bool:
    """One that was only copied or touched is. Raises OSError if it can't be read."""
    with open_fresh(path) as file:
        status = os.fstat(file.fileno())
    if status.st_size != stamp.size:
        return False
    return status.st_mtime_ns == stamp.modified_ns or stamp_of(path).digest == stamp.digest


def _sampled_offsets(file: BinaryIO, size: int, suffix: str) -> Iterator[int]:
    yield from range(0, size, size // _BLOCKS)
    if suffix == ".safetensors":
        # Training may change only some small tensors, which even spacing would miss.
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        starts = sorted(each["data_offsets"][0] for each in header.values() if "shape" in each)
        middles = [(a + b) // 2 for a, b in pairwise([*starts, size - 8 - length])]
        yield from (8 + length + at for at in middles[:: len(middles) // (4 * _BLOCKS) + 1])
