"""The controller's name record: where to reach it, and how the run is doing."""

import socket
from typing import Literal

import psutil
from msgspec import Struct, field


class Address(Struct, frozen=True):
    incarnation: int
    # The start of the trainer job that this controller belongs to. Ranks wait for their own.
    launch: str
    hosts: list[str]
    port: int


class HostProcess(Struct, frozen=True):
    host: str
    pid: int

    def may_live(self) -> bool:
        """Of a process on another host, there is no telling."""
        return self.host != socket.gethostname() or psutil.pid_exists(self.pid)


class ReplicaInfo(Struct, frozen=True):
    index: int
    host: str
    pid: int
    # None while it starts its engine.
    version: int | None
    running: int


class Heartbeat(Struct, frozen=True, kw_only=True):
    address: Address
    # Rises while the controller lives.
    beat: int
    job_id: str
    trainer: HostProcess
    activity: str
    warnings: list[str] = []
    replicas: list[ReplicaInfo] = []


# MERGED: How a run has spent its time, as its controllers saw it. Stored: add fields with defaults.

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
    # A replica lives on while there is no trainer.
    "stranded",
]
IDLE_PHASES: tuple[Phase, ...] = ("waiting",)
LOST_PHASES: tuple[Phase, ...] = ("restarting", "replaying", "stranded")


class GpuTime(Struct):
    """In GPU-seconds. The idle and the lost are parts of the used."""

    used: float = 0
    idle: float = 0
    lost: float = 0


class RecentLoad(Struct):
    """Recent seconds in which both halves were up. The older count for less."""

    seconds: float = 0
    training: float = 0
    # Summed over the replicas.
    present: float = 0
    generating: float = 0


class PendingWork(Struct, frozen=True):
    """What the next step depends on."""

    finished: int = 0
    running: int = 0
    # Since the oldest running task was given out.
    longest_s: float = 0
    loading: int = 0
    evaluations: int = 0


class Usage(Struct, kw_only=True):
    """Each incarnation goes on from its predecessor's last."""

    format: int = USAGE_FORMAT
    incarnation: int = 0
    # Unix times: of this reading, and of the last start, step or evaluation.
    time: float = 0
    progress_at: float = 0
    step: int = 0
    reward: float | None = None
    # Seconds. The replicas' are summed.
    trainer: dict[Phase, float] = {}
    replicas: dict[Phase, float] = {}
    gpu_time: GpuTime = field(default_factory=GpuTime)
    # At this moment.
    gpus: float = 0
    idle_gpus: float = 0
    recent: RecentLoad = field(default_factory=RecentLoad)
    backlog: PendingWork = PendingWork()
    # Of each replica that has ever held weights, its latest boot that did.
    boots: dict[int, str] = {}
