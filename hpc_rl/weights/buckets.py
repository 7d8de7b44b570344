"""An export, cut into buckets. One bucket is one file, or one message of a broadcast."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from hpc_rl.fs.atomic import make_folder, make_parents
from hpc_rl.weights.export import Export, ExportPart, Sharding
from hpc_rl.weights.tensor_layout import TensorSpec, header, into_shards, spans


class PublishedFiles(NamedTuple):
    """What one rank has written or broadcast."""

    # By file, or by bucket.
    checksums: dict[str, str]
    # The files of which only a delta was written.
    deltas: list[str]
    size: int


@dataclass(frozen=True, eq=False)
class Bucket:
    """Tensors that travel together."""

    file: str
    pieces: list[ExportPart]
    entries: list[TensorSpec]
    gather: Callable[[Tensor], Tensor]

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)

    @torch.no_grad()
    def visit(self, take: Callable[[slice, Tensor], object] | None) -> None:
        """Give `take` each tensor's place and bytes. Without it, only help others to gather."""
        places = spans(self.entries)
        for piece in self.pieces:
            values = list(map(self.gather, piece.sources))
            if take:
                _hand_over(piece.convert(*values), places, take)
            del values

    def fill(self, payload: Tensor) -> Tensor:
        self.visit(lambda place, data: payload[place].copy_(data))
        return payload


def plan_buckets(export: Export, size: int) -> list[Bucket]:
    """In order. A piece that names its file is in that file, whatever the size."""
    named: dict[str, list[tuple[ExportPart, list[TensorSpec]]]] = {}
    for piece in export.pieces:
        named.setdefault(piece.file or "", []).append((piece, _entries_of(piece, export.sharding)))
    shards = into_shards(named.pop("", []), lambda item: sum(e.size for e in item[1]), size)
    for number, shard in enumerate(shards, 1):
        suffix = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        named[f"model{suffix}.safetensors"] = shard
    return [
        Bucket(
            file,
            [piece for piece, _ in content],
            # The widest first, so that each is aligned.
            sorted((e for _, entries in content for e in entries), key=lambda e: -e.width),
            export.sharding.gather,
        )
        for file, content in named.items()
    ]


def other_files(export: Export, buckets: Sequence[Bucket]) -> dict[str, bytes]:
    """Those without tensors, with the index by which `transformers` finds its shards."""
    shards = [bucket for bucket in buckets if not bucket.pieces[0].file]
    if len(shards) < 2:
        return dict(export.files)
    index = {
        "metadata": {"total_size": sum(shard.size for shard in shards)},
        "weight_map": {entry.name: shard.file for shard in shards for entry in shard.entries},
    }
    return {**export.files, "model.safetensors.index.json": msgspec.json.encode(index)}


def unpacked(entries: Sequence[TensorSpec], payload: Tensor) -> dict[str, Tensor]:
    places = spans(entries)
    return {
        entry.name: payload[places[entry.name]].view(getattr(torch, entry.dtype)).view(entry.shape)
        for entry in entries
    }


def write_file(folder: Path, name: str, *parts: bytes | memoryview) -> int:
    """Returns its size."""
    with make_parents(folder, name).open("wb") as file:
        file.writelines(parts)
    return sum(map(len, parts))


def write_export(export: Export, folder: Path, size: int) -> None:
    """In one process, which holds one bucket at a time."""
    buckets = plan_buckets(export, size)
    make_folder(folder)
    for bucket in buckets:
        payload = bucket.fill(torch.empty(bucket.size, dtype=torch.uint8, device="cpu"))
        write_file(folder, bucket.file, header(bucket.entries), payload.numpy().data)
    for name, content in other_files(export, buckets).items():
        write_file(folder, name, content)


def _entries_of(piece: ExportPart, sharding: Sharding) -> list[TensorSpec]:
    tensors = piece.convert(*map(sharding.meta_like, piece.sources))
    return [
        TensorSpec(name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))
        for name, tensor in tensors.items()
    ]


def _hand_over(
    tensors: Mapping[str, Tensor], places: dict[str, slice], take: Callable[[slice, Tensor], object]
) -> None:
    for name, tensor in tensors.items():
        take(places[name], tensor.contiguous().view(-1).view(torch.uint8))
