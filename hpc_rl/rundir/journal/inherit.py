"""What a fork takes from its parent's journal: which steps it can start at, and the records."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from msgspec.structs import replace

from hpc_rl.fs.atomic import link_or_copy
from hpc_rl.rundir.journal import records
from hpc_rl.rundir.journal.records import Checkpointed, Extent, Record, Task
from hpc_rl.rundir.journal.segments import history, journal_files
from hpc_rl.rundir.journal.writer import Journal

_RECORDS_IN_A_COMMIT = 10_000
_CLEARED = Extent("", 0, 0, 0)


class JournalSurvey:
    """One reading of a run's journal, for a fork. The run may go on meanwhile."""

    def __init__(self, folder: Path, is_present: Callable[[Checkpointed], bool]) -> None:
        self.folder = folder
        self.trained = 0
        self.evaluated: set[int] = set()
        self.changes: list[records.SettingsChanged] = []
        # By step. None stands for the starting model.
        self._starts: dict[int, Checkpointed | None] = {0: None}
        # The steps that a replay can train again.
        self._replayable: set[int] = set()
        self._read(is_present)

    def reachable(self) -> list[range]:
        """The steps that a checkpoint has, or leads to by a replay."""
        found: list[range] = []
        for first in sorted(self._starts):
            last = first
            while last < self.trained and last + 1 in self._replayable:
                last += 1
            if found and found[-1].stop >= first:
                first = found.pop().start
            found.append(range(first, last + 1))
        return found

    def checkpoint_for(self, step: int) -> Checkpointed | None:
        """The one from which a reachable step is replayed."""
        return self._starts[max(start for start in self._starts if start <= step)]

    def _read(self, is_present: Callable[[Checkpointed], bool]) -> None:
        files: dict[Task, str] = {}
        present = set(journal_files(self.folder, ".groups"))
        # A live run adds files whose names come after these.
        newest = max(present, default="~")
        for record in history(self.folder):
            match record:
                case records.FinishedTask(task=task, data=extent):
                    files[task] = extent.file
                case records.Batched(step, tasks):
                    needed = {files.pop(task) for task in tasks}
                    if all(name > newest for name in needed - present):
                        self._replayable.add(step)
                case records.Trained(step):
                    self.trained = step
                case records.Checkpointed(step):
                    self._starts[step] = record
                case records.CheckpointDropped(folder):
                    self._starts = {
                        n: c for n, c in self._starts.items() if not c or c.folder != folder
                    }
                case records.WeightsReplaced(step):
                    self._starts.pop(step, None)
                    self._replayable.discard(step)
                case records.Evaluated(step):
                    self.evaluated.add(step)
                case records.SettingsChanged():
                    self.changes.append(record)
        self._starts = {n: each for n, each in self._starts.items() if not each or is_present(each)}


def inherit(
    parent: Path, journal: Journal, step: int, replay_from: int, evaluated: Collection[int]
) -> None:
    """Append the parent's records up to a step, with those evaluations, and link the groups' data.

    Raises FileNotFoundError if the parent deletes a file meanwhile.
    """
    own = f"{journal.incarnation:06d}"
    present = enumerate(journal_files(parent, ".groups"), 1)
    names = {name: f"{own}/{number:06d}.groups" for number, name in present}
    unlinked = set(names)

    def linked(extent: Extent) -> Extent:
        if extent.file in unlinked:
            link_or_copy(parent / extent.file, journal.folder / names[extent.file])
            unlinked.remove(extent.file)
        return replace(extent, file=names[extent.file]) if extent.file in names else _CLEARED

    for number, record in enumerate(_records_until(history(parent), step, evaluated), 1):
        if isinstance(record, records.TaskOutcome) and record.data:
            record = replace(record, data=linked(record.data))
        journal.append(record)
        if isinstance(record, records.Trained) and record.step <= replay_from:
            journal.append(records.BatchesReleased(record.step))
        if number % _RECORDS_IN_A_COMMIT == 0:
            journal.prepare_commit()()
    for batch in journal.ledger.batches.values():
        if any(group.data == _CLEARED for group in batch):
            raise FileNotFoundError(parent)


def _records_until(
    found: Iterator[Record], last: int, evaluated: Collection[int]
) -> Iterator[Record]:
    """Tasks count until the last step's batch was chosen. Results may have come later."""
    batched = 0
    for record in found:
        match record:
            case records.Batched(step):
                batched, is_kept = step, step <= last
            case (
                records.Trained(step) | records.UpdateSkipped(step) | records.WeightsReplaced(step)
            ):
                is_kept = step <= last
            case records.SettingsChanged(step):
                is_kept = step < last
            case records.CallbackSums():
                is_kept = batched <= last
            case records.EvaluationOpened(weights):
                is_kept = weights.version in evaluated
            case records.Evaluated(step):
                is_kept = step in evaluated
            case records.SavedProgress():
                is_kept = False
            case records.TasksRested():
                is_kept = batched < last
            case _ if task := getattr(record, "task", None):
                is_kept = batched < last if task.eval_step is None else task.eval_step in evaluated
            case _:
                # The parent's weights, checkpoints and inputs are not the fork's.
                is_kept = False
        if is_kept:
            yield record
