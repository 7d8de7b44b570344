"""The learner's state as safetensors files, which any number of ranks can load at any ZeRO stage.

learner.json                 the CheckpointHeader
learner-00000.safetensors    one rank's pieces of flattened tensors, named `<key>@<first element>`

A key is `<part>/<parameter>` or `buffer/<name>`. Format 1 has whole tensors, named by their keys.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from hpc_rl.errors import RunError
from hpc_rl.fs.atomic import make_folder
from hpc_rl.fs.checksums import format_of
from hpc_rl.train.backends.base import PARTS, Piece, TrainBackend
from hpc_rl.train.ranks import Ranks
from hpc_rl.weights import tensor_layout
from hpc_rl.weights.export import Sharding

FORMAT = 2
# Linux refuses to map a file that is larger than its memory, as on a login node.
SHARD_BYTES = 2**29
# How many elements go from a GPU to the host at a time.
CHUNK = 2**24
_HEADER = "learner.json"


class CheckpointHeader(msgspec.Struct):
    """The content of learner.json."""

    format: int
    step: int
    optimizer_updates: int
    shards: list[str]
    # Of the whole tensors, by key.
    shapes: dict[str, list[int]] = {}


class _Held(NamedTuple):
    """What one rank or one checkpoint has of a tensor."""

    shape: list[int]
    pieces: list[Piece]


def save(
    folder: Path, objective: nn.Module, backend: TrainBackend, step: int
) -> Future[list[Path]]:
    """A collective: start to write this rank's pieces. The future gives its files.

    Nothing is gathered or copied first: the back end puts off its next update until the end.
    """
    ranks, state = backend.mesh.world, _trained_state(backend)
    if backend.is_replicated:
        state = {key: _Held(held.shape, _share_of(held, ranks)) for key, held in state.items()}
    if ranks.rank == 0:
        # Buffers are the same on all ranks, and may change before the next update.
        state |= {key: _whole(each.clone()) for key, each in _buffers(objective).items()}
    shards = _plan_shards(state)
    counts = ranks.gather(len(shards), int)
    names = [f"learner-{number:05}.safetensors" for number in range(sum(counts))]
    files = [folder / name for name in names[sum(counts[: ranks.rank]) :][: len(shards)]]
    shapes = {key: held.shape for key, held in state.items()}
    header = CheckpointHeader(FORMAT, step, backend.updates, names, shapes)
    stream = None
    if ranks.device.type == "cuda":
        stream = torch.cuda.Stream(ranks.device)
        stream.wait_stream(torch.cuda.current_stream())

    def write() -> list[Path]:
        if stream is not None:
            # A new thread starts on GPU 0.
            torch.cuda.set_device(ranks.device)
            torch.cuda.set_stream(stream)
        make_folder(folder)
        for file, shard in zip(files, shards, strict=True):
            _write_shard(file, shard)
        if ranks.rank:
            return files
        (folder / _HEADER).write_bytes(msgspec.json.encode(header))
        return [*files, folder / _HEADER]

    thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
    backend.hold_state_until(written := thread.submit(write))
    thread.shutdown(wait=False)
    return written


def load(folder: Path, objective: nn.Module, backend: TrainBackend) -> int:
    """A collective. Returns the step."""
    header = _read_header(folder)
    saved, state = _map_shards(folder, header), _trained_state(backend)
    buffers = _buffers(objective)
    shapes = {key: held.shape for key, held in state.items()}
    _check_model(folder, saved, shapes | {key: list(each.shape) for key, each in buffers.items()})
    backend.wait_for_state()
    for key, held in state.items():
        for piece in held.pieces:
            _fill(piece, saved[key].pieces)
    for key, buffer in buffers.items():
        buffer.copy_(_joined(saved[key]))
    backend.resume(header.optimizer_updates)
    return header.step


def read_tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """A checkpoint's whole tensors by key, one at a time."""
    saved = _map_shards(folder, _read_header(folder))
    return ((key, _joined(held)) for key, held in saved.items())


class SavedValues(Sharding):
    """Gives a checkpoint's values in place of an objective's own. The files are only mapped."""

    def __init__(self, objective: nn.Module, folder: Path) -> None:
        saved = _map_shards(folder, _read_header(folder))
        trained = (item for item in objective.named_parameters() if item[1].requires_grad)
        live = {f"value/{name}": each for name, each in trained} | _buffers(objective)
        _check_model(folder, saved, {key: list(each.shape) for key, each in live.items()})
        self._saved = {each: saved[key] for key, each in live.items()}

    def gather(self, tensor: Tensor) -> Tensor:
        return _joined(self._saved[tensor]).to(tensor.dtype) if tensor in self._saved else tensor


def _trained_state(backend: TrainBackend) -> dict[str, _Held]:
    """Frozen parameters are left out: they are loaded from the starting model again."""
    return {
        f"{part}/{name}": _Held(
            list(backend.sharding.whole_shape(each)), backend.pieces(each, part)
        )
        for part in PARTS
        for name, each in backend.trained.items()
    }


def _buffers(objective: nn.Module) -> dict[str, Tensor]:
    persistent = objective.state_dict(keep_vars=True).keys()
    return {f"buffer/{n}": each for n, each in objective.named_buffers() if n in persistent}


def _whole(tensor: Tensor) -> _Held:
    return _Held(list(tensor.shape), [Piece(0, tensor.flatten())])


def _share_of(held: _Held, ranks: Ranks) -> list[Piece]:
    """What this rank writes of a tensor that all of them have."""
    (piece,) = held.pieces
    start, stop = (len(piece.values) * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
    return [Piece(start, piece.values[start:stop])] if start < stop else []


def _plan_shards(state: dict[str, _Held]) -> list[list[tuple[str, Tensor]]]:
    named = [(f"{key}@{p.start}", p.values) for key, held in state.items() for p in held.pieces]
    # The widest elements first, so that each tensor is aligned.
    named.sort(key=lambda item: -item[1].element_size())
    return tensor_layout.into_shards(named, lambda item: item[1].nbytes, SHARD_BYTES)


def _write_shard(path: Path, named: list[tuple[str, Tensor]]) -> None:
    specs = [
        tensor_layout.TensorSpec(name, str(values.dtype).removeprefix("torch."), (len(values),))
        for name, values in named
    ]
    with path.open("wb") as file:
        file.write(tensor_layout.header(specs))
        for chunk in (chunk for _, values in named if len(values) for chunk in values.split(CHUNK)):
            file.write(chunk.cpu().view(torch.uint8).numpy().data)


def _read_header(folder: Path) -> CheckpointHeader:
    try:
        # List the folder: NFS remembers a failed lookup, and other hosts wrote these files.
        present = set(os.listdir(folder))
        data = (folder / _HEADER).read_bytes()
        if (found := format_of(data)) not in range(1, FORMAT + 1):
            raise RunError(
                f"The checkpoint {folder} has format {found}, and this hpc-rl reads formats up to "
                f"{FORMAT}. Use the version of hpc-rl that wrote it."
            )
        header = msgspec.json.decode(data, type=CheckpointHeader)
    except (FileNotFoundError, msgspec.DecodeError) as error:
        raise RunError(f"{folder} is not a whole checkpoint: {error}") from error
    if missing := sorted(set(header.shards) - present):
        raise RunError(f"{folder} is not a whole checkpoint: {missing[0]} is missing.")
    return header


def _map_shards(folder: Path, header: CheckpointHeader) -> dict[str, _Held]:
    """The files are mapped, not copied, so a rank reads from disk only the pieces that it keeps."""
    stored = _stored_tensors(folder / name for name in header.shards)
    if header.format == 1:
        return {key: _whole(tensor) for key, tensor in stored}
    pieces = defaultdict[str, list[Piece]](list)
    for name, values in stored:
        key, _, start = name.rpartition("@")
        pieces[key].append(Piece(int(start), values))
    for key, shape in header.shapes.items():
        if sum(len(piece.values) for piece in pieces[key]) != torch.Size(shape).numel():
            raise RunError(f"{folder} is not a whole checkpoint: a part of {key} is missing.")
    return {key: _Held(shape, pieces[key]) for key, shape in header.shapes.items()}


def _stored_tensors(files: Iterable[Path]) -> Iterator[tuple[str, Tensor]]:
    for path in files:
        try:
            with safe_open(path, framework="pt") as file:
                for name in file.offset_keys():
                    yield name, file.get_tensor(name)
        except SafetensorError as error:
            raise RunError(f"The checkpoint file {path} is damaged: {error}") from error


def _fill(target: Piece, sources: list[Piece]) -> None:
    for source in sources:
        if (start := max(source.start, target.start)) < (stop := min(source.stop, target.stop)):
            target.between(start, stop).copy_(source.between(start, stop))


def _joined(saved: _Held) -> Tensor:
    in_order = [piece.values for piece in sorted(saved.pieces, key=lambda piece: piece.start)]
    return torch.cat(in_order or [torch.empty(0)]).view(saved.shape)


def _check_model(folder: Path, saved: dict[str, _Held], shapes: dict[str, list[int]]) -> None:
    differences = [
        *(
            f"the job's model has no {k}"
            for k in saved
            if k.startswith("value/") and k not in shapes
        ),
        *(f"it has no {key}" for key in shapes if key not in saved),
        *(
            f"its {key} has shape {saved[key].shape}, not {shape}"
            for key, shape in shapes.items()
            if key in saved and saved[key].shape != shape
        ),
    ]
    if differences:
        raise RunError(
            f"The checkpoint {folder} is of another model: {differences[0]}. "
            "Give the job its earlier model, or a new run_dir."
        )
