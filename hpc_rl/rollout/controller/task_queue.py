"""The tasks that a user's script submits, and which replica gets each. Nothing is journalled."""

import logging
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from hpc_rl.errors import RunError, WorkflowContractError
from hpc_rl.rollout.admission import AdmissionWindow
from hpc_rl.rollout.controller.health import FailureCounter
from hpc_rl.rollout.controller.replica_pool import Replica, ReplicaPool, least_loaded
from hpc_rl.rollout.protocol import messages
from hpc_rl.rundir.journal.records import Extent, IssuedTask, Task, Weights

log = logging.getLogger(__name__)

# What holds a task back. "direct": nothing. "evaluation" and "batch": max_concurrent, which
# evaluations have to themselves. "paced": max_concurrent and the staleness window.
Lane = Literal["direct", "evaluation", "batch", "paced"]


@dataclass(eq=False)
class QueuedTask:
    """A script's task, from its submission to its outcome."""

    task: Task
    lane: Lane
    # The group's data, or None if it was rejected.
    outcome: Future[bytes | None] = field(default_factory=Future)
    failures: int = 0
    timeline: list[dict[str, Any]] = field(default_factory=list)

    def mark(self, event: str, **details: object) -> None:
        self.timeline.append({"time": time.time(), "event": event, **details})


class TaskQueue:
    """The `TaskSource` of a script: first come, first served within each lane."""

    def __init__(self, window: AdmissionWindow, retries: int) -> None:
        self.accepted: Counter[Lane] = Counter()
        self.rejected = 0
        self._window = window
        self._retries = retries
        self._is_paused = False
        self._failures = FailureCounter(window.batch_size)
        self._waiting: dict[Lane, deque[QueuedTask]] = {lane: deque() for lane in get_args(Lane)}
        self._running: dict[Task, tuple[QueuedTask, IssuedTask]] = {}
        self._busy: Counter[Lane] = Counter()

    def count_running(self) -> int:
        return len(self._running)

    def count_waiting(self, *lanes: Lane) -> int:
        return sum(len(self._waiting[lane]) for lane in lanes or self._waiting)

    def capacity(self, lane: Lane, version: int) -> float:
        """How many more of a lane's tasks may run now."""
        busy, most = self._busy, self._window.max_concurrent
        shared = most - busy["batch"] - busy["paced"]
        paced = self._window.capacity(version, self.accepted["paced"], busy["paced"])
        return {
            "direct": math.inf,
            "evaluation": most - busy["evaluation"],
            "batch": shared,
            "paced": min(shared, paced),
        }[lane]

    def add(self, queued: QueuedTask) -> None:
        queued.mark("enqueued")
        self._waiting[queued.lane].append(queued)

    def set_paused(self, is_paused: bool) -> None:
        self._is_paused = is_paused

    def fail_all(self, error: Exception) -> None:
        """Every task that has no outcome yet gets this error. The controller must have stopped."""
        for task in list(self._running):
            self.requeue(task)
        for waiting in self._waiting.values():
            while waiting:
                waiting.pop().outcome.set_exception(error)

    def assign(self, pool: ReplicaPool) -> list[Replica]:
        present = [replica for replica in pool.replicas.values() if not replica.draining]
        for replica in present:
            pool.load(replica, pool.newest)
        if pool.newest and not self._is_paused:
            self._issue(pool, present, pool.newest.version)
        return present

    def running(self) -> Iterable[IssuedTask]:
        return (issued for _, issued in self._running.values())

    def requeue(self, task: Task) -> None:
        queued = self._take(task)
        queued.mark("lost")
        self._waiting[queued.lane].appendleft(queued)

    def record_progress(self, progress: messages.TaskProgress, data: bytes | Extent) -> None:
        raise AssertionError("A script's tasks are not continued.")

    def record_outcome(self, outcome: messages.Outcome, data: bytes | Extent) -> None:
        assert isinstance(data, bytes)
        queued = self._take(outcome.task)
        match outcome:
            case messages.TaskDone():
                queued.mark("accepted")
                self.accepted[queued.lane] += 1
                self._failures.succeeded()
                queued.outcome.set_result(data)
            case messages.ContractBroken(error=error):
                queued.mark("broke the contract", error=error)
                queued.outcome.set_exception(WorkflowContractError(error))
            case messages.TaskRejected(reason=reason):
                self._reject(queued, reason, self._failures.rejected)
            case messages.TaskFailed(error=error):
                log.warning("An attempt at %s failed:\n%s", queued.task, error)
                queued.mark("failed", error=error)
                queued.failures += 1
                if queued.failures <= self._retries:
                    self._waiting[queued.lane].appendleft(queued)
                elif queued.lane == "direct":
                    queued.outcome.set_exception(RunError(error))
                else:
                    self._reject(queued, error, self._failures.failed)

    def weights_in_use(self) -> list[Weights]:
        return []

    def _issue(self, pool: ReplicaPool, present: list[Replica], version: int) -> None:
        replicas = least_loaded(present, lambda r: r.available and pool.holds_newest(r))
        for lane, waiting in self._waiting.items():
            while waiting and self.capacity(lane, version) > 0:
                if not (replica := next(replicas, None)):
                    return
                queued = waiting.popleft()
                queued.mark("issued", replica=replica.index, version=version)
                self._running[queued.task] = queued, IssuedTask(queued.task, replica.index, version)
                self._busy[lane] += 1
                pool.give(replica, queued.task, version)

    def _take(self, task: Task) -> QueuedTask:
        queued, _ = self._running.pop(task)
        self._busy[queued.lane] -= 1
        return queued

    def _reject(self, queued: QueuedTask, reason: str, count: Callable[[str], None]) -> None:
        queued.mark("rejected", reason=reason)
        self.rejected += 1
        try:
            count(reason)
        except RunError as error:
            queued.outcome.set_exception(error)
        else:
            queued.outcome.set_result(None)
