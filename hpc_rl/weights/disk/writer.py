"""One rank's share of the files of a version.

Training stands still only while `take` copies that share to host memory. `write` can then run
beside the next step, and must have ended before the next `take`. Weights that are in host memory
already can be lent instead: nothing is copied, and they must not change until `write` has ended.
"""

import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from hpc_rl.algorithms.balance import balance_by_cost
from hpc_rl.weights.buckets import Bucket, gathered, other_files, plan_buckets, write_file
from hpc_rl.weights.disk import delta
from hpc_rl.weights.disk.version_folders import DELTA_SUFFIX
from hpc_rl.weights.export import Export
from hpc_rl.weights.tensor_layout import header

# Comparing doubles the stall, so a file whose delta was too large is next compared this much later.
_DENSE_FOR = 8


class PublishedFiles(NamedTuple):
    # By file, or by bucket.
    checksums: dict[str, str]
    # The files of which only a delta was written.
    deltas: list[str]
    size: int


class Writer:
    def __init__(
        self,
        export: Export,
        bucket_size: int,
        rank: int,
        ranks: int,
        *,
        pinned: bool = False,
        lent: bool = False,
    ) -> None:
        """What is `lent` can't be taken as a delta."""
        self.lent = lent
        self._buckets = plan_buckets(export, bucket_size)
        self._files = other_files(export, self._buckets) if rank == 0 else {}
        shares = balance_by_cost([bucket.size for bucket in self._buckets], ranks)
        self._own = [self._buckets[index] for index in shares[rank]]
        self._copies = {
            bucket: torch.empty(bucket.size, dtype=torch.uint8, pin_memory=pinned)
            for bucket in ([] if lent else self._own)
        }
        self._changes: dict[Bucket, delta.Changes] = {}
        self._taken = 0
        self._dense_until: dict[Bucket, int] = {}
        self._last: Path | None = None

    def take(self, *, as_delta: bool) -> None:
        """A collective. A delta is against what was taken last."""
        self._changes, self._taken = {}, self._taken + 1
        for bucket in [] if self.lent else self._buckets:
            if bucket not in self._copies:
                bucket.visit(gathered, None)
            elif as_delta and self._taken >= self._dense_until.get(bucket, 0):
                changes = self._changes[bucket] = delta.Changes(self._copies[bucket].numpy())
                bucket.visit(gathered, partial(_note, changes))
            else:
                bucket.fill(gathered, self._copies[bucket])

    def write(self, folder: Path) -> PublishedFiles:
        checksums, deltas, size = {}, [], 0
        for bucket in self._own:
            whole: list[bytes | memoryview] = [header(bucket.entries), *self._payload(bucket)]
            checksums[bucket.file] = _checksum(*whole)
            changes = self._changes.get(bucket)
            if changes and (patch := changes.encode(len(whole[0]))):
                deltas.append(bucket.file)
                size += write_file(folder, bucket.file + DELTA_SUFFIX, patch)
            else:
                size += write_file(folder, bucket.file, *whole)
                if changes:
                    self._dense_until[bucket] = self._taken + _DENSE_FOR
        for name, content in self._files.items():
            checksums[name] = _checksum(content)
            if not (deltas and self._linked(name, folder)):
                size += write_file(folder, name, content)
        self._last = folder
        return PublishedFiles(checksums, deltas, size)

    def _payload(self, bucket: Bucket) -> list[memoryview]:
        if not self.lent:
            return [self._copies[bucket].numpy().data]
        parts: list[tuple[slice, Tensor]] = []
        bucket.visit(gathered, lambda place, data: parts.append((place, data)))
        return [data.numpy().data for _, data in sorted(parts, key=lambda part: part[0].start)]

    def _linked(self, name: str, folder: Path) -> bool:
        """A tokenizer is often larger than a delta."""
        assert self._last
        try:
            os.link(self._last / name, folder / name)
        except OSError:
            return False
        return True


def _note(changes: delta.Changes, place: slice, data: Tensor) -> None:
    changes.update(place, data.cpu().numpy())


def _checksum(*parts: bytes | memoryview) -> str:
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()
