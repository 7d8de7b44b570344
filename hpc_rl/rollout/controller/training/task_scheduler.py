"""Where a run's prompts are admitted as tasks, and its finished groups are made into batches."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby

from hpc_rl.errors import RunError
from hpc_rl.rollout.admission import AdmissionWindow
from hpc_rl.rollout.controller.health import FailureCounter, why_flat
from hpc_rl.rollout.controller.replica_pool import (
    Replica,
    ReplicaPool,
    is_older,
    least_loaded,
    same_weights,
)
from hpc_rl.rollout.controller.training.evaluations import Evaluations
from hpc_rl.rollout.controller.training.recorder import JournalRecorder
from hpc_rl.rollout.curriculum import Curriculum
from hpc_rl.rollout.data_order import DataOrder
from hpc_rl.rollout.protocol import messages
from hpc_rl.rundir.journal import records
from hpc_rl.rundir.journal.records import Extent, FinishedTask, IssuedTask, Task, Weights
from hpc_rl.rundir.public import public_error
from hpc_rl.stats import Stats, merge


class TaskScheduler:
    """The `TaskSource` of a run. It applies `AdmissionWindow`, and journals every decision."""

    def __init__(
        self,
        recorder: JournalRecorder,
        evaluations: Evaluations,
        window: AdmissionWindow,
        order: DataOrder,
        retries: int,
        curriculum: Curriculum | None = None,
    ) -> None:
        # False after the last step, when only evaluations are left.
        self.is_training = True
        self.failures = FailureCounter(window.batch_size)
        self._event = recorder.event
        self._journal = recorder.journal
        self._ledger = recorder.journal.ledger
        self._evaluations = evaluations
        self.window = window
        self._order = order
        self._retries = retries
        self._curriculum = curriculum
        self._stats: Stats = {}
        self._reserved: list[Task] = []

    def batch_for(self, step: int) -> list[FinishedTask] | None:
        """The journal's batch for a replayed step, or else a new one. None if it must wait."""
        ledger = self._ledger
        if step > ledger.batched:
            if not (groups := self.reserve(step)):
                return None
            self._journal.append(records.Batched(step, [group.task for group in groups]))
        return ledger.batches[step]

    def reserve(self, step: int) -> list[FinishedTask]:
        """The batch that the next step would get now, or none. Nothing is journalled.

        It keeps to an earlier choice while it may, since ranks may have fetched that one.
        """
        ledger = self._ledger
        if step <= ledger.batched:
            return ledger.batches[step]
        finished = {task: group.version for task, group in ledger.finished.items()}
        tasks = self.window.choose_batch(step, finished, self._running_versions(), self._reserved)
        self._reserved = sorted(tasks or [], key=lambda task: task.id)
        return [ledger.finished[task] for task in self._reserved]

    def stop_training(self) -> None:
        self.is_training = False

    def change_settings(self, change: records.SettingsChanged, eval_tasks: int) -> None:
        """Before any replica has joined. An open evaluation must not mix two rewards."""
        self._record(change)
        if change.remakes_groups:
            for task in list(self._ledger.running):
                self.requeue(task)
            for _, evaluation in sorted(self._ledger.evaluations.items()):
                self._evaluations.open(evaluation.weights, eval_tasks)

    def take_stats(self) -> Stats:
        """What replicas have reported since the last call. A kill loses it."""
        stats, self._stats = self._stats, {}
        return stats

    def assign(self, pool: ReplicaPool) -> list[Replica]:
        present = [replica for replica in pool.replicas.values() if not replica.draining]
        generators = [replica for replica in present if replica.index not in pool.evaluators]
        evaluators = [replica for replica in present if replica.index in pool.evaluators]
        may_train = self.is_training and not self._evaluations.are_too_many
        # The others evaluate if the job has no evaluators, or they are absent and training waits.
        if not evaluators and not (pool.evaluators and may_train):
            evaluators = generators
        share = math.ceil(self.window.max_concurrent / max(len(generators), 1))
        reserved = self._evaluations.assign(pool, evaluators, share)
        reserved |= {replica: replica.held for replica in present if replica.evaluating}
        wanted = dict.fromkeys(generators, pool.newest) | reserved
        # One that must go back to older weights first finishes its training tasks.
        if may_train:
            self._admit(pool, [r for r in generators if not is_older(wanted[r], r.held)], share)
        for replica, weights in wanted.items():
            if not (replica.training and is_older(weights, replica.held)):
                pool.load(replica, weights)
        return [replica for replica in generators if replica not in reserved]

    def running(self) -> Iterable[IssuedTask]:
        return self._ledger.running.values()

    def requeue(self, task: Task) -> None:
        self._journal.append(records.LostTask(task))

    def record_progress(self, progress: messages.TaskProgress, data: bytes | Extent) -> None:
        task, ledger = progress.task, self._ledger
        version = ledger.running[task].version
        if not data:
            if task in ledger.progress:
                self._record(records.SavedProgress(task, version, None))
        elif task not in ledger.obsolete and progress.version >= version:
            extent = data if isinstance(data, Extent) else self._journal.partials.store(data)
            self._record(records.SavedProgress(task, version, extent, progress.is_single_use))

    def record_outcome(self, outcome: messages.Outcome, data: bytes | Extent) -> None:
        task, is_training = outcome.task, outcome.task.eval_step is None
        match outcome:
            case messages.ContractBroken(error=error):
                raise RunError(error)
            case messages.TaskReturned():
                self.requeue(task)
            case messages.TaskDone() if task in self._ledger.obsolete:
                self.requeue(task)
            case messages.TaskDone(version=version) if version < self._ledger.running[task].version:
                raise RunError(f"A replica made {task} with weights older than it had been given.")
            case messages.TaskDone(_, version, cost, stats, _, summary) if is_training:
                self._record(FinishedTask(task, version, cost, self._stored(data), summary))
                self._stats = merge([self._stats, stats])
                self.failures.succeeded()
            case messages.TaskDone(stats=stats, summary=summary):
                extent = self._stored(data) if data else None
                self._record(records.ScoredTask(task, stats, extent, summary))
            case messages.TaskRejected(_, reason, summary):
                extent = self._stored(data) if data else None
                cause: records.RejectionCause = "filter" if summary else "workflow"
                self._record(records.RejectedTask(task, reason, cause, extent, summary))
                if is_training:
                    self.failures.rejected(reason + why_flat(summary))
            case messages.TaskFailed():
                self._retry_or_reject(outcome)

    def weights_in_use(self) -> list[Weights]:
        return [evaluation.weights for evaluation in self._ledger.evaluations.values()]

    def _admit(self, pool: ReplicaPool, replicas: list[Replica], share: int) -> None:
        """Issue the tasks that have progress, then lost ones, then new prompts."""
        ledger = self._ledger
        accepted = ledger.batched * self.window.batch_size + len(ledger.finished)
        running = sum(1 for _ in self._running_versions())

        def serves(oldest: int, replica: Replica) -> bool:
            held, most = replica.held, min(share, replica.hello.width or share)
            if not (held and replica.available and len(replica.training) < most):
                return False
            return held.version >= oldest and same_weights(held, ledger.weights.get(held.version))

        def has_room(replica: Replica) -> bool:
            held = replica.held if serves(0, replica) else None
            return bool(held and self.window.capacity(held.version, accepted, running))

        # These have kept their places. Older weights than theirs would make them due sooner.
        parked = sorted(self._parked(), key=lambda each: (each.version, each.task.id))
        for version, alike in groupby(parked, lambda each: each.version):
            able = least_loaded(replicas, partial(serves, version))
            for saved, replica in zip(alike, able, strict=False):
                self._journal.append(IssuedTask(saved.task, replica.index, version))
                pool.give(replica, saved.task, version, saved.data)
                if saved.is_single_use:
                    self._record(records.SavedProgress(saved.task, version, None))

        lost = sorted(ledger.lost - ledger.progress.keys(), key=lambda task: -task.id)
        for replica in least_loaded(replicas, has_room):
            assert replica.held
            task = lost.pop() if lost else self._new_task()
            self._journal.append(IssuedTask(task, replica.index, replica.held.version))
            pool.give(replica, task, replica.held.version)
            running += 1

    def _new_task(self) -> Task:
        """The next in the data's order that the curriculum does not rest."""
        first, rested = self._ledger.cursor, list[int]()
        while True:
            task = self._order.task(first + len(rested))
            if not self._curriculum or (row := self._curriculum.resting_row(task)) is None:
                break
            rested.append(row)
        if rested:
            self._record(records.TasksRested(first, rested))
        return task

    def _retry_or_reject(self, failure: messages.TaskFailed) -> None:
        task, error = failure.task, failure.error
        attempt = self._ledger.failures.get(task, 0) + 1
        self._event("rollout_failed", task=str(task), attempt=attempt, error=error)
        if attempt <= self._retries:
            self._record(records.LostTask(task, failed=True, timed_out=failure.timed_out))
            return
        if task.eval_step is None:
            self.failures.failed(error)
        else:
            self._evaluations.note_failure(error)
        if failure.timed_out:
            self._record(records.RejectedTask(task, "it exceeded rollout.timeout", "timeout"))
        else:
            # Anyone may audit the journal. The event above has the whole text.
            self._record(records.RejectedTask(task, public_error(error), "error"))

    def _record(self, record: records.Record) -> None:
        self._journal.append(record)
        if self._curriculum:
            self._curriculum.observe(record)

    def _stored(self, data: bytes | Extent) -> Extent:
        return data if isinstance(data, Extent) else self._journal.store(data)

    def _running_versions(self) -> Iterator[int]:
        """Of the tasks that hold a place in the window, and have no group yet."""
        yield from (issued.version for issued in self.running() if issued.task.eval_step is None)
        yield from (saved.version for saved in self._parked())

    def _parked(self) -> list[records.SavedProgress]:
        """The lost tasks that will go on from their progress."""
        return [
            self._ledger.progress[task] for task in self._ledger.lost & self._ledger.progress.keys()
        ]
