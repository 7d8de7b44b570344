"""metrics.jsonl, eval.jsonl, events.jsonl and tensorboard/. Only the controller writes them."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from hpc_rl.fs.lines import Line, LineWriter, count_lines, encode, every_line, line_blocks
from hpc_rl.rundir.events import EventWriter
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
        last = Trained(ledger.trained, ledger.figures)
        self._metrics = self._take_over(run.metrics, Trained, ledger.trained, last)
        self._evaluations = self._take_over(run.evaluations, Evaluated, ledger.evaluated)
        self.events = EventWriter(run)

    def add(self, record: Trained | Evaluated) -> None:
        """Only once the record is committed."""
        # First, so that TensorBoard has whatever the other files have.
        self._plot(record)
        writer = self._metrics if isinstance(record, Trained) else self._evaluations
        writer.append(_line(record))

    def close(self) -> None:
        for writer in (self._metrics, self._evaluations, self.events, self._board):
            writer.close()

    def _take_over(
        self, path: Path, kind: type[Trained | Evaluated], count: int, last: Trained | None = None
    ) -> LineWriter:
        """A kill mostly leaves all lines, or all but the `last`. Then the journal is not read."""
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
        self._board.add(_line(record), "train" if isinstance(record, Trained) else "eval")


def _line(record: Trained | Evaluated) -> Line:
    return {"step": record.step, **record.figures}
