"""What replicas and the controller say to each other."""

import traceback
from typing import Any

from msgspec import Struct

from hpc_rl.rundir.heartbeat import Address
from hpc_rl.rundir.journal.records import Extent, GroupSummary, Task, Weights
from hpc_rl.stats import Stats
from hpc_rl.weights.broadcast.group_spec import GroupSpec, StoreAddress

# Raise it with any change to these messages or to a group's data. The older side is then restarted.
# `Hello` and `Shutdown` must stay readable by every release, tags included.
PROTOCOL = 4


class Message(Struct, frozen=True, tag=True):
    """The base of all messages. A message's tag is its class's name."""


class Serving(Struct, frozen=True):
    """The served model that a replica has in place of the policy, and where it takes calls."""

    name: str
    address: Address


class Hello(Message, frozen=True):
    """A replica's first message on each connection: who it is, and what it has."""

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
    # The engine's device, once the engine has started.
    device: str | None = None
    # The most training tasks that it works on at once, if it has a limit.
    width: int | None = None
    # A release that sends no number speaks protocol 1.
    protocol: int = 1
    served: Serving | None = None


class EngineReady(Message, frozen=True):
    """The replica's engine has started, and can join a broadcast."""

    device: str


class WeightsLoaded(Message, frozen=True):
    """The answer to a `WeightsCommand`: the weights that the replica now serves."""

    weights: Weights | None
    # The broadcast that it has received whole, and will serve on a `LoadWeights`.
    received: str = ""
    # Why it could not do as it was told.
    error: str = ""
    pause_s: float | None = None


class TaskDone(Message, frozen=True):
    """A task has given a group, whose data comes with this message."""

    task: Task
    version: int
    cost: int = 1
    stats: Stats = {}
    seconds: float = 0
    summary: GroupSummary | None = None


class TaskProgress(Message, frozen=True):
    """All that a running task has made so far comes with this. No data drops what was saved."""

    task: Task
    # That of its oldest token.
    version: int
    is_single_use: bool = False


class TaskReturned(Message, frozen=True):
    """The replica has stopped a task, since its job is ending. Any progress came just before."""

    task: Task


class TaskRejected(Message, frozen=True):
    """The user's workflow or filter has rejected a task."""

    task: Task
    reason: str
    # Of the group that a filter has rejected, whose data comes with this message.
    summary: GroupSummary | None = None


class TaskFailed(Message, frozen=True):
    """An attempt at a task has raised or timed out."""

    task: Task
    error: str
    timed_out: bool = False


class ActorCrashed(Message, frozen=True):
    """The actor is gone with its weights and its tasks. The next one is `boot`."""

    error: str
    boot: str


class ContractBroken(Message, frozen=True):
    """The user's code has broken a rule, so the run must fail."""

    task: Task
    error: str


class Draining(Message, frozen=True):
    """The replica takes no more tasks, and will exit once it has handed in its last."""


class FirstAnswer(Message, frozen=True):
    """A served model has answered a call, so its earlier crashes no longer count."""


class CallResult(Message, frozen=True):
    """The answer to `CallFunction`."""

    call: int
    value: Any = None
    error: str | None = None


Outcome = TaskDone | TaskReturned | TaskRejected | TaskFailed | ContractBroken
_Report = EngineReady | WeightsLoaded | ActorCrashed | Draining | FirstAnswer | CallResult
FromReplica = Hello | TaskProgress | Outcome | _Report


class Welcome(Message, frozen=True):
    """The answer to `Hello`."""

    # The claims that stand. The replica drops the others.
    tasks: list[Task]


class LoadWeights(Message, frozen=True):
    """Serve these weights: from the disk, or those of the last broadcast."""

    weights: Weights
    boot: str


class ReceiveBroadcast(Message, frozen=True):
    """Join this group, and receive weights. They are served after a `LoadWeights`."""

    # Their checksum is not known until they have been sent.
    weights: Weights
    boot: str
    store_address: StoreAddress
    group_spec: GroupSpec
    rank: int


class Sleep(Message, frozen=True):
    """Drop these weights, and free the GPUs' memory."""

    weights: Weights
    boot: str


WeightsCommand = LoadWeights | ReceiveBroadcast | Sleep


class RunTask(Message, frozen=True):
    """Run a task, with weights no older than this version."""

    task: Task
    version: int
    # Where the controller has its saved progress, which comes with this message.
    progress: Extent | None = None


class Ack(Message, frozen=True):
    """The task's outcome is on the disk, so the replica may drop it."""

    task: Task


class Drain(Message, frozen=True):
    """Hand in the running tasks, then exit."""


class Shutdown(Message, frozen=True, tag="Dismiss"):
    """Exit now."""


class CallFunction(Message, frozen=True):
    """Run a function, named by an import string, on the actor."""

    call: int
    function: str
    kwargs: dict[str, Any]


ToReplica = Welcome | WeightsCommand | RunTask | Ack | Drain | Shutdown | CallFunction


class TimedOut(Exception):
    """Work was stopped at its time limit. The message says it all, so no traceback is shown."""


def describe_error(error: BaseException) -> str:
    """The text that stands for an exception in a message."""
    if isinstance(error, TimedOut):
        return str(error)
    return sendable("".join(traceback.format_exception(error)).rstrip())


def sendable(text: str) -> str:
    """The text as valid UTF-8 that fits a frame. The end of a traceback says most."""
    return text[-20_000:].encode(errors="backslashreplace").decode()
