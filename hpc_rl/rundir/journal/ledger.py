"""The ledger: the state that the journal's records add up to. It is stored in segment headers."""

from msgspec import Struct, field

from hpc_rl.rundir.journal import records
from hpc_rl.rundir.journal.records import Task, Weights
from hpc_rl.rundir.learning import untrained_stats
from hpc_rl.rundir.scores import with_lowest
from hpc_rl.stats import MetricValues, Stats, merge


class OpenEvaluation(Struct):
    """An evaluation that has begun and not yet ended."""

    weights: Weights
    # The ids of the tasks that have no outcome yet.
    open: set[int]
    stats: Stats = {}


class Ledger(Struct):
    """The state of all tasks, batches, versions, checkpoints and evaluations that still matter.

    Only its own methods change it, so that a live controller and a recovered one can't differ. Its
    size depends on the admission window and on the checkpoints kept, not on the run's length.
    """

    # The id of the next new training task.
    cursor: int = 0
    running: dict[Task, records.IssuedTask] = {}
    lost: set[Task] = set()
    failures: dict[Task, int] = {}
    finished: dict[Task, records.FinishedTask] = {}
    # Of running and lost tasks.
    progress: dict[Task, records.SavedProgress] = {}
    # Tasks that are running on replaced weights. They are issued again when they finish.
    obsolete: set[Task] = field(default_factory=set, name="void")

    # The last step that has a batch, and the last one that was trained and reported.
    batched: int = 0
    trained: int = 0
    metrics: MetricValues = field(default_factory=dict, name="figures")
    # The batches after step `released`.
    batches: dict[int, list[records.FinishedTask]] = {}
    released: int = 0

    weights: dict[int, Weights] = {}
    checkpoints: list[records.Checkpointed] = []
    # How many incarnations have begun since the last checkpoint.
    unsaved_starts: int = 0

    evaluations: dict[int, OpenEvaluation] = {}
    last_evaluation: int = -1
    evaluated: int = 0
    # By metric, the lowest value below 0 that any evaluation has seen.
    lowest: dict[str, float] = {}
    sums: dict[str, float] = {}
    # The folder of the last InputsAccepted record.
    inputs: str = ""
    changes: list[records.SettingsChanged] = []
    # Of the training tasks that were rejected, failed or rested since the last step.
    untrained: Stats = {}

    @property
    def revision(self) -> int:
        return self.changes[-1].revision if self.changes else 0

    def apply(self, record: records.Record) -> None:
        if stats := untrained_stats(record):
            self.untrained = merge([self.untrained, stats])
        match record:
            case records.IssuedTask(task):
                self.running[task] = record
                self.lost.discard(task)
                if task.eval_step is None:
                    self.cursor = max(self.cursor, task.id + 1)
            case records.SavedProgress(task, _, None):
                self.progress.pop(task, None)
            case records.SavedProgress(task):
                self.progress[task] = record
            case records.FinishedTask(task):
                self._finish(task)
                self.finished[task] = record
            case records.ScoredTask(task, stats):
                self._finish(task, stats)
                self.lowest = with_lowest(self.lowest, stats)
            case records.RejectedTask(task):
                self._finish(task)
            case records.LostTask(task, failed):
                del self.running[task]
                self.obsolete.discard(task)
                if task.eval_step is None:
                    self.lost.add(task)
                if failed:
                    self.failures[task] = self.failures.get(task, 0) + 1
            case records.TasksRested(first, rows):
                self.cursor = first + len(rows)
            case records.Batched(step, tasks):
                self.batched = step
                self.batches[step] = [self.finished.pop(task) for task in tasks]
            case records.Published(weights, oldest):
                self.weights = {v: kept for v, kept in self.weights.items() if v >= oldest}
                self.weights[weights.version] = weights
                # An evaluation's weights are published again if their folder is found damaged.
                evaluation = self.evaluations.get(weights.version)
                is_copy = evaluation and evaluation.weights.checksum == weights.checksum
                if evaluation and is_copy and weights.form == "whole":
                    evaluation.weights = weights
            case records.Trained(step, metrics):
                self.trained, self.metrics, self.untrained = step, metrics, {}
            case records.WeightsReplaced():
                self.obsolete = {task for task in self.running if task.eval_step is None}
                self.lost.update(self.finished)
                self.finished, self.progress, self.weights = {}, {}, {}
            case records.InputsAccepted(_, folder):
                self.inputs = folder
            case records.SettingsChanged():
                self.changes.append(record)
                if record.remakes_groups:
                    self._take_back_tasks()
            case records.EvaluationOpened(weights, count):
                self.evaluations[weights.version] = OpenEvaluation(weights, set(range(count)))
                self.last_evaluation = weights.version
            case records.Evaluated(step):
                del self.evaluations[step]
                self.evaluated += 1
            case records.Checkpointed():
                self.checkpoints.append(record)
                self.unsaved_starts = 0
            case records.CheckpointDropped(folder):
                self.checkpoints = [kept for kept in self.checkpoints if kept.folder != folder]
            case records.BatchesReleased(step):
                self.batches = {n: batch for n, batch in self.batches.items() if n > step}
                self.released = step
            case records.CallbackSums(sums):
                self.sums = sums

    def count_start(self) -> None:
        """A start has no record: it is stored in the header of the segment that it begins."""
        self.unsaved_starts += 1

    def _take_back_tasks(self) -> None:
        """Every training task that is in no batch is lost, and open evaluations are not touched."""
        taken = {task for task in self.running if task.eval_step is None}
        self.running = {task: each for task, each in self.running.items() if task not in taken}
        self.lost.update(taken, self.finished)
        self.finished, self.failures, self.obsolete, self.untrained = {}, {}, set(), {}
        self.progress = {}

    def _finish(self, task: Task, stats: Stats | None = None) -> None:
        del self.running[task]
        self.obsolete.discard(task)
        self.failures.pop(task, None)
        self.progress.pop(task, None)
        if task.eval_step is not None:
            evaluation = self.evaluations[task.eval_step]
            evaluation.open.remove(task.id)
            evaluation.stats = merge([evaluation.stats, stats or {}])
