"""A run's tokenized data: the file that holds its rows.

The file is a header line, one msgpack record a row, the offsets of the records' bounds, and the
number of rows. The last two are little-endian 64-bit integers.
"""

import os
import shutil
import struct
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec

from hpc_rl.errors import BadInput, RunError
from hpc_rl.fs.atomic import staged, sync
from hpc_rl.lm.sample import NO_VERSION, Sample, Status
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
