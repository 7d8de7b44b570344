"""Writing metrics.jsonl, eval.jsonl and tensorboard/. Only the controller does this."""

import socket
import struct
import time
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from google_crc32c import value as crc32c
from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]

from hpc_rl.fs.atomic import make_folder
from hpc_rl.fs.lines import Line, LineWriter, count_lines, encode, every_line, line_blocks
from hpc_rl.rundir.events import EventWriter
from hpc_rl.rundir.journal.ledger import Ledger
from hpc_rl.rundir.journal.records import Evaluated, Trained
from hpc_rl.rundir.journal.segments import history
from hpc_rl.rundir.layout import RunDir


class MetricsWriter:
    """The writer of a run's metrics and events. It first makes the files agree with the journal."""

    def __init__(self, run: RunDir, ledger: Ledger) -> None:
        self._run = run
        self._tensorboard = _TensorBoardFile(run.tensorboard)
        last = Trained(ledger.trained, ledger.metrics)
        self._metrics = self._reopen(run.metrics, Trained, ledger.trained, last)
        self._evaluations = self._reopen(run.evaluations, Evaluated, ledger.evaluated)
        self.events = EventWriter(run)

    def add(self, record: Trained | Evaluated) -> None:
        """Call it only once the record is committed."""
        # TensorBoard first, so that after a kill it has every line that the other files have.
        self._plot(record)
        writer = self._metrics if isinstance(record, Trained) else self._evaluations
        writer.append(_line(record))

    def close(self) -> None:
        for writer in (self._metrics, self._evaluations, self.events, self._tensorboard):
            writer.close()

    def _reopen(
        self, path: Path, kind: type[Trained | Evaluated], count: int, last: Trained | None = None
    ) -> LineWriter:
        """A kill usually leaves all lines, or all but the `last`. Then the journal is not read."""
        found = count_lines(path)
        if found == count:
            return LineWriter(path, line_blocks(path))
        if last and found == count - 1:
            self._plot(last)
            return LineWriter(path, chain(line_blocks(path), [encode([_line(last)])]))
        return LineWriter(path, self._rebuilt(kind, plotted=sum(1 for _ in every_line(path))))

    def _rebuilt(self, kind: type[Trained | Evaluated], plotted: int) -> Iterator[bytes]:
        records = (record for record in history(self._run.journal) if isinstance(record, kind))
        for number, record in enumerate(records):
            if number >= plotted:
                self._plot(record)
            yield encode([_line(record)])

    def _plot(self, record: Trained | Evaluated) -> None:
        self._tensorboard.add(_line(record), "train" if isinstance(record, Trained) else "eval")


def _line(record: Trained | Evaluated) -> Line:
    return {"step": record.step, **record.metrics}


class _TensorBoardFile:
    """One incarnation's event file. TensorBoard reads a folder's files in the order of their names.

    It frames the records itself. Importing TensorBoard's RecordWriter would load NumPy and add half
    a second to each start of the controller, and its other writers buffer what a kill loses.
    """

    def __init__(self, folder: Path) -> None:
        make_folder(folder)
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        self._file = (folder / name).open("xb", buffering=0)
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))

    def add(self, line: Line, section: str) -> None:
        event = Event(wall_time=line.get("time", time.time()), step=line["step"])
        for name, value in line.items():
            if name not in ("step", "time") and value is not None:
                event.summary.value.add(tag=f"{section}/{name}", simple_value=value)
        self._write(event)

    def close(self) -> None:
        self._file.close()

    def _write(self, event: Event) -> None:
        data = event.SerializeToString()
        size = struct.pack("<Q", len(data))
        self._file.write(size + _masked_crc(size) + data + _masked_crc(data))


def _masked_crc(data: bytes) -> bytes:
    """The checksum of the TFRecord format."""
    crc = crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
