"""Reading the rollouts that a run has trained on from its journal."""

from collections.abc import Iterator
from typing import Any

from hpc_rl.errors import RunError
from hpc_rl.fs.atomic import is_listed
from hpc_rl.roles.family import family_of
from hpc_rl.rundir.journal.group_files import read_group
from hpc_rl.rundir.journal.records import Batched, Extent, FinishedTask, Task, Trained
from hpc_rl.rundir.journal.segments import history, journal_files
from hpc_rl.rundir.layout import RunDir

RolloutFields = dict[str, Any]


class TrainedRollouts:
    """An iterable of the rollouts of all steps, or of one, as far as their data is kept."""

    def __init__(self, run: RunDir, step: int | None = None) -> None:
        # How many groups were skipped because their data had been deleted.
        self.cleared = 0
        self._run = run
        self._step = step
        self._describe = family_of(run.state.read().job).describe

    def __iter__(self) -> Iterator[RolloutFields]:
        for step, batch in self._kept_batches():
            for extent in batch:
                yield from self._group(step, extent)

    def samples(self, groups: int) -> list[list[RolloutFields]]:
        """Some groups of the last step, of the first that is kept, and of one between them."""
        kept = [(step, batch[:groups]) for step, batch in self._kept_batches() if batch]
        chosen = dict(kept[-1:] + kept[len(kept) // 2 :][:1] + kept[:1])
        found = (self._group(step, extent) for step, batch in chosen.items() for extent in batch)
        return list(filter(None, found))

    def _group(self, step: int, extent: Extent) -> list[RolloutFields]:
        try:
            data = read_group(self._run.journal, extent)
        except RunError:
            if is_listed(self._run.journal / extent.file):
                raise
            self.cleared += 1
            return []
        return [{"step": step, **rollout} for rollout in self._describe(data)]

    def _kept_batches(self) -> Iterator[tuple[int, list[Extent]]]:
        present = set(journal_files(self._run.journal, ".groups"))
        finished: dict[Task, Extent] = {}
        batches: dict[int, list[Extent]] = {}
        for record in history(self._run.journal):
            match record:
                case FinishedTask(task=task, data=extent):
                    finished[task] = extent
                case Batched(step, tasks):
                    batches[step] = [finished.pop(task) for task in tasks]
                case Trained(step):
                    batch = batches.pop(step)
                    if self._step in (None, step):
                        kept = [extent for extent in batch if extent.file in present]
                        self.cleared += len(batch) - len(kept)
                        yield step, kept
