"""A run's tokenized data: the file that holds its rows, and which row a task gets.

The file is a header line, one msgpack record a row, the offsets of the records' bounds, and the
number of rows. The last two are little-endian 64-bit integers.
"""

import os
import shutil
import struct
import tempfile
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import msgspec

from hpc_rl.errors import BadInput, RunError
from hpc_rl.fs.atomic import staged, sync
from hpc_rl.lm.sample import NO_VERSION, Sample, Status
from hpc_rl.rollout.data_order import shuffled
from hpc_rl.rundir.journal.records import Task
from hpc_rl.rundir.state import Inputs
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.data import Part

TRAIN_FILE = "train.rows"
EVAL_FILE = "eval.rows"
ROW_FILES: dict[Part, str] = {"train": TRAIN_FILE, "eval": EVAL_FILE}

MAX_ROW_BYTES = 64 * 2**20
ROW_TOO_LARGE = "this row is over 64 MB. Keep large data in files, and their paths in the row."

_HEADER = b"hpc-rl rows 1\n"
_NUMBER = struct.Struct("<Q")
_BOUNDS = struct.Struct("<QQ")


class Row(msgspec.Struct, frozen=True, omit_defaults=True):
    """One prompt of a data set."""

    # Text or a list of chat messages, as the data set gives it.
    prompt: Any
    label: Any
    # The other columns.
    metadata: dict[str, Any]
    # The rendered prompt.
    tokens: list[int]
    # The name of its data set, where there are several.
    dataset: str = ""
    # For supervised training: the label's tokens, and which of them are trained.
    response: list[int] = []
    loss_mask: list[int] = []

    def as_sample(self, index: int) -> Sample:
        """A sample whose response is the label."""
        count, label = len(self.response), self.label
        return Sample(
            prompt=self.prompt,
            label=label,
            metadata=self.metadata,
            response=str(label[-1].get("content") if isinstance(label, list) else label),
            status=Status.COMPLETED,
            tokens=self.tokens + self.response,
            response_length=count,
            loss_mask=self.loss_mask,
            logprobs=[0.0] * count,
            versions=[NO_VERSION] * count,
            temperatures=[1.0] * count,
            index=index,
            rollout_id=index,
            group_index=index,
        )


# That of a task which is only a seed.
EMPTY_ROW = Row("", None, {}, [])


def encode_row(row: Row, place: str) -> bytes:
    """The row as the file holds it. `place` is where it came from."""
    record = msgspec.msgpack.encode(row)
    if len(record) > MAX_ROW_BYTES:
        raise BadInput(f"{place}: {ROW_TOO_LARGE}")
    return record


def write_rows(path: Path, records: Iterable[bytes]) -> int:
    """Write the file, which appears only once it is whole. Returns the number of rows."""
    count, end = 0, len(_HEADER)
    with staged(path) as draft:
        with draft.open("wb") as file, tempfile.TemporaryFile(dir=path.parent) as bounds:
            file.write(_HEADER)
            bounds.write(_NUMBER.pack(end))
            for record in records:
                count, end = count + 1, end + file.write(record)
                bounds.write(_NUMBER.pack(end))
            bounds.seek(0)
            shutil.copyfileobj(bounds, file)
            file.write(_NUMBER.pack(count))
        sync(draft)
    return count


class RowFile:
    """A rows file, from which any row is read on demand. Threads may share one."""

    def __init__(self, path: Path | str) -> None:
        self._fd = os.open(path, os.O_RDONLY)
        if os.pread(self._fd, len(_HEADER), 0) != _HEADER:
            raise RunError(
                f"{path} is not in the format that this version of hpc-rl reads. "
                "Continue with the version that started the run."
            )
        end = os.fstat(self._fd).st_size - _NUMBER.size
        self._count: int = _NUMBER.unpack(os.pread(self._fd, _NUMBER.size, end))[0]
        self._table = end - (self._count + 1) * _NUMBER.size

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Row:
        entry = self._table + range(self._count)[index] * _NUMBER.size
        start, end = _BOUNDS.unpack(os.pread(self._fd, _BOUNDS.size, entry))
        return msgspec.msgpack.decode(os.pread(self._fd, end - start, start), type=Row)

    def __del__(self) -> None:
        if hasattr(self, "_fd"):
            os.close(self._fd)


class Mixture:
    """Draws rows from several data sets by their weights.

    The sets lie end to end, and an epoch has as many tasks as they have rows. Weights divide each
    epoch among the sets. Every set cycles through its rows in one shuffled order across epochs, so
    even a set with a small share has all its rows used.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], seed: int) -> None:
        self._sizes = sizes
        self._first_rows = [0, *accumulate(sizes)]
        self._shares = shares_of(sum(sizes), weights)
        self._first_items = [0, *accumulate(self._shares)]
        self._orders = [shuffled(size, f"{seed}/set {n}") for n, size in enumerate(sizes)]

    def row_of(self, task: Task) -> int:
        which = bisect_right(self._first_items, task.item) - 1
        epochs = task.id // self._first_items[-1]
        turn = epochs * self._shares[which] + task.item - self._first_items[which]
        return self._first_rows[which] + self._orders[which][turn % self._sizes[which]]


class TrainingRows:
    """The row that each training task gets."""

    def __init__(self, job: Job, inputs: Inputs) -> None:
        assert job.data
        self._rows = RowFile(Path(inputs.folder, TRAIN_FILE))
        weights = [each.weight for each in job.data.sets("train").values() if each.weight]
        self._mixture = Mixture(inputs.train_sizes, weights, job.seed) if weights else None

    def __getitem__(self, task: Task) -> Row:
        return self._rows[self._mixture.row_of(task) if self._mixture else task.item]


def shares_of(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers that add up to `total`, each at least 1, as near the weights as can be."""
    exact = [total * weight / sum(weights) for weight in weights]
    shares = [max(1, round(each)) for each in exact]
    while surplus := sum(shares) - total:
        change = -1 if surplus > 0 else 1
        movable = (n for n, share in enumerate(shares) if share + change >= 1)
        shares[max(movable, key=lambda n: change * (exact[n] - shares[n]))] += change
    return shares
