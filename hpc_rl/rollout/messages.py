"""What replicas and the controller say to each other."""

from typing import Any

from msgspec import Struct

from hpc_rl.rundir.records import Task, Weights
from hpc_rl.stats import Stats
from hpc_rl.weights.meeting import Meeting, Venue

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
    # As in `Ready`, once it is.
    device: str | None = None
    # The most training tasks that it works on at once, if it has a limit.
    width: int | None = None
    # A release that sends none has the first.
    protocol: int = 1


class Ready(Message, frozen=True):
    """Its engine has started, and can join a broadcast."""

    device: str


class Holding(Message, frozen=True):
    """The answer to an `Order`."""

    weights: Weights | None
    # The broadcast that it has received whole, and will serve on a `Load`.
    received: str = ""
    # Why it could not do as it was told.
    fault: str = ""
    pause_s: float | None = None


class Done(Message, frozen=True):
    """Comes with the group's data."""

    task: Task
    version: int
    cost: int = 1
    stats: Stats = {}
    seconds: float = 0


class Declined(Message, frozen=True):
    task: Task
    reason: str


class Failed(Message, frozen=True):
    task: Task
    error: str


class Broken(Message, frozen=True):
    """The actor is gone with its weights and its tasks. The next one is `boot`."""

    error: str
    boot: str


class Fatal(Message, frozen=True):
    """The run must fail."""

    task: Task
    error: str


class Leaving(Message, frozen=True):
    pass


class Answer(Message, frozen=True):
    call: int
    value: Any = None
    error: str | None = None


Outcome = Done | Declined | Failed | Fatal
FromReplica = Hello | Ready | Holding | Outcome | Broken | Leaving | Answer


class Welcome(Message, frozen=True):
    # The claims that stand. The replica drops the others.
    tasks: list[Task]


class Load(Message, frozen=True):
    weights: Weights
    boot: str


class Receive(Message, frozen=True):
    # Their checksum is not known until they have been sent.
    weights: Weights
    boot: str
    venue: Venue
    meeting: Meeting
    rank: int


class Sleep(Message, frozen=True):
    """Let go of these weights, and of the GPUs' memory."""

    weights: Weights
    boot: str


Order = Load | Receive | Sleep


class Run(Message, frozen=True):
    task: Task
    version: int


class Forget(Message, frozen=True):
    """The task's outcome is on the disk."""

    task: Task


class Retire(Message, frozen=True):
    """Hand in the running tasks, then leave."""


class Dismiss(Message, frozen=True):
    pass


class Call(Message, frozen=True):
    call: int
    function: str
    kwargs: dict[str, Any]


ToReplica = Welcome | Order | Run | Forget | Retire | Dismiss | Call
