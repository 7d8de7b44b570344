"""Evaluations during a run: which replicas do their tasks, and their results."""

import asyncio
import math

from hpc_rl.errors import RunError
from hpc_rl.rollout.controller.dispatcher import Dispatcher
from hpc_rl.rollout.controller.replica_pool import Replica, ReplicaPool, is_older, same_weights
from hpc_rl.rollout.controller.training.checkpoints import Checkpoints
from hpc_rl.rollout.controller.training.recorder import JournalRecorder
from hpc_rl.rundir.journal import records
from hpc_rl.rundir.journal.ledger import OpenEvaluation
from hpc_rl.rundir.journal.records import Evaluated, Task, Weights
from hpc_rl.rundir.scores import EvaluationSize, evaluation_metrics

# A replica may always run this many of an evaluation's tasks at once.
_MIN_TASKS_AT_ONCE = 64
# Each open evaluation keeps its weights on the disk, so with more than this training waits.
_MAX_OPEN = 3


class Evaluations:
    """Opens evaluations, gives out their tasks, and reports each when its last task is done."""

    def __init__(
        self, recorder: JournalRecorder, checkpoints: Checkpoints, size: EvaluationSize
    ) -> None:
        # Those of which the trainer has not been told.
        self.results: list[Evaluated] = []
        self._recorder = recorder
        self._journal = recorder.journal
        self._ledger = recorder.journal.ledger
        self._checkpoints = checkpoints
        self._size = size
        self._last_error = ""

    @property
    def any_open(self) -> bool:
        return bool(self._ledger.evaluations)

    @property
    def are_too_many(self) -> bool:
        return len(self._ledger.evaluations) > _MAX_OPEN

    def open(self, weights: Weights, tasks: int) -> None:
        self._journal.append(records.EvaluationOpened(weights, tasks))

    def note_failure(self, error: str) -> None:
        self._last_error = error

    def take_results(self) -> list[Evaluated]:
        results, self.results = self.results, []
        return results

    def assign(
        self, pool: ReplicaPool, replicas: list[Replica], share: int
    ) -> dict[Replica, Weights | None]:
        """Issue what tasks it can. Returns the weights that replicas need for the others."""
        # A broadcast has replaced the weights under these ones' tasks, so they can't go back.
        replicas = [replica for replica in replicas if replica.held or not replica.training]
        wanted: dict[Replica, Weights | None] = {}
        if not replicas:
            return wanted
        for _, evaluation in sorted(self._ledger.evaluations.items(), reverse=True):
            if _is_lost(evaluation.weights, pool, replicas):
                self._abandon(evaluation, replicas[0])
            elif self._issue(pool, evaluation, replicas, max(share, _MIN_TASKS_AT_ONCE)):
                behind = [r for r in replicas if not is_older(evaluation.weights, r.held)]
                wanted |= dict.fromkeys(behind or replicas[:1], evaluation.weights)
        return wanted

    async def report_finished(self, pool: ReplicaPool, dispatcher: Dispatcher) -> None:
        """Runs until it is cancelled. Results are reported in the order of their steps."""
        evaluations = self._ledger.evaluations
        while True:
            await dispatcher.wait_until(
                lambda: evaluations and not evaluations[min(evaluations)].open
            )
            step = min(evaluations)
            stats, weights = evaluations[step].stats, evaluations[step].weights
            error, self._last_error = self._last_error, ""
            if error and not stats:
                raise RunError(f"Every task of the evaluation at step {step} failed:\n{error}")
            result = Evaluated(step, evaluation_metrics(stats, self._size, self._ledger.lowest))
            if weights.folder not in pool.damaged:
                await asyncio.to_thread(self._checkpoints.keep_if_best, weights, result)
            self._recorder.record_result(result)
            self.results.append(result)

    def _issue(
        self, pool: ReplicaPool, evaluation: OpenEvaluation, replicas: list[Replica], most: int
    ) -> bool:
        """Returns whether any of its tasks still wait."""
        step, waiting = evaluation.weights.version, self._waiting_tasks(evaluation)
        share = min(most, math.ceil(len(evaluation.open) / len(replicas)))
        for replica in replicas:
            if replica.available and same_weights(replica.held, evaluation.weights):
                while waiting and len(replica.evaluating) < share:
                    task = waiting.pop()
                    self._journal.append(records.IssuedTask(task, replica.index, step))
                    pool.give(replica, task, step)
        return bool(waiting)

    def _abandon(self, evaluation: OpenEvaluation, replica: Replica) -> None:
        step = evaluation.weights.version
        for task in self._waiting_tasks(evaluation):
            self._journal.append(records.IssuedTask(task, replica.index, step))
            self._journal.append(records.RejectedTask(task, "its weights are damaged"))

    def _waiting_tasks(self, evaluation: OpenEvaluation) -> list[Task]:
        """The first to be issued is last."""
        step = evaluation.weights.version
        tasks = (Task(number, number, step) for number in sorted(evaluation.open, reverse=True))
        return [task for task in tasks if task not in self._ledger.running]


def _is_lost(weights: Weights, pool: ReplicaPool, replicas: list[Replica]) -> bool:
    """Whether their files are damaged, the trainer has moved on, and no replica has them."""
    at_hand = [pool.newest, *(w for r in replicas for w in (r.held, r.loading))]
    is_at_hand = any(same_weights(each, weights) for each in at_hand)
    return bool(pool.newest) and weights.folder in pool.damaged and not is_at_hand
