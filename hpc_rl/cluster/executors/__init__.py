"""The interface of an executor, which runs jobs. Slurm's executors are in `cluster/slurm/`."""

import logging
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple, Protocol

from hpc_rl.rundir.state import Role, Slot, State

log = logging.getLogger(__name__)

_SLOW_SECONDS = 5

# The state that every executor shows for a running job.
RUNNING = "RUNNING"
# The phases of a job that has not ended. One that is "ending" needs no cancel.
ACTIVE_PHASES = ("queued", "held", "running")
LIVE_PHASES = (*ACTIVE_PHASES, "ending")
# "stopped" is an end that was not the job's fault. "unknown" means that the scheduler forgot it.
JobPhase = Literal[
    "queued", "held", "running", "ending", "cancelled", "stopped", "failed", "unknown"
]


class JobStatus(NamedTuple):
    """What the scheduler says of one job."""

    slot: Slot
    phase: JobPhase
    # In the scheduler's own words.
    state: str = "PENDING"
    reason: str = ""
    # Seconds until its time limit.
    time_left: float | None = None
    # Where it runs or ran, as Slurm writes a list of hosts.
    nodes: str = ""
    # Seconds for which it has run since it last started.
    time_used: float | None = None
    # Its processes are frozen. Its phase is then "queued".
    suspended: bool = False


class JobRequest(NamedTuple):
    """A job to submit: the trainer's, or an array of replicas' jobs."""

    role: Role
    indices: tuple[int, ...] = (0,)
    # A person is starting the run, so their hold, begin and dependency options apply.
    by_hand: bool = False
    # Start once any of these has started.
    after_start: tuple[str, ...] = ()
    after_end: str | None = None
    delay: float = 0
    # Nodes to exclude, besides those that the user excludes.
    avoid: tuple[str, ...] = ()
    # Above 0 for a larger job, which is to take over from the trainer's.
    least_nodes: int = 0


class SchedulerUnavailable(Exception):
    """The scheduler did not answer, which says nothing about the jobs."""


class SubmissionUnconfirmed(SchedulerUnavailable):
    """The scheduler did not answer a submission, and may have queued the job."""


class RunOnOtherHost(SchedulerUnavailable):
    """The run's processes are on another host, and can only be seen from there."""


class JobRefused(Exception):
    """The scheduler would not take a job."""


class JobLimitReached(JobRefused):
    """The scheduler takes no more jobs until some have left its queue."""


class QueueFull(JobLimitReached):
    """The whole cluster's job limit is reached. It counts a job for minutes after its end."""


class Executor(Protocol):
    """A way to run jobs: Slurm's queue, an allocation that the user holds, or this machine."""

    # Whether jobs can wait for one another.
    queues: bool
    # The seconds that a run should leave between two queries.
    poll_seconds: float

    def script(self, state: State, request: JobRequest) -> str: ...

    def submit(self, state: State, request: JobRequest) -> dict[str, Slot]: ...

    def job_statuses(self, state: State) -> dict[str, JobStatus]:
        """Every job in `state.jobs`, and any other that has the run's name."""

    def cancel(self, ids: Collection[str]) -> None: ...

    def avoid_bad_nodes(self, state: State, jobs: dict[str, JobStatus]) -> None:
        """Make those of the jobs that have not started exclude `state.bad_nodes`."""
        return

    def is_being_cancelled(self, job_id: str) -> bool:
        """Whether the signal that this job has just received is a cancel."""
        return False

    def has_restarted(self, job_id: str, launch: str) -> bool:
        """Whether the job was requeued since the start that `Placement.launch` names."""
        return False


@contextmanager
def warn_if_slow(text: str) -> Iterator[None]:
    """Logs the text if the block takes more than a few seconds."""
    timer = threading.Timer(_SLOW_SECONDS, log.warning, ["%s", text])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
