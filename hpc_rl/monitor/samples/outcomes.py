"""What became of each task, by the journal, and which row it had."""

from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from hpc_rl.errors import BadInput, did_you_mean
from hpc_rl.lm.data.rows import ROW_FILES, Row, RowFile
from hpc_rl.rollout.data_order import Visit, visits_of
from hpc_rl.rundir.journal import records
from hpc_rl.rundir.journal.records import Task, TaskOutcome
from hpc_rl.rundir.journal.segments import history
from hpc_rl.rundir.layout import RunDir
from hpc_rl.spec.sections.data import Part


class StepOutcome(NamedTuple):
    """A task's last record, and the step that trained on it, evaluated it or went without it."""

    step: int
    record: TaskOutcome

    @property
    def is_eval(self) -> bool:
        return self.record.task.eval_step is not None

    @property
    def is_rejected(self) -> bool:
        return isinstance(self.record, records.RejectedTask)


def outcomes(run: RunDir) -> Iterator[StepOutcome]:
    """Those of training are in the order of their steps, and so are those of evaluations."""
    finished: dict[Task, TaskOutcome] = {}
    batches: dict[int, list[TaskOutcome]] = {}
    # An evaluation begins again if the reward changes meanwhile.
    evaluations: dict[int, list[TaskOutcome]] = {}
    trained = 0
    for record in history(run.journal):
        match record:
            case records.FinishedTask(task):
                finished[task] = record
            case records.Batched(step, tasks):
                batches[step] = [finished.pop(task) for task in tasks]
            case records.Trained(trained):
                yield from (StepOutcome(trained, each) for each in batches.pop(trained))
            case records.ScoredTask(task) | records.RejectedTask(task):
                if task.eval_step is None:
                    yield StepOutcome(trained + 1, record)
                else:
                    evaluations[task.eval_step].append(record)
            case records.EvaluationOpened(weights):
                evaluations[weights.version] = []
            case records.Evaluated(step):
                yield from _in_order(step, evaluations.pop(step))
    for step, scored in sorted(evaluations.items()):
        yield from _in_order(step, scored)


def _in_order(step: int, scored: list[TaskOutcome]) -> Iterator[StepOutcome]:
    return (StepOutcome(step, each) for each in sorted(scored, key=lambda each: each.task.id))


class RunRows:
    """The rows of a language run's training or evaluation data, numbered from 1."""

    def __init__(self, run: RunDir, is_eval: bool) -> None:
        self._state = state = run.state.read()
        assert state.job.data
        self._part: Part = "eval" if is_eval else "train"
        self._sets = state.job.data.sets(self._part)
        # Where the tasks are seeds, no two in training have the same prompt.
        self.exist = is_eval or not state.job.has_seeds_as_tasks

    def check_dataset(self, name: str | None) -> None:
        if name is not None and name not in filter(None, self._sets):
            names = ", ".join(self._sets) or "it has no named sets"
            hint = did_you_mean(name, self._sets)
            raise BadInput(f'data.{self._part} has no data set "{name}": {names}.{hint}')

    def place_of(self, record: TaskOutcome) -> tuple[int | None, str | None]:
        """The task's row, and the name of its data set if it has one."""
        task, summary = record.task, record.summary
        if not self.exist:
            return None, None
        if summary:
            return summary.row + 1, summary.dataset or None
        number = 1 + (task.item if self._part == "eval" else self._visit_of(task).row)
        row = self._row(number) if any(self._sets) else None
        return number, row.dataset if row else None

    def text_of(self, number: int | None) -> dict[str, Any]:
        """The values are None for users other than the owner, who can't read the run's data."""
        row = self._row(number) if number else None
        return {name: getattr(row, name, None) for name in ("prompt", "label", "metadata")}

    def _row(self, number: int) -> Row | None:
        return self._file[number - 1] if self._file and number <= len(self._file) else None

    @cached_property
    def _file(self) -> RowFile | None:
        try:
            return RowFile(Path(self._state.inputs.folder, ROW_FILES[self._part]))
        except (PermissionError, FileNotFoundError):
            return None

    @cached_property
    def _visit_of(self) -> Callable[[Task], Visit]:
        return visits_of(self._state.job, self._state.inputs)
