"""How a run has spent its time, as its controllers saw it. Stored: add fields with defaults."""

from typing import Literal

from msgspec import Struct, field

FORMAT = 1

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
IDLE: tuple[Phase, ...] = ("waiting",)
LOST: tuple[Phase, ...] = ("restarting", "replaying", "stranded")


class GpuTime(Struct):
    """In GPU-seconds. The idle and the lost are parts of the used."""

    used: float = 0
    idle: float = 0
    lost: float = 0


class Balance(Struct):
    """Recent seconds in which both halves were up. The older count for less."""

    seconds: float = 0
    training: float = 0
    # Summed over the replicas.
    present: float = 0
    generating: float = 0


class Backlog(Struct, frozen=True):
    """What the next step depends on."""

    finished: int = 0
    running: int = 0
    # Since the oldest running task was given out.
    longest_s: float = 0
    loading: int = 0
    evaluations: int = 0


class Usage(Struct, kw_only=True):
    """Each incarnation goes on from its predecessor's last."""

    format: int = FORMAT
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
    recent: Balance = field(default_factory=Balance)
    backlog: Backlog = Backlog()
    # Of each replica that has ever held weights, its latest boot that did.
    boots: dict[int, str] = {}
