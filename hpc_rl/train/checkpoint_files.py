"""The learner's state as safetensors files, the same for any number of ranks and ZeRO stage.

learner.json                 the CheckpointHeader
learner-00000.safetensors    tensors named `<part>/<parameter>` and `buffer/<name>`
"""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from hpc_rl.errors import RunError
from hpc_rl.fs.atomic import make_folder
from hpc_rl.fs.checksums import format_of
from hpc_rl.train.backends.base import MOMENTS, Part, TrainBackend
from hpc_rl.weights.export import Sharding

FORMAT = 1
# A rank holds at most one shard in host memory. A larger tensor is a shard by itself.
SHARD_BYTES = 512 * 2**20
_HEADER = "learner.json"


class CheckpointHeader(msgspec.Struct):
    """The content of learner.json."""

    format: int
    step: int
    optimizer_updates: int
    shards: list[str]


class _TensorSlot(NamedTuple):
    """The place of one tensor in a live learner."""

    key: str
    shape: torch.Size
    read: Callable[[], Tensor]
    write: Callable[[Tensor], object]


def save(folder: Path, objective: nn.Module, backend: TrainBackend, step: int) -> list[Path]:
    """A collective. Returns the files that this rank wrote."""
    make_folder(folder)
    ranks = backend.mesh.world
    shards = _into_shards(_slots(objective, backend))
    names = [f"learner-{number:05}.safetensors" for number in range(len(shards))]
    written = []
    # In each round every rank is given one shard, and then all write at the same time.
    for first in range(0, len(shards), ranks.size):
        if tensors := _gather(shards[first : first + ranks.size], ranks.rank):
            written.append(folder / names[first + ranks.rank])
            save_file(tensors, written[-1])
        del tensors
    if ranks.rank == 0:
        written.append(folder / _HEADER)
        written[-1].write_bytes(
            msgspec.json.encode(CheckpointHeader(FORMAT, step, backend.updates, names))
        )
    ranks.barrier()
    return written


def load(folder: Path, objective: nn.Module, backend: TrainBackend) -> int:
    """A collective. Returns the step."""
    header = _read_header(folder)
    _fill(_slots(objective, backend), folder, header)
    backend.resume(header.optimizer_updates)
    return header.step


class SavedValues(Sharding):
    """Gives a checkpoint's values in place of an objective's own. The files are only mapped."""

    def __init__(self, objective: nn.Module, folder: Path) -> None:
        self._saved: dict[Tensor, Tensor] = {}
        live = {f"value/{name}": each for name, each in _trained(objective)} | _buffers(objective)
        slots = [
            _TensorSlot(key, each.shape, each.detach, partial(self._saved.__setitem__, each))
            for key, each in live.items()
        ]
        _fill(slots, folder, _read_header(folder))

    def gather(self, tensor: Tensor) -> Tensor:
        return self._saved.get(tensor, tensor).to(tensor.dtype)


def _slots(objective: nn.Module, backend: TrainBackend) -> list[_TensorSlot]:
    parts: tuple[Part, ...] = ("value", *MOMENTS)
    buffers = [
        _TensorSlot(key, each.shape, each.detach, each.detach().copy_)
        for key, each in _buffers(objective).items()
    ]
    return buffers + [
        _TensorSlot(
            f"{part}/{name}",
            backend.sharding.whole_shape(parameter),
            partial(backend.read, parameter, part),
            partial(backend.write, parameter, part),
        )
        for part in parts
        for name, parameter in _trained(objective)
    ]


def _trained(objective: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """The trainable parameters. Frozen ones are loaded from the starting model again."""
    return [(name, each) for name, each in objective.named_parameters() if each.requires_grad]


def _buffers(objective: nn.Module) -> dict[str, Tensor]:
    persistent = objective.state_dict(keep_vars=True).keys()
    return {f"buffer/{n}": each for n, each in objective.named_buffers() if n in persistent}


def _into_shards(slots: list[_TensorSlot]) -> list[list[_TensorSlot]]:
    shards: list[list[_TensorSlot]] = []
    room = 0
    for slot in slots:
        size = 4 * slot.shape.numel()
        if not shards or size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(slot)
        room -= size
    return shards


def _gather(shards: list[list[_TensorSlot]], keep: int) -> dict[str, Tensor]:
    """Take part in gathering every tensor, and keep those of one shard."""
    kept = {}
    for number, shard in enumerate(shards):
        for slot in shard:
            tensor = slot.read()
            if number == keep:
                kept[slot.key] = tensor.cpu().contiguous()
    return kept


def _read_header(folder: Path) -> CheckpointHeader:
    try:
        # List the folder: NFS remembers a failed lookup, and other hosts wrote these files.
        present = set(os.listdir(folder))
        data = (folder / _HEADER).read_bytes()
        if (found := format_of(data)) != FORMAT:
            raise RunError(
                f"The checkpoint {folder} has format {found}, and this hpc-rl reads format "
                f"{FORMAT}. Use the version of hpc-rl that wrote it."
            )
        header = msgspec.json.decode(data, type=CheckpointHeader)
    except (FileNotFoundError, msgspec.DecodeError) as error:
        raise RunError(f"{folder} is not a whole checkpoint: {error}") from error
    if missing := sorted(set(header.shards) - present):
        raise RunError(f"{folder} is not a whole checkpoint: {missing[0]} is missing.")
    return header


def _fill(slots: list[_TensorSlot], folder: Path, header: CheckpointHeader) -> None:
    empty = {slot.key: slot for slot in slots}
    for key, tensor in _tensors(folder, header):
        if slot := empty.pop(key, None):
            if tensor.shape != slot.shape:
                shapes = f"{list(tensor.shape)}, not {list(slot.shape)}"
                raise _other_model(folder, f"its {key} has shape {shapes}")
            slot.write(tensor)
        elif key.startswith("value/"):
            raise _other_model(folder, f"the job's model has no {key}")
    if empty:
        raise _other_model(folder, f"it has no {next(iter(empty))}")


def _tensors(folder: Path, header: CheckpointHeader) -> Iterator[tuple[str, Tensor]]:
    """They are mapped, not copied, so a rank reads from disk only the pieces that it keeps."""
    for name in header.shards:
        try:
            with safe_open(folder / name, framework="pt") as file:
                for key in file.offset_keys():
                    yield key, file.get_tensor(key)
        except SafetensorError as error:
            raise RunError(f"The checkpoint file {folder / name} is damaged: {error}") from error


def _other_model(folder: Path, difference: str) -> RunError:
    return RunError(
        f"The checkpoint {folder} is of another model: {difference}. "
        "Give the job its earlier model, or a new run_dir."
    )
