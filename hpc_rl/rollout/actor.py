"""What a family gives a replica: an actor, which turns a task into a group."""

from pathlib import Path
from typing import Literal, Protocol, runtime_checkable

from msgspec import Struct

from hpc_rl.rundir.journal.records import GroupSummary, Task, Weights
from hpc_rl.stats import Stats
from hpc_rl.weights.broadcast.group_spec import GroupMember


class Group(Struct, frozen=True):
    """The result of one task: its rollouts, ready to be journalled."""

    # Opaque to all but the family. In an evaluation it is only for people to read, or empty.
    data: bytes
    # The oldest weight version that made any part of it.
    version: int
    # The trainer's work on it, in any unit. Ranks are balanced by it.
    cost: int = 1
    # An evaluation's result: at least `reward`, a Mean, and `count`, a Count. In training, whatever
    # is to be reported with the next step.
    stats: Stats = {}
    summary: GroupSummary | None = None


class RolloutRejected(Exception):
    """The task gives nothing to train on, by the user's choice. It is not tried again."""

    # What a filter rejected, for people to read.
    group: Group | None = None


class ContractError(Exception):
    """The user's code broke a rule, and would again. The run fails with this message."""


class ActorBroken(Exception):
    """The engine or the environment died. The actor is built anew, and its tasks go to others."""


class Actor(Protocol):
    """Turns tasks into groups. No method may block the event loop, which keeps the connection."""

    async def start(self) -> None:
        """Do what is slow and needs no trained weights, such as starting an engine."""

    async def load(self, folder: Path, version: int) -> None:
        """Serve the files of `Objective.export`, without waiting for running tasks.

        They go on, and whatever they make carries the version that made it. The folder may
        change once this has returned.
        """

    async def run(self, task: Task) -> Group:
        """Called for many tasks at once, never before `load`.

        Cancelling it stops all of its work. An exception other than those above counts as a
        failed attempt, and its traceback is shown to the user.
        """

    async def close(self) -> None:
        """Release everything. Safe after a `start` that failed or was cancelled."""


# When progress is saved: while its task goes on, as the task is stopped through no fault of its
# own, or after it has raised or run out of time.
SaveMoment = Literal["running", "stopped", "failed", "timed out"]


class SavedWork(Struct, frozen=True):
    """A task's progress, ready to be journalled."""

    # Opaque to all but the family's actor. Empty if nothing is worth keeping.
    data: bytes
    # The oldest weight version that made any part of it.
    version: int
    # Whether an attempt may act on it, so that no later one may go on from it again.
    is_single_use: bool = False


class Progress(Protocol):
    """What one attempt at a task has made so far, with what earlier ones have handed on."""

    @property
    def size(self) -> int:
        """What `save` would hold while it runs, in any unit."""

    def save(self, moment: SaveMoment) -> SavedWork: ...


@runtime_checkable
class ResumableActor(Protocol):
    """An actor whose tasks can go on from what another replica has made."""

    def progress_of(self, task: Task, saved: bytes) -> Progress | None:
        """None for a task that is never continued. `saved` is empty at first. It may block."""

    async def run(self, task: Task, progress: Progress | None = None) -> Group: ...


@runtime_checkable
class EngineActor(Actor, Protocol):
    """An actor whose weights are held by an engine: they can be broadcast, and are verified."""

    @property
    def device(self) -> str: ...

    async def join_group(self, member: GroupMember) -> None:
        """Join a broadcast's group. Raises BroadcastFailed."""

    async def receive(self, member: GroupMember, version: int) -> None:
        """Take a broadcast. Raises BroadcastFailed. Tasks may wait until weights are served."""

    async def commit(self, weights: Weights) -> None:
        """Serve what was last received. Raises Damaged."""

    async def renumber(self, version: int) -> None:
        """Serve the same weights under another version."""

    async def verify(self, weights: Weights) -> None:
        """Raises ActorBroken unless it scores the probe as the trainer did."""

    async def sleep(self) -> None:
        """Give its GPU memory back until the next `load`. No task is running."""

    def queued_seconds(self, task: Task) -> float:
        """For how long a running task has waited for room in the engine, or a served model."""

    def take_pause_seconds(self) -> float:
        """For how long updates have held up generation since the last call."""


@runtime_checkable
class ServingActor(Protocol):
    """What a served model's replica has in place of an `Actor`. It takes calls, and no tasks."""

    @property
    def device(self) -> str: ...

    async def start(self) -> None: ...

    async def answer(self, data: bytes) -> bytes:
        """Called many times at once. Any exception but ActorBroken goes to the caller."""

    async def close(self) -> None: ...
