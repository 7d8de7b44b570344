"""Writes one rank's share of a version's files."""

import os
from functools import partial
from pathlib import Path
from typing import Literal

import torch
import xxhash
from torch import Tensor

from hpc_rl.algorithms.balance import balance_by_cost
from hpc_rl.weights.buckets import Bucket, PublishedFiles, other_files, plan_buckets, write_file
from hpc_rl.weights.disk import delta
from hpc_rl.weights.disk.version_folders import DELTA_SUFFIX
from hpc_rl.weights.export import Export
from hpc_rl.weights.tensor_layout import header

# Comparing doubles the pause, so a file whose delta was too large is left out for this many steps.
_DENSE_FOR = 8


class Writer:
    """Training stands still only for `copy`. `write` can then run during the next step.

    It must have ended before the next `copy`. With `keep`, the memory for the copies is reserved
    once: a delta is found against it, and a GPU copies faster to it if it is pinned. Otherwise each
    tensor is copied into memory that is free between steps, such as that of its gradient.
    """

    def __init__(
        self,
        export: Export,
        bucket_size: int,
        rank: int,
        ranks: int,
        keep: Literal["pinned", "pageable"] | None = None,
    ) -> None:
        self._buckets = plan_buckets(export, bucket_size)
        self._files = other_files(export, self._buckets) if rank == 0 else {}
        shares = balance_by_cost([bucket.size for bucket in self._buckets], ranks)
        self._own = [self._buckets[index] for index in shares[rank]]
        self._kept = {
            bucket: torch.empty(bucket.size, dtype=torch.uint8, pin_memory=keep == "pinned")
            for bucket in (self._own if keep else [])
        }
        # The bytes that wait to be written, by their offset in the bucket.
        self._copies: dict[Bucket, dict[int, Tensor]] = {}
        self._changes: dict[Bucket, delta.Changes] = {}
        self._count = 0
        self._dense_until: dict[Bucket, int] = {}
        self._last: Path | None = None

    def copy(self, *, as_delta: bool) -> None:
        """A collective: copy this rank's share to host memory. A delta is against the last copy."""
        self._changes, self._count = {}, self._count + 1
        self._copies = {b: {0: self._kept[b]} if self._kept else {} for b in self._own}
        for bucket in self._buckets:
            if bucket not in self._copies:
                bucket.visit(None)
            elif not self._kept:
                bucket.visit(partial(_copy_into, self._copies[bucket]))
            elif as_delta and self._count >= self._dense_until.get(bucket, 0):
                changes = self._changes[bucket] = delta.Changes(self._kept[bucket].numpy())
                bucket.visit(partial(_compare, changes))
            else:
                bucket.fill(self._kept[bucket])

    def write(self, folder: Path) -> PublishedFiles:
        checksums, deltas, size = {}, [], 0
        for bucket in self._own:
            parts = (part.numpy().data for _, part in sorted(self._copies.pop(bucket).items()))
            whole: list[bytes | memoryview] = [header(bucket.entries), *parts]
            checksums[bucket.file] = _checksum(*whole)
            changes = self._changes.get(bucket)
            if changes and (patch := changes.encode(len(whole[0]))):
                deltas.append(bucket.file)
                size += write_file(folder, bucket.file + DELTA_SUFFIX, patch)
            else:
                size += write_file(folder, bucket.file, *whole)
                if changes:
                    self._dense_until[bucket] = self._count + _DENSE_FOR
        for name, content in self._files.items():
            checksums[name] = _checksum(content)
            if not (deltas and self._linked(name, folder)):
                size += write_file(folder, name, content)
        self._last = folder
        return PublishedFiles(checksums, deltas, size)

    def _linked(self, name: str, folder: Path) -> bool:
        """Hard-link an unchanged file: a tokenizer is often larger than a delta."""
        assert self._last
        try:
            os.link(self._last / name, folder / name)
        except OSError:
            return False
        return True


def _copy_into(copies: dict[int, Tensor], place: slice, data: Tensor) -> None:
    # An empty tensor has the offset of the next one.
    if data.numel():
        copies[place.start] = data.to("cpu", copy=True)


def _compare(changes: delta.Changes, place: slice, data: Tensor) -> None:
    changes.update(place, data.cpu().numpy())


def _checksum(*parts: bytes | memoryview) -> str:
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()
