"""`hpc-rl audit`: checking in a run's journal that no task was skipped, repeated or too stale.

It shares no logic with the controller, so that one mistake can't hide in both.
"""

from collections import Counter
from typing import Any

from msgspec import Struct

from hpc_rl.errors import RunError
from hpc_rl.fs.lines import complete_lines, parse
from hpc_rl.rundir.journal import records
from hpc_rl.rundir.journal.records import Task
from hpc_rl.rundir.journal.segments import history
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import State


class Audit(Struct, kw_only=True):
    """The result of an audit. Its fields are the keys of `hpc-rl audit --json`."""

    ok: bool = True
    steps: int = 0
    trained: int = 0
    # Tasks that were neither trained, nor rejected with a reason, nor are still under way.
    skipped: int = 0
    trained_twice: int = 0
    # Issued or finished again although the journal held their group.
    regenerated: int = 0
    # Issued again after a lost replica, a failed attempt or a change. That breaks no promise.
    reissued: int = 0
    # Those of them that went on from their saved progress.
    continued: int = 0
    rejected: int = 0
    # Passed over by the curriculum, because the row's last group had equal rewards.
    rested: int = 0
    # Steps that left out an update, as for a gradient that was not finite.
    skipped_updates: int = 0
    staleness_max: int = 0
    problems: list[str] = []


def audit_run(run: RunDir) -> Audit:
    state = run.state.read()
    # Read the metrics before the journal: a live run writes them in the opposite order.
    lines = [line.get("step") for line in parse(complete_lines(run.metrics))]
    counter = _AuditCounter(state)
    try:
        for record in history(run.journal):
            counter.add(record)
    except RunError as error:
        return Audit(ok=False, problems=[str(error)])
    return counter.finish(lines)


class _AuditCounter:
    def __init__(self, state: State) -> None:
        self.state = state
        self.completed = state.ending is not None and state.ending.state == "completed"
        self.result = Audit()
        self.issued: set[Task] = set()
        self.versions: dict[Task, int] = {}
        self.trained: Counter[Task] = Counter()
        self.rejected: set[Task] = set()
        # The version at issue of each task that has progress saved.
        self.saved: dict[Task, int] = {}
        # Taken back by a change, and next in line. A fork may end before it comes to them.
        self.taken_back: set[Task] = set()
        self.batched = 0
        self.job = state.revisions[0].job
        self.tasks = 0
        self.flat_rows: set[int] = set()
        self.too_stale = ""

    def add(self, record: records.Record) -> None:
        if isinstance(record, records.FinishedTask | records.RejectedTask) and (
            group := record.summary
        ):
            (self.flat_rows.discard if group.is_mixed else self.flat_rows.add)(group.row)
        match record:
            case records.IssuedTask(task, _, version) if task.eval_step is None:
                self.result.continued += task in self.saved
                if self.saved.get(task, version) != version:
                    self.result.problems.append(f"The progress of {task} lost its version.")
                self.result.regenerated += task in self.versions
                self.result.reissued += task in self.issued and task not in self.versions
                self.taken_back -= {task} if task in self.issued else self.taken_back
                self.issued.add(task)
                self.tasks = max(self.tasks, task.id + 1)
            case records.TasksRested(first, rows):
                self.result.rested += sum(row in self.flat_rows for row in rows)
                self.tasks = max(self.tasks, first + len(rows))
            case records.SavedProgress(task, version, data):
                self.saved.pop(task, None)
                self.saved |= {task: version} if data else {}
            case records.FinishedTask(task, version):
                if version < self.saved.pop(task, version):
                    self.result.problems.append(f"The group of {task} is older than its progress.")
                self.result.regenerated += task in self.versions
                self.versions[task] = version
            case records.RejectedTask(task, reason) if task.eval_step is None and reason:
                self.rejected.add(task)
            case records.UpdateSkipped():
                self.result.skipped_updates += 1
            case records.WeightsReplaced():
                self._forget_untrained_groups()
            case records.SettingsChanged(_, revision, _, remakes_groups):
                # A live run may have changed again since its state was read.
                self.job = self.state.revisions[: revision + 1][-1].job
                if remakes_groups:
                    self._forget_untrained_groups()
                    self.taken_back = self.issued - self.trained.keys() - self.rejected
            case records.Batched():
                self._add_batch(record)
            case records.Trained(step):
                if step != self.result.steps + 1 or step > self.batched:
                    self.result.problems.append(f"Step {step} is recorded out of turn.")
                self.result.steps = step

    def finish(self, metric_steps: list[Any]) -> Audit:
        result, problems, job = self.result, self.result.problems, self.state.job
        result.trained, result.rejected = len(self.trained), len(self.rejected)
        result.skipped, result.trained_twice = self._skipped(), self._trained_twice()
        if result.skipped:
            problems.append(f"{result.skipped} tasks were skipped.")
        if result.trained_twice:
            problems.append(f"{result.trained_twice} tasks were trained twice in one pass.")
        if result.regenerated:
            problems.append(f"{result.regenerated} finished groups were made again.")
        if self.too_stale:
            problems.append(self.too_stale)
        steps = result.steps if self.completed else min(len(metric_steps), result.steps)
        if metric_steps != list(range(1, steps + 1)):
            problems.append("metrics.jsonl does not have one line for each step.")
        if self.completed and steps != self.state.steps and job.trainer.stop_at_reward is None:
            problems.append(f"The run completed with {steps} of its {self.state.steps} steps.")
        result.ok = not problems
        return result

    def _add_batch(self, batch: records.Batched) -> None:
        problems = self.result.problems
        if batch.step != self.batched + 1:
            problems.append(f"The batch of step {batch.step} follows that of {self.batched}.")
        if len(batch.tasks) != self.job.trainer.batch_size:
            problems.append(f"Step {batch.step} has {len(batch.tasks)} groups.")
        self.batched = batch.step
        self.trained.update(batch.tasks)
        for task in batch.tasks:
            staleness = batch.step - 1 - self.versions.get(task, batch.step)
            if staleness < 0:
                problems.append(f"Step {batch.step} trains {task}, which wasn't finished by then.")
            self.result.staleness_max = most = max(self.result.staleness_max, staleness)
            if staleness > (bound := self.job.rollout.max_staleness):
                self.too_stale = f"Staleness reached {most}; the bound is {bound}."

    def _forget_untrained_groups(self) -> None:
        self.versions = {t: v for t, v in self.versions.items() if t in self.trained}
        self.saved = {}

    def _skipped(self) -> int:
        never_issued = self.tasks - len({task.id for task in self.issued}) - self.result.rested
        left = self.issued - self.trained.keys() - self.rejected - self.taken_back
        if not (self.completed and self.batched == self.state.steps):
            # Before the end, only a finished group that is too old for the next step is skipped.
            oldest = self.batched - self.job.rollout.max_staleness
            left = {task for task in left if self.versions.get(task, oldest) < oldest}
        return never_issued + len(left)

    def _trained_twice(self) -> int:
        items = self.state.inputs.train_items
        rows = {(task.id // items, task.item) if items else task for task in self.trained}
        return self.trained.total() - len(rows)
