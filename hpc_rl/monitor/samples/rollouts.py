"""A run's samples: those that it has trained on, evaluated or rejected."""

import math
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

from hpc_rl.errors import BadInput, RunError
from hpc_rl.fs.atomic import is_listed
from hpc_rl.monitor.samples.outcomes import RunRows, StepOutcome, outcomes
from hpc_rl.roles.family import family_of
from hpc_rl.rundir.journal import records
from hpc_rl.rundir.journal.group_files import GroupReader
from hpc_rl.rundir.layout import RunDir
from hpc_rl.stats import metrics_of

RolloutFields = dict[str, Any]


class RolloutFilter(NamedTuple):
    """Which samples to read. By default, all that were trained on."""

    eval: bool = False
    rejected: bool = False
    step: int | None = None
    row: int | None = None
    dataset: str | None = None
    min_reward: float | None = None
    max_reward: float | None = None

    def takes_reward(self, reward: float | None) -> bool:
        if reward is None:
            return self.min_reward is None and self.max_reward is None
        low = -math.inf if self.min_reward is None else self.min_reward
        return low <= reward <= (math.inf if self.max_reward is None else self.max_reward)


class Rollouts:
    """An iterable of a run's samples, as far as their data is kept."""

    def __init__(self, run: RunDir, wanted: RolloutFilter) -> None:
        # How many groups were left out because their data had been deleted.
        self.cleared = 0
        self._run = run
        self._wanted = wanted
        job = run.state.read().job
        self._describe = family_of(job).describe
        self._rows = RunRows(run, wanted.eval) if job.data else None
        self._deleted: set[str] = set()
        if self._rows and self._rows.exist:
            self._rows.check_dataset(wanted.dataset)
        elif (wanted.row, wanted.dataset) != (None, None):
            raise BadInput(f"The tasks of {run.path} have no rows and no data sets.")

    def __iter__(self) -> Iterator[RolloutFields]:
        wanted = self._wanted
        with closing(GroupReader(self._run.journal)) as reader:
            for outcome in outcomes(self._run):
                is_of_kind = (outcome.is_eval, outcome.is_rejected) == (
                    wanted.eval,
                    wanted.rejected,
                )
                if is_of_kind and wanted.step in (None, outcome.step):
                    found = self.samples_of(outcome, reader)
                    yield from (each for each in found if wanted.takes_reward(each["reward"]))

    def samples_of(self, outcome: StepOutcome, reader: GroupReader) -> list[RolloutFields]:
        """Empty unless its row is wanted."""
        record, common = outcome.record, dict[str, Any](step=outcome.step)
        if self._rows:
            row, dataset = self._rows.place_of(record)
            if self._wanted.row not in (None, row) or self._wanted.dataset not in (None, dataset):
                return []
            common |= {"row": row, "dataset": dataset}
        if isinstance(record, records.RejectedTask):
            common |= {"cause": record.cause, "reason": record.reason}
        return [common | each for each in self._read(record, common.get("row"), reader)]

    def _read(
        self, record: records.TaskOutcome, row: int | None, reader: GroupReader
    ) -> Iterator[RolloutFields]:
        if record.data and (data := self._data_at(record.data, reader)) is not None:
            yield from self._describe(data)
        elif isinstance(record, records.RejectedTask) and not record.data:
            text = self._rows.text_of(row) if self._rows else {}
            yield {"group_index": record.task.id, "reward": None, **text}
        elif isinstance(record, records.ScoredTask) and not self._rows:
            scores = {name: each for name, each in record.stats.items() if name != "count"}
            yield {"episode": record.task.id, **metrics_of(scores)}
        else:
            self.cleared += 1

    def _data_at(self, extent: records.Extent, reader: GroupReader) -> bytes | None:
        if not extent.file or extent.file in self._deleted:
            return None
        try:
            return b"".join(reader.chunks(extent, extent.size))
        except RunError:
            if is_listed(self._run.journal / extent.file):
                raise
            self._deleted.add(extent.file)
            return None
