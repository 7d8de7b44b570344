"""Who does which task with which weights: the controller's decisions, with no socket or clock."""

import math
from collections.abc import Callable, Collection, Iterator

from hpc_rl.errors import RunError
from hpc_rl.rollout.admission import AdmissionWindow
from hpc_rl.rollout.controller.failure_counter import FailureCounter
from hpc_rl.rollout.controller.replica_pool import Replica, ReplicaPool, least_loaded, same_weights
from hpc_rl.rollout.data_order import DataOrder
from hpc_rl.rollout.protocol import messages
from hpc_rl.rundir.journal import records
from hpc_rl.rundir.journal.ledger import OpenEvaluation
from hpc_rl.rundir.journal.records import Extent, FinishedTask, Task, Weights
from hpc_rl.rundir.journal.writer import Journal
from hpc_rl.rundir.public import public_error
from hpc_rl.stats import Stats, merge

# The least number of an evaluation's tasks that a replica may run at once.
_EVALUATION_WIDTH = 64
# Each keeps its weights on the disk, so with more than this training waits.
_OPEN_EVALUATIONS = 3


class TaskScheduler(ReplicaPool[bytes | Extent]):
    """Appends to the journal and fills `outbox`. The caller commits, and only then sends."""

    def __init__(
        self,
        journal: Journal,
        window: AdmissionWindow,
        order: DataOrder,
        retries: int,
        event: Callable[..., None],
    ) -> None:
        super().__init__(event)
        self.streaks = FailureCounter(window.batch_size)
        # What replicas have reported since the last step. It is not journalled, so a kill loses it.
        self.reported: Stats = {}
        # The indices of the replicas that only evaluate. Others do only if the run is held up.
        self.evaluators: Collection[int] = ()
        # Whether the trainer has, or waits for, the GPUs that it shares with the replicas.
        self.trainers_turn = False
        self._journal = journal
        self._ledger = journal.ledger
        self._window = window
        self._order = order
        self._retries = retries

    def release_absent(self, expected: Collection[int] = ()) -> None:
        """Give up on an earlier incarnation's tasks whose replica is neither here nor expected."""
        for task, issued in list(self._ledger.running.items()):
            if issued.replica not in self.replicas and issued.replica not in expected:
                self._lose(task)

    def publish(self, weights: Weights) -> None:
        oldest = weights.version - self._window.max_staleness
        self._journal.append(records.Published(weights, oldest))
        self.serving, self.broadcasting = weights, False

    def batch_for(self, step: int) -> list[FinishedTask] | None:
        """The journal's batch for a step that is replayed, or else a new one if there can be."""
        ledger = self._ledger
        if step > ledger.batched:
            finished = {task: group.version for task, group in ledger.finished.items()}
            tasks = self._window.choose_batch(step, finished, self._running_versions())
            if tasks is None:
                return None
            self._journal.append(records.Batched(step, sorted(tasks, key=lambda task: task.id)))
        return ledger.batches[step]

    def advance(self, *, training: bool = True) -> None:
        """Hand out all the tasks that may be, then have idle-handed replicas load what is next."""
        self._dismiss_stranded()
        if self.trainers_turn:
            self._put_to_sleep()
            return
        present = [replica for replica in self.replicas.values() if not replica.leaving]
        makers = [replica for replica in present if replica.index not in self.evaluators]
        judges = [replica for replica in present if replica.index in self.evaluators]
        training = training and len(self._ledger.evaluations) <= _OPEN_EVALUATIONS
        if not judges and not (self.evaluators and training):
            judges = makers
        share = math.ceil(self._window.max_concurrent / max(len(makers), 1))
        wanted = dict.fromkeys(makers, self.serving)
        # A broadcast has replaced the weights under these ones' tasks, so they can't go back.
        judges = [replica for replica in judges if replica.held or not replica.training]
        kept = self._evaluate(judges, max(share, _EVALUATION_WIDTH)) if judges else {}
        kept |= {replica: replica.held for replica in present if replica.evaluating}
        self.followers = [replica for replica in makers if replica not in kept]
        wanted |= kept
        if training:
            # One that must go back to older weights first has to finish what it has.
            self._train([r for r in makers if not _is_older(wanted[r], r.held)], share)
        for replica, weights in wanted.items():
            if not (replica.training and _is_older(weights, replica.held)):
                self._order_load(replica, weights)

    def _put_to_sleep(self) -> None:
        for replica in self.replicas.values():
            if replica.held and not (replica.loading or replica.load):
                self.order(replica, messages.Sleep(replica.held, replica.boot))

    def _dismiss_stranded(self) -> None:
        """One that leaves gets no more weights, so without any it can't finish its tasks."""
        for replica in self.replicas.values():
            if replica.leaving and replica.training and not (replica.held or replica.loading):
                self._lose_tasks(replica)
                self.outbox.append((replica, messages.Dismiss()))

    def _evaluate(self, present: list[Replica], width: int) -> dict[Replica, Weights | None]:
        """Issue the evaluations' tasks. Returns the weights that replicas need for them."""
        wanted: dict[Replica, Weights | None] = {}
        for step in sorted(self._ledger.evaluations, reverse=True):
            evaluation = self._ledger.evaluations[step]
            if self._is_beyond_reach(evaluation.weights, present):
                self._abandon(evaluation, present[0])
            elif self._issue_evaluation(evaluation, present, width):
                behind = [r for r in present if not _is_older(evaluation.weights, r.held)]
                wanted |= dict.fromkeys(behind or present[:1], evaluation.weights)
        return wanted

    def _is_beyond_reach(self, weights: Weights, present: list[Replica]) -> bool:
        """They are damaged, the trainer has moved on, and no replica has them."""
        at_hand = [self.serving, *(w for r in present for w in (r.held, r.loading))]
        is_lost = weights.folder in self.damaged and not any(
            same_weights(w, weights) for w in at_hand
        )
        return bool(self.serving) and is_lost

    def _abandon(self, evaluation: OpenEvaluation, replica: Replica) -> None:
        step = evaluation.weights.version
        for task in [Task(number, number, step) for number in evaluation.open]:
            if task not in self._ledger.running:
                self._journal.append(records.IssuedTask(task, replica.index, step))
                self._journal.append(records.RejectedTask(task, "its weights are damaged"))

    def _issue_evaluation(
        self, evaluation: OpenEvaluation, present: list[Replica], width: int
    ) -> bool:
        """Returns whether any of its tasks still wait."""
        step = evaluation.weights.version
        every = (Task(number, number, step) for number in sorted(evaluation.open, reverse=True))
        waiting = [task for task in every if task not in self._ledger.running]
        share = min(width, math.ceil(len(evaluation.open) / len(present)))
        for replica in present:
            if replica.available and same_weights(replica.held, evaluation.weights):
                while waiting and len(replica.evaluating) < share:
                    self._issue(waiting.pop(), replica, step)
        return bool(waiting)

    def _train(self, present: list[Replica], share: int) -> None:
        ledger = self._ledger
        accepted = ledger.batched * self._window.batch_size + len(ledger.finished)
        running = sum(1 for _ in self._running_versions())

        def takes(replica: Replica) -> bool:
            held, most = replica.held, min(share, replica.hello.width or share)
            if not (held and replica.available and len(replica.training) < most):
                return False
            is_trusted = same_weights(held, ledger.weights.get(held.version))
            return is_trusted and self._window.capacity(held.version, accepted, running) > 0

        lost = sorted(ledger.lost, key=lambda task: -task.id)
        for replica in least_loaded(present, takes):
            assert replica.held
            task = lost.pop() if lost else self._order.task(ledger.cursor)
            self._issue(task, replica, replica.held.version)
            running += 1

    def _issue(self, task: Task, replica: Replica, version: int) -> None:
        self._journal.append(records.IssuedTask(task, replica.index, version))
        self._hand_out(task, replica, version)

    def _issued_to(self, index: int) -> list[tuple[Task, int]]:
        running = self._ledger.running.values()
        return [(issued.task, issued.version) for issued in running if issued.replica == index]

    def _lose(self, task: Task) -> None:
        self._journal.append(records.LostTask(task))

    def _settle(self, outcome: messages.Outcome, data: bytes | Extent) -> None:
        task, journal = outcome.task, self._journal
        match outcome:
            case messages.ContractBroken(error=error):
                raise RunError(error)
            case messages.TaskDone() if task in self._ledger.obsolete:
                journal.append(records.LostTask(task))
            case messages.TaskDone(version=version) if version < self._ledger.running[task].version:
                raise RunError(f"A replica made {task} with weights older than it had been given.")
            case messages.TaskDone(_, version, cost, stats) if task.eval_step is None:
                extent = data if isinstance(data, Extent) else journal.store(data)
                journal.append(records.FinishedTask(task, version, cost, extent))
                self.reported = merge([self.reported, stats])
                self.streaks.succeeded(task)
            case messages.TaskDone(stats=stats):
                journal.append(records.ScoredTask(task, stats))
                self.streaks.succeeded(task)
            case messages.TaskRejected(reason=reason):
                journal.append(records.RejectedTask(task, reason))
                self.streaks.declined(task, reason)
            case messages.TaskFailed(error=error):
                attempt = self._ledger.failures.get(task, 0) + 1
                self._event("rollout_failed", task=str(task), attempt=attempt, error=error)
                if attempt <= self._retries:
                    journal.append(records.LostTask(task, failed=True))
                else:
                    self.streaks.failed(task, error)
                    # Anyone may audit the journal. The event above has the whole text.
                    journal.append(records.RejectedTask(task, public_error(error)))

    def _running_versions(self) -> Iterator[int]:
        running = self._ledger.running.values()
        return (issued.version for issued in running if issued.task.eval_step is None)


def _is_older(one: Weights | None, other: Weights | None) -> bool:
    return bool(one and other and one.version < other.version)
