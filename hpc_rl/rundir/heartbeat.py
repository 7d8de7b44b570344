"""What a live controller keeps publishing: its heartbeat, and how the run has used its time.

Both are stored: add fields with defaults, and pin the name of one that you rename.
"""

import socket
from typing import Literal

import psutil
from msgspec import Struct, field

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
