"""Where a run's prompts are admitted as tasks, and its finished groups are made into batches."""

import math
from collections.abc import Iterable, Iterator

from hpc_rl.errors import RunError
from hpc_rl.rollout.admission import AdmissionWindow
from hpc_rl.rollout.controller.health import FailureCounter
from hpc_rl.rollout.controller.replica_pool import (
    Replica,
    ReplicaPool,
    is_older,
    least_loaded,
    same_weights,
)
from hpc_rl.rollout.controller.training.evaluations import Evaluations
from hpc_rl.rollout.controller.training.recorder import JournalRecorder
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

    def record_outcome(self, outcome: messages.Outcome, data: bytes | Extent) -> None:
        task, journal = outcome.task, self._journal
        is_training = task.eval_step is None
        match outcome:
            case messages.ContractBroken(error=error):
                raise RunError(error)
            case messages.TaskDone() if task in self._ledger.obsolete:
                self.requeue(task)
            case messages.TaskDone(version=version) if version < self._ledger.running[task].version:
                raise RunError(f"A replica made {task} with weights older than it had been given.")
            case messages.TaskDone(_, version, cost, stats) if is_training:
                extent = data if isinstance(data, Extent) else journal.store(data)
                journal.append(FinishedTask(task, version, cost, extent))
                self._stats = merge([self._stats, stats])
                self.failures.succeeded()
            case messages.TaskDone(stats=stats):
                journal.append(records.ScoredTask(task, stats))
            case messages.TaskRejected(reason=reason):
                journal.append(records.RejectedTask(task, reason))
                if is_training:
                    self.failures.rejected(reason)
            case messages.TaskFailed(error=error):
                self._retry_or_reject(task, error)

    def weights_in_use(self) -> list[Weights]:
        return [evaluation.weights for evaluation in self._ledger.evaluations.values()]

    def _admit(self, pool: ReplicaPool, replicas: list[Replica], share: int) -> None:
        """Issue lost tasks and then new prompts, as far as the window allows."""
        ledger = self._ledger
        accepted = ledger.batched * self.window.batch_size + len(ledger.finished)
        running = sum(1 for _ in self._running_versions())

        def has_room(replica: Replica) -> bool:
            held, most = replica.held, min(share, replica.hello.width or share)
            if not (held and replica.available and len(replica.training) < most):
                return False
            is_published = same_weights(held, ledger.weights.get(held.version))
            return is_published and self.window.capacity(held.version, accepted, running) > 0

        lost = sorted(ledger.lost, key=lambda task: -task.id)
        for replica in least_loaded(replicas, has_room):
            assert replica.held
            task = lost.pop() if lost else self._order.task(ledger.cursor)
            self._journal.append(IssuedTask(task, replica.index, replica.held.version))
            pool.give(replica, task, replica.held.version)
            running += 1

    def _retry_or_reject(self, task: Task, error: str) -> None:
        attempt = self._ledger.failures.get(task, 0) + 1
        self._event("rollout_failed", task=str(task), attempt=attempt, error=error)
        if attempt <= self._retries:
            self._journal.append(records.LostTask(task, failed=True))
            return
        if task.eval_step is None:
            self.failures.failed(error)
        else:
            self._evaluations.note_failure(error)
        # Anyone may audit the journal. The event above has the whole text.
        self._journal.append(records.RejectedTask(task, public_error(error)))

    def _running_versions(self) -> Iterator[int]:
        return (issued.version for issued in self.running() if issued.task.eval_step is None)
