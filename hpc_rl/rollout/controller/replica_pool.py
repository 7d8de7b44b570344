"""The connected replicas, with the weights and tasks that each has. It uses no socket or clock."""

import heapq
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

from msgspec.structs import replace

from hpc_rl.rollout.protocol import messages
from hpc_rl.rundir.heartbeat import ReplicaInfo
from hpc_rl.rundir.journal.records import Extent, IssuedTask, Task, Weights
from hpc_rl.stats import Mean, Stats, merge


@dataclass(eq=False)
class Replica:
    """What the controller knows of one connected replica. Only `ReplicaPool` changes it."""

    hello: messages.Hello
    boot: str
    held: Weights | None
    loading: Weights | None
    # The engine's device, once the engine has started.
    device: str | None
    # The name of a broadcast that it has received, and does not serve yet.
    received: str = ""
    training: set[Task] = field(default_factory=set)
    evaluating: set[Task] = field(default_factory=set)
    draining: bool = False
    has_finished_a_task: bool = False
    # When it last got a task, so that equally loaded replicas take turns.
    turn: int = 0

    @property
    def index(self) -> int:
        return self.hello.index

    @property
    def available(self) -> bool:
        return not (self.held is None or self.loading or self.draining)

    @property
    def task_count(self) -> int:
        return len(self.training) + len(self.evaluating)

    def tasks_like(self, task: Task) -> set[Task]:
        return self.training if task.eval_step is None else self.evaluating


class TaskSource(Protocol):
    """Where tasks come from and outcomes go: `TaskScheduler` in a run, `TaskQueue` in a script."""

    def assign(self, pool: "ReplicaPool") -> list[Replica]:
        """Give out tasks and weights. Returns the replicas that should hold the newest weights."""

    def running(self) -> Iterable[IssuedTask]:
        """The tasks that were given out and have no outcome yet."""

    def record_outcome(self, outcome: messages.Outcome, data: bytes | Extent) -> None:
        """Take a running task's outcome, with its group or the group's place in the journal."""

    def record_progress(self, progress: messages.TaskProgress, data: bytes | Extent) -> None:
        """Take what a running task has made so far."""

    def requeue(self, task: Task) -> None:
        """Take back a running task that its replica has lost."""

    def weights_in_use(self) -> list[Weights]:
        """Versions that tasks still need, so that their files must stay."""


class ReplicaPool:
    """Tracks the replicas from their messages, and collects the messages to send to them."""

    def __init__(self, tasks: TaskSource, event: Callable[..., None], evaluators: int = 0) -> None:
        self.tasks = tasks
        self.replicas: dict[int, Replica] = {}
        # The indices of the replicas that only evaluate.
        self.evaluators = set(range(evaluators))
        # What this controller has published last. It is None during a replay.
        self.newest: Weights | None = None
        # The names of the publications that some replica could not load.
        self.damaged: set[str] = set()
        # Whether the engines must keep off the GPUs, which they share with the trainer.
        self.is_asleep = False
        self.restarts: Counter[int] = Counter()
        # How long the latest tasks took.
        self.task_seconds: deque[float] = deque([0], maxlen=64)
        # These four are emptied by the `take_` methods.
        self.outbox: list[tuple[Replica, messages.ToReplica]] = []
        self.recreated: list[int] = []
        self.first_results: list[messages.Hello] = []
        self._pauses: Stats = {}
        self._event = event
        self._evaluator_count = evaluators
        self._on_newest: list[Replica] = []
        self._is_broadcasting = False
        self._boots: dict[int, str] = {}
        self._turns = 0

    # What replicas say.

    def join(self, hello: messages.Hello) -> Replica:
        if earlier := self.replicas.get(hello.index):
            self.send(earlier, messages.Shutdown())
        replica = Replica(hello, hello.boot, hello.held, hello.loading, hello.device)
        self.replicas[hello.index] = replica
        for issued in [each for each in self.tasks.running() if each.replica == hello.index]:
            if hello.claims.get(issued.task) == issued.version:
                replica.tasks_like(issued.task).add(issued.task)
            else:
                self.tasks.requeue(issued.task)
        self.send(replica, messages.Welcome([*replica.training, *replica.evaluating]))
        self._event("replica_joined", index=hello.index, host=hello.host, job=hello.job_id)
        self._note_restart(replica)
        return replica

    def leave(self, replica: Replica, why: str) -> None:
        if self.replicas.get(replica.index) is replica:
            del self.replicas[replica.index]
            name = "replica_left" if replica.draining else "replica_lost"
            self._event(name, index=replica.index, reason=why, tasks=self._requeue_tasks(replica))

    def receive(
        self, replica: Replica, message: messages.FromReplica, data: bytes | Extent
    ) -> None:
        if self.replicas.get(replica.index) is not replica:
            return
        match message:
            case messages.EngineReady(device):
                replica.device = device
            case messages.WeightsLoaded():
                self._note_loaded(replica, message)
            case messages.ActorCrashed(error, boot):
                replica.boot, replica.held, replica.loading = boot, None, None
                replica.device, replica.received = None, ""
                tasks = self._requeue_tasks(replica)
                self._event("replica_broken", index=replica.index, error=error, tasks=tasks)
            case messages.Draining():
                replica.draining = True
            case messages.TaskProgress(task) if task in replica.training:
                self.tasks.record_progress(message, data)
            case _ if isinstance(message, messages.Outcome):
                self._note_outcome(replica, message, data)

    # What the controller decides.

    def dispatch(self) -> None:
        """Have the task source give out all that it can now."""
        for replica in self.replicas.values():
            # A draining replica gets no more weights, so without any it can't finish its tasks.
            if replica.draining and replica.training and not (replica.held or replica.loading):
                self._requeue_tasks(replica)
                self.shut_down(replica)
            if self.is_asleep and replica.held and not (replica.loading or replica.task_count):
                self._command(replica, messages.Sleep(replica.held, replica.boot))
        if not self.is_asleep:
            self._on_newest = self.tasks.assign(self)

    def give(
        self, replica: Replica, task: Task, version: int, progress: Extent | None = None
    ) -> None:
        self._turns += 1
        replica.turn = self._turns
        replica.tasks_like(task).add(task)
        self.send(replica, messages.RunTask(task, version, progress))

    def load(self, replica: Replica, weights: Weights | None) -> None:
        """Tell the replica to load these weights, if it lacks them and can get them now."""
        is_busy = self._is_broadcasting or replica.loading
        needs_them = not (is_busy or same_weights(weights, replica.held))
        if weights and needs_them and self._can_load(replica, weights):
            self._command(replica, messages.LoadWeights(weights, replica.boot))

    def set_newest(self, weights: Weights) -> None:
        self.newest = weights

    def renumber_newest(self, version: int) -> None:
        assert self.newest
        self.newest = replace(self.newest, version=version)

    def begin_broadcast(self, commands: dict[Replica, messages.ReceiveBroadcast]) -> None:
        """Until `end_broadcast`, no replica is told to load older weights."""
        self._is_broadcasting = True
        for replica, command in commands.items():
            self._command(replica, command)

    def end_broadcast(self) -> None:
        self._is_broadcasting = False

    def set_asleep(self, is_asleep: bool) -> None:
        self.is_asleep = is_asleep

    def set_wanted(self, indices: Collection[int]) -> None:
        """The run has stopped replacing the others, so no evaluation may wait for them."""
        self.evaluators = set(range(self._evaluator_count)).intersection(indices)

    def requeue_absent(self, expected: Collection[int] = ()) -> None:
        """Take back an earlier controller's tasks whose replica is neither here nor expected."""
        for issued in list(self.tasks.running()):
            if issued.replica not in self.replicas and issued.replica not in expected:
                self.tasks.requeue(issued.task)

    def drain(self, replica: Replica) -> None:
        if not replica.draining:
            replica.draining = True
            self.send(replica, messages.Drain())

    def shut_down(self, replica: Replica) -> None:
        replica.draining = True
        self.send(replica, messages.Shutdown())

    def send(self, replica: Replica, message: messages.ToReplica) -> None:
        self.outbox.append((replica, message))

    # Questions.

    def holds_newest(self, replica: Replica) -> bool:
        return same_weights(replica.held, self.newest)

    def broadcast_members(self) -> list[Replica]:
        """The replicas that could join a broadcast now."""
        here = (r for r in self._on_newest if self.replicas.get(r.index) is r)
        return [r for r in here if r.device and not (r.loading or r.evaluating or r.draining)]

    def missed_broadcast(self) -> list[Replica]:
        """The replicas that can get the newest weights only if those are broadcast again."""
        newest = self.newest
        if not newest or newest.form != "broadcast":
            return []
        behind = (r for r in self.broadcast_members() if not self.holds_newest(r))
        return [replica for replica in behind if not self._can_load(replica, newest)]

    def describe(self) -> list[ReplicaInfo]:
        return [
            ReplicaInfo(
                index, r.hello.host, r.hello.pid, r.held.version if r.held else None, r.task_count
            )
            for index, r in sorted(self.replicas.items())
        ]

    def take_outbox(self) -> list[tuple[Replica, messages.ToReplica]]:
        outbox, self.outbox = self.outbox, []
        return outbox

    def take_recreated(self) -> list[int]:
        """The indices of the replicas that have restarted and hold weights again."""
        recreated, self.recreated = self.recreated, []
        return recreated

    def take_first_results(self) -> list[messages.Hello]:
        """The replicas that have finished their first task."""
        first_results, self.first_results = self.first_results, []
        return first_results

    def take_pauses(self) -> Stats:
        """For how long weight updates have held up generation."""
        pauses, self._pauses = self._pauses, {}
        return pauses

    def _command(self, replica: Replica, command: messages.WeightsCommand) -> None:
        """The replica gets no task, and no other command, until it has answered."""
        replica.loading = command.weights
        self.send(replica, command)

    def _can_load(self, replica: Replica, weights: Weights) -> bool:
        if weights.form == "broadcast":
            return weights.folder in (replica.received, replica.held and replica.held.folder)
        return weights.folder not in self.damaged

    def _note_loaded(self, replica: Replica, answer: messages.WeightsLoaded) -> None:
        asked, replica.loading = replica.loading, None
        replica.held, replica.received = answer.weights, answer.received
        if asked and answer.error:
            self._event("weights_missed", index=replica.index, reason=answer.error)
            self.damaged.add(asked.folder)
        if answer.pause_s is not None:
            self._pauses = merge([self._pauses, {"pause_s": Mean(answer.pause_s)}])
        self._note_restart(replica)

    def _note_outcome(
        self, replica: Replica, outcome: messages.Outcome, data: bytes | Extent
    ) -> None:
        task = outcome.task
        # Otherwise it is a late duplicate of a task that has gone to another replica.
        if task in replica.tasks_like(task):
            replica.tasks_like(task).remove(task)
            self.tasks.record_outcome(outcome, data)
        self.send(replica, messages.Ack(task))
        if isinstance(outcome, messages.TaskDone):
            self.task_seconds.append(outcome.seconds)
            if not replica.has_finished_a_task:
                replica.has_finished_a_task = True
                self.first_results.append(replica.hello)

    def _requeue_tasks(self, replica: Replica) -> int:
        tasks = [*replica.training, *replica.evaluating]
        for task in tasks:
            replica.tasks_like(task).remove(task)
            self.tasks.requeue(task)
        return len(tasks)

    def _note_restart(self, replica: Replica) -> None:
        if self._boots.setdefault(replica.index, replica.boot) != replica.boot and replica.held:
            self._boots[replica.index] = replica.boot
            self.restarts[replica.index] += 1
            self.recreated.append(replica.index)
            self._event("replica_back", index=replica.index)


def least_loaded(
    replicas: Iterable[Replica], has_room: Callable[[Replica], object]
) -> Iterator[Replica]:
    """Yields the least loaded replica again and again, for as long as any has room."""

    def entry(replica: Replica) -> tuple[int, int, int, Replica]:
        return replica.task_count, replica.turn, replica.index, replica

    heap = [entry(replica) for replica in replicas if has_room(replica)]
    heapq.heapify(heap)
    while heap:
        if has_room(replica := heapq.heappop(heap)[-1]):
            yield replica
            heapq.heappush(heap, entry(replica))


def same_weights(one: Weights | None, other: Weights | None) -> bool:
    """Compares version and checksum: two incarnations publish equal weights in two folders."""
    return bool(one and other and (one.version, one.checksum) == (other.version, other.checksum))


def is_older(one: Weights | None, other: Weights | None) -> bool:
    return bool(one and other and one.version < other.version)
