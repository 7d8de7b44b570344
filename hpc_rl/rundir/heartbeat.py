"""What a live controller keeps publishing: its heartbeat, and how the run has used its time.

Both are stored: add fields with defaults, and pin the name of one that you rename.
"""

import socket
from pathlib import Path
from typing import Generic, Literal, TypeVar

import msgspec
import psutil
from msgspec import Struct, field

from hpc_rl.fs.atomic import entries_matching, write_atomic

Record = TypeVar("Record")

_RECORD_NAME = r"\d{6,}\.\d{9,}\.json"
USAGE_FORMAT = 1

Phase = Literal[
    "training",
    "generating",
    "saving",
    "loading",
    "starting",
    "waiting",
    "restarting",
    "replaying",
    # A replica is running while there is no trainer.
    "stranded",
]
IDLE_PHASES: tuple[Phase, ...] = ("waiting",)
LOST_PHASES: tuple[Phase, ...] = ("restarting", "replaying", "stranded")


class NameRecords(Generic[Record]):
    """A folder of successive records, through which processes on any host find the newest.

    A record is never rewritten, since another host may read a rewritten file with its old length.
    Each refresh is a new file, `<incarnation>.<serial>.json`, and the highest name is the current
    one.
    """

    def __init__(self, folder: Path, kind: type[Record]) -> None:
        self._folder = folder
        self._kind = kind

    def publish(self, incarnation: int, serial: int, record: Record) -> None:
        name = f"{incarnation:06d}.{serial:09d}.json"
        write_atomic(self._folder / name, msgspec.json.encode(record), durable=False)
        # The one before stays, for a reader that has just listed the folder.
        for old in [each for each in self._records() if each.name < name][:-1]:
            old.unlink(missing_ok=True)

    def resolve(self) -> Record | None:
        """The newest record. Its writer may be dead, unless the record changes or it answers."""
        for path in reversed(self._records()):
            try:
                return msgspec.json.decode(path.read_bytes(), type=self._kind)
            except (OSError, msgspec.DecodeError):
                continue
        return None

    def _records(self) -> list[Path]:
        return entries_matching(self._folder, _RECORD_NAME)


class Address(Struct, frozen=True):
    """Where a listener, such as the controller, can be reached."""

    incarnation: int
    # Names the start of the trainer job that this controller belongs to. Ranks wait for their own.
    launch: str
    hosts: list[str]
    port: int


class HostProcess(Struct, frozen=True):
    """A process on some host."""

    host: str
    pid: int

    def may_live(self) -> bool:
        """False only if it is known to be dead, which can't be known for another host."""
        return self.host != socket.gethostname() or psutil.pid_exists(self.pid)


class ReplicaInfo(Struct, frozen=True):
    """One connected replica, as the controller sees it."""

    index: int
    host: str
    pid: int
    # None while it starts its engine.
    version: int | None
    running: int


class ServedInfo(Struct, frozen=True):
    """One connected replica of a served model."""

    name: str
    index: int
    host: str
    pid: int
    # False while it starts its engine.
    ready: bool
    address: Address


class Heartbeat(Struct, frozen=True, kw_only=True):
    """The controller's name record: where to reach it, and what the run is doing."""

    address: Address
    # It keeps rising while the controller is alive.
    beat: int
    job_id: str
    trainer: HostProcess
    activity: str
    warnings: list[str] = []
    replicas: list[ReplicaInfo] = []
    served: list[ServedInfo] = []


class GpuTime(Struct):
    """GPU-seconds. `idle` and `lost` are parts of `used`."""

    used: float = 0
    idle: float = 0
    lost: float = 0


class RecentLoad(Struct):
    """Recent seconds in which both the trainer and replicas were up. Older ones count for less."""

    seconds: float = 0
    training: float = 0
    # Summed over the replicas.
    present: float = 0
    generating: float = 0


class PendingWork(Struct, frozen=True):
    """The work that the next step is waiting for."""

    finished: int = 0
    running: int = 0
    # Seconds since the oldest running task was issued.
    longest_s: float = 0
    loading: int = 0
    evaluations: int = 0


class Usage(Struct, kw_only=True):
    """How a run has spent its time and GPUs. Each incarnation continues the last one's totals."""

    format: int = USAGE_FORMAT
    incarnation: int = 0
    # Unix times: of this reading, and of the last start, step or evaluation.
    time: float = 0
    progress_at: float = 0
    step: int = 0
    reward: float | None = None
    # Seconds in each phase. The replicas' are summed.
    trainer: dict[Phase, float] = {}
    replicas: dict[Phase, float] = {}
    gpu_time: GpuTime = field(default_factory=GpuTime)
    # At this moment.
    gpus: float = 0
    idle_gpus: float = 0
    recent: RecentLoad = field(default_factory=RecentLoad)
    backlog: PendingWork = PendingWork()
    # By replica, the id of its latest start in which it loaded weights.
    boots: dict[int, str] = {}
    # How many incarnations have had to replay steps that no checkpoint held.
    replays: int = 0
