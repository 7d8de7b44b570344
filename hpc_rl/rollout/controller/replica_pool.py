"""The connected replicas, with the weights and the tasks that each has. No socket or clock."""

import heapq
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from hpc_rl.rollout.protocol import messages
from hpc_rl.rundir.journal.records import Task, Weights
from hpc_rl.stats import Mean, Stats, merge

# A group's data, or where it lies.
Data = TypeVar("Data")


@dataclass(eq=False)
class Replica:
    hello: messages.Hello
    boot: str
    held: Weights | None
    loading: Weights | None
    # Of its engine, once that has started.
    device: str | None
    # The broadcast that it has, and does not serve yet.
    received: str = ""
    training: set[Task] = field(default_factory=set)
    evaluating: set[Task] = field(default_factory=set)
    leaving: bool = False
    # When it last got a task, so that equals take turns.
    turn: int = 0

    @property
    def index(self) -> int:
        return self.hello.index

    @property
    def available(self) -> bool:
        return not (self.held is None or self.loading or self.leaving)

    @property
    def load(self) -> int:
        return len(self.training) + len(self.evaluating)

    def tasks_like(self, task: Task) -> set[Task]:
        return self.training if task.eval_step is None else self.evaluating


class ReplicaPool(ABC, Generic[Data]):
    """A subclass says where tasks come from and outcomes go. What it has to say fills `outbox`."""

    def __init__(self, event: Callable[..., None]) -> None:
        self.replicas: dict[int, Replica] = {}
        self.outbox: list[tuple[Replica, messages.ToReplica]] = []
        self.recreated: Counter[int] = Counter()
        # Replicas that have come back and hold weights, of whom the trainer has not been told.
        self.untold: list[int] = []
        # What this incarnation has published last. During a replay, nothing.
        self.serving: Weights | None = None
        # The publications that a replica has found damaged.
        self.damaged: set[str] = set()
        # Those who are to have the newest weights, and are not kept for an evaluation.
        self.followers: list[Replica] = []
        # Until the broadcast under way has been published, nobody is sent older weights.
        self.broadcasting = False
        self.pauses: Stats = {}
        self._event = event
        self._boots: dict[int, str] = {}
        self._turns = 0

    def join(self, hello: messages.Hello) -> Replica:
        if earlier := self.replicas.get(hello.index):
            self.outbox.append((earlier, messages.Dismiss()))
        replica = Replica(hello, hello.boot, hello.held, hello.loading, hello.device)
        self.replicas[hello.index] = replica
        for task, version in self._issued_to(hello.index):
            if hello.claims.get(task) == version:
                replica.tasks_like(task).add(task)
            else:
                self._lose(task)
        self.outbox.append((replica, messages.Welcome([*replica.training, *replica.evaluating])))
        self._event("replica_joined", index=hello.index, host=hello.host, job=hello.job_id)
        self._note_comeback(replica)
        return replica

    def leave(self, replica: Replica, why: str) -> None:
        if self.replicas.get(replica.index) is replica:
            del self.replicas[replica.index]
            name = "replica_left" if replica.leaving else "replica_lost"
            self._event(name, index=replica.index, reason=why, tasks=self._lose_tasks(replica))

    def receive(self, replica: Replica, message: messages.FromReplica, data: Data) -> None:
        if self.replicas.get(replica.index) is not replica:
            return
        match message:
            case messages.EngineReady(device):
                replica.device = device
            case messages.WeightsLoaded():
                self._note_holding(replica, message)
            case messages.ActorCrashed(error, boot):
                replica.boot, replica.held, replica.loading = boot, None, None
                replica.device, replica.received = None, ""
                tasks = self._lose_tasks(replica)
                self._event("replica_broken", index=replica.index, error=error, tasks=tasks)
            case messages.Draining():
                replica.leaving = True
            case _ if isinstance(message, messages.Outcome):
                task = message.task
                # Otherwise it is a late duplicate of a task that has gone to another.
                if task in replica.tasks_like(task):
                    replica.tasks_like(task).remove(task)
                    self._settle(message, data)
                self.outbox.append((replica, messages.Ack(task)))

    def retire(self, replica: Replica) -> None:
        if not replica.leaving:
            replica.leaving = True
            self.outbox.append((replica, messages.Drain()))

    def order(self, replica: Replica, order: messages.WeightsCommand) -> None:
        """It gets no task, and no other order, until it has answered."""
        replica.loading = order.weights
        self.outbox.append((replica, order))

    def left_behind(self) -> list[Replica]:
        """Those who could take the newest weights now, if they were broadcast again."""
        newest = self.serving
        if not newest or newest.form != "broadcast":
            return []
        behind = (r for r in self.listeners() if not self.holds_newest(r))
        return [replica for replica in behind if not self._can_load(replica, newest)]

    def listeners(self) -> list[Replica]:
        """Those who could join a broadcast now."""
        here = (r for r in self.followers if self.replicas.get(r.index) is r)
        return [r for r in here if r.device and not (r.loading or r.evaluating or r.leaving)]

    def holds_newest(self, replica: Replica) -> bool:
        return same_weights(replica.held, self.serving)

    @abstractmethod
    def _issued_to(self, index: int) -> list[tuple[Task, int]]:
        """The tasks that the replica is believed to be running, with their versions at issue."""

    @abstractmethod
    def _settle(self, outcome: messages.Outcome, data: Data) -> None: ...

    @abstractmethod
    def _lose(self, task: Task) -> None:
        """It is to be issued again."""

    def _hand_out(self, task: Task, replica: Replica, version: int) -> None:
        self._turns += 1
        replica.turn = self._turns
        replica.tasks_like(task).add(task)
        self.outbox.append((replica, messages.RunTask(task, version)))

    def _order_load(self, replica: Replica, weights: Weights | None) -> None:
        needs_them = not (
            self.broadcasting or replica.loading or same_weights(weights, replica.held)
        )
        if weights and needs_them and self._can_load(replica, weights):
            self.order(replica, messages.LoadWeights(weights, replica.boot))

    def _can_load(self, replica: Replica, weights: Weights) -> bool:
        if weights.form == "broadcast":
            return weights.folder in (replica.received, replica.held and replica.held.folder)
        return weights.folder not in self.damaged

    def _note_holding(self, replica: Replica, holding: messages.WeightsLoaded) -> None:
        asked, replica.loading = replica.loading, None
        replica.held, replica.received = holding.weights, holding.received
        if asked and holding.fault:
            self._event("weights_missed", index=replica.index, reason=holding.fault)
            self.damaged.add(asked.folder)
        if holding.pause_s is not None:
            self.pauses = merge([self.pauses, {"pause_s": Mean(holding.pause_s)}])
        self._note_comeback(replica)

    def _lose_tasks(self, replica: Replica) -> int:
        tasks = [*replica.training, *replica.evaluating]
        for task in tasks:
            replica.tasks_like(task).remove(task)
            self._lose(task)
        return len(tasks)

    def _note_comeback(self, replica: Replica) -> None:
        if self._boots.setdefault(replica.index, replica.boot) != replica.boot and replica.held:
            self._boots[replica.index] = replica.boot
            self.recreated[replica.index] += 1
            self.untold.append(replica.index)
            self._event("replica_back", index=replica.index)


def least_loaded(
    replicas: Iterable[Replica], takes: Callable[[Replica], object]
) -> Iterator[Replica]:
    """Always the least loaded, and in turn among equals. One that `takes` no more drops out."""

    def standing(replica: Replica) -> tuple[int, int, int, Replica]:
        return replica.load, replica.turn, replica.index, replica

    queue = [standing(replica) for replica in replicas if takes(replica)]
    heapq.heapify(queue)
    while queue:
        if takes(replica := heapq.heappop(queue)[-1]):
            yield replica
            heapq.heappush(queue, standing(replica))


def same_weights(one: Weights | None, other: Weights | None) -> bool:
    """Equal weights may lie in two folders, if two incarnations published them."""
    return bool(one and other and (one.version, one.checksum) == (other.version, other.checksum))
