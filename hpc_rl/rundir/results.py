"""metrics.jsonl, eval.jsonl, events.jsonl and tensorboard/. Only the controller writes them."""

import time
from pathlib import Path

from hpc_rl.fs.lines import Line, LineWriter, encode, parse, whole_lines
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.ledger import Ledger
from hpc_rl.rundir.records import Evaluated, Trained
from hpc_rl.rundir.segments import history
from hpc_rl.rundir.tensorboard import EventFile


class Results:
    """Opening it makes the figures agree with the journal, whatever a kill left."""

    def __init__(self, run: RunDir, ledger: Ledger) -> None:
        self._run = run
        self._board = EventFile(run.tensorboard)
        self._metrics = self._take_over(run.metrics, Trained, ledger.trained)
        self._evaluations = self._take_over(run.evaluations, Evaluated, ledger.evaluated)
        self._events = LineWriter(run.events, whole_lines(run.events))

    def add(self, record: Trained | Evaluated) -> None:
        """Only once the record is committed."""
        # First, so that TensorBoard has whatever the other files have.
        self._plot(record)
        writer = self._metrics if isinstance(record, Trained) else self._evaluations
        writer.append(_line(record))

    def event(self, name: str, **details: object) -> None:
        self._events.append({"time": time.time(), "event": name, **details})

    def close(self) -> None:
        for writer in (self._metrics, self._evaluations, self._events, self._board):
            writer.close()

    def _take_over(self, path: Path, kind: type[Trained | Evaluated], count: int) -> LineWriter:
        content = whole_lines(path)
        if not content.count(b"\n") == (whole := len(parse(content))) == count:
            records = [record for record in history(self._run.journal) if isinstance(record, kind)]
            content = encode(map(_line, records))
            for record in records[whole:]:
                self._plot(record)
        return LineWriter(path, content)

    def _plot(self, record: Trained | Evaluated) -> None:
        self._board.add(_line(record), "train" if isinstance(record, Trained) else "eval")


def _line(record: Trained | Evaluated) -> Line:
    return {"step": record.step, **record.figures}
