"""What replicas and the controller say to each other."""

from typing import Any

from msgspec import Struct

from hpc_rl.rundir.journal.records import Task, Weights
from hpc_rl.stats import Stats
from hpc_rl.weights.broadcast.group_spec import GroupSpec, StoreAddress

# Raise it with any change to these messages or to a group's data. The older part is then restarted.
# `Hello` and `Dismiss` must stay readable by every release.
PROTOCOL = 2


class Message(Struct, frozen=True, tag=True):
    pass


class Hello(Message, frozen=True):
    index: int
    job_id: str
    host: str
    pid: int
    # Changes whenever the replica's actor is built anew.
    boot: str
    held: Weights | None = None
    loading: Weights | None = None
    # The tasks that it is running or has not had acknowledged, and their versions at issue.
    claims: dict[Task, int] = {}
    # As in `EngineReady`, once it is.
    device: str | None = None
    # The most training tasks that it works on at once, if it has a limit.
    width: int | None = None
    # A release that sends none has the first.
    protocol: int = 1


class EngineReady(Message, frozen=True):
    """Its engine has started, and can join a broadcast."""

    device: str


class WeightsLoaded(Message, frozen=True):
    """The answer to an `WeightsCommand`."""

    weights: Weights | None
    # The broadcast that it has received whole, and will serve on a `LoadWeights`.
    received: str = ""
    # Why it could not do as it was told.
    fault: str = ""
    pause_s: float | None = None


class TaskDone(Message, frozen=True):
    """Comes with the group's data."""

    task: Task
    version: int
    cost: int = 1
    stats: Stats = {}
    seconds: float = 0


class TaskRejected(Message, frozen=True):
    task: Task
    reason: str


class TaskFailed(Message, frozen=True):
    task: Task
    error: str


class ActorCrashed(Message, frozen=True):
    """The actor is gone with its weights and its tasks. The next one is `boot`."""

    error: str
    boot: str


class ContractBroken(Message, frozen=True):
    """The run must fail."""

    task: Task
    error: str


class Draining(Message, frozen=True):
    pass


class CallResult(Message, frozen=True):
    call: int
    value: Any = None
    error: str | None = None


Outcome = TaskDone | TaskRejected | TaskFailed | ContractBroken
FromReplica = Hello | EngineReady | WeightsLoaded | Outcome | ActorCrashed | Draining | CallResult


class Welcome(Message, frozen=True):
    # The claims that stand. The replica drops the others.
    tasks: list[Task]


class LoadWeights(Message, frozen=True):
    weights: Weights
    boot: str


class ReceiveBroadcast(Message, frozen=True):
    # Their checksum is not known until they have been sent.
    weights: Weights
    boot: str
    store_address: StoreAddress
    group_spec: GroupSpec
    rank: int


class Sleep(Message, frozen=True):
    """Let go of these weights, and of the GPUs' memory."""

    weights: Weights
    boot: str


WeightsCommand = LoadWeights | ReceiveBroadcast | Sleep


class RunTask(Message, frozen=True):
    task: Task
    version: int


class Ack(Message, frozen=True):
    """The task's outcome is on the disk."""

    task: Task


class Drain(Message, frozen=True):
    """Hand in the running tasks, then leave."""


class Dismiss(Message, frozen=True):
    pass


class CallFunction(Message, frozen=True):
    call: int
    function: str
    kwargs: dict[str, Any]


ToReplica = Welcome | WeightsCommand | RunTask | Ack | Drain | Dismiss | CallFunction
