"""Tasks that a user's script gives, and who gets them. Nothing here is journalled."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from hpc_rl.errors import RunError, WorkflowContractError
from hpc_rl.rollout.admission import AdmissionWindow
from hpc_rl.rollout.controller.failure_counter import FailureCounter
from hpc_rl.rollout.controller.replica_pool import ReplicaPool, least_loaded
from hpc_rl.rollout.protocol import messages
from hpc_rl.rundir.journal.records import Task

log = logging.getLogger(__name__)

# What holds a task back. "direct": nothing. "evaluation" and "batch": max_concurrent, which an
# evaluation has to itself. "paced": that and the staleness window.
Lane = Literal["direct", "evaluation", "batch", "paced"]


@dataclass(eq=False)
class QueuedTask:
    task: Task
    lane: Lane
    # The group's data, or None if it was rejected.
    outcome: Future[bytes | None] = field(default_factory=Future)
    failures: int = 0
    timeline: list[dict[str, Any]] = field(default_factory=list)

    @property
    def counted(self) -> Task:
        """The task as a streak sees it: an evaluation's failures count like any others."""
        return Task(self.task.id, self.task.item)

    def mark(self, event: str, **details: object) -> None:
        self.timeline.append({"time": time.time(), "event": event, **details})


class TaskQueue(ReplicaPool[bytes]):
    def __init__(self, window: AdmissionWindow, retries: int, event: Callable[..., None]) -> None:
        super().__init__(event)
        self.version = 0
        self.paused = False
        self.accepted: Counter[Lane] = Counter()
        self.rejected = 0
        self._window = window
        self._retries = retries
        self._streaks = FailureCounter(window.batch_size)
        self._waiting: dict[Lane, deque[QueuedTask]] = {lane: deque() for lane in get_args(Lane)}
        # With the index of its replica, and the version at issue.
        self._running: dict[Task, tuple[QueuedTask, int, int]] = {}
        self._busy: Counter[Lane] = Counter()

    @property
    def running(self) -> int:
        return len(self._running)

    def enqueued(self, *lanes: Lane) -> int:
        return sum(len(self._waiting[lane]) for lane in lanes or self._waiting)

    def room(self, lane: Lane) -> float:
        """How many more of a lane's tasks may run now."""
        busy, most = self._busy, self._window.max_concurrent
        shared = most - busy["batch"] - busy["paced"]
        paced = self._window.capacity(self.version, self.accepted["paced"], busy["paced"])
        return {
            "direct": float("inf"),
            "evaluation": most - busy["evaluation"],
            "batch": shared,
            "paced": min(shared, paced),
        }[lane]

    def add(self, ticket: QueuedTask) -> None:
        ticket.mark("enqueued")
        self._waiting[ticket.lane].append(ticket)

    def advance(self) -> None:
        self.followers = list(self.replicas.values())
        for replica in self.followers:
            self._order_load(replica, self.serving)
        takers = least_loaded(self.followers, lambda r: r.available and self.holds_newest(r))
        for lane, waiting in self._waiting.items():
            while waiting and not self.paused and self.room(lane) > 0:
                if not (taker := next(takers, None)):
                    return
                ticket = waiting.popleft()
                ticket.mark("issued", replica=taker.index, version=self.version)
                self._running[ticket.task] = ticket, taker.index, self.version
                self._busy[lane] += 1
                self._hand_out(ticket.task, taker, self.version)

    def abandon(self, error: Exception) -> None:
        """Every task that has no outcome yet gets this one."""
        for replica in self.replicas.values():
            self._lose_tasks(replica)
        for waiting in self._waiting.values():
            while waiting:
                waiting.pop().outcome.set_exception(error)

    def _issued_to(self, index: int) -> list[tuple[Task, int]]:
        return [(task, version) for task, (_, to, version) in self._running.items() if to == index]

    def _lose(self, task: Task) -> None:
        ticket = self._take(task)
        ticket.mark("lost")
        self._waiting[ticket.lane].appendleft(ticket)

    def _take(self, task: Task) -> QueuedTask:
        ticket, _, _ = self._running.pop(task)
        self._busy[ticket.lane] -= 1
        return ticket

    def _settle(self, outcome: messages.Outcome, data: bytes) -> None:
        ticket = self._take(outcome.task)
        match outcome:
            case messages.TaskDone():
                ticket.mark("accepted")
                self.accepted[ticket.lane] += 1
                self._streaks.succeeded(ticket.counted)
                ticket.outcome.set_result(data)
            case messages.ContractBroken(error=error):
                ticket.mark("broke the contract", error=error)
                ticket.outcome.set_exception(WorkflowContractError(error))
            case messages.TaskRejected(reason=reason):
                self._reject(ticket, reason, self._streaks.declined)
            case messages.TaskFailed(error=error):
                log.warning("An attempt at %s failed:\n%s", ticket.task, error)
                ticket.mark("failed", error=error)
                ticket.failures += 1
                if ticket.failures <= self._retries:
                    self._waiting[ticket.lane].appendleft(ticket)
                elif ticket.lane == "direct":
                    ticket.outcome.set_exception(RunError(error))
                else:
                    self._reject(ticket, error, self._streaks.failed)

    def _reject(self, ticket: QueuedTask, reason: str, count: Callable[[Task, str], None]) -> None:
        ticket.mark("rejected", reason=reason)
        self.rejected += 1
        try:
            count(ticket.counted, reason)
        except RunError as error:
            ticket.outcome.set_exception(error)
        else:
            ticket.outcome.set_result(None)
