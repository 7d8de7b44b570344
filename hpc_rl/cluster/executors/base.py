"""What the rest of hpc-rl knows of a scheduler."""

from collections.abc import Collection
from typing import Literal, NamedTuple, Protocol

from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import Role, Slot, State

LIVE_PHASES = ("queued", "held", "running", "ending")
# "stopped" is an end through no fault of the job's. "unknown" is one that the scheduler forgot.
JobPhase = Literal[
    "queued", "held", "running", "ending", "cancelled", "stopped", "failed", "unknown"
]


class JobStatus(NamedTuple):
    slot: Slot
    phase: JobPhase
    # In the scheduler's own words.
    state: str
    reason: str = ""
    # Seconds until its time limit.
    time_left: float | None = None
    # Where it runs or ran, as Slurm writes a list of hosts.
    nodes: str = ""
    # Seconds for which it has run since it last started.
    time_used: float | None = None


class JobRequest(NamedTuple):
    role: Role
    indices: tuple[int, ...] = (0,)
    # A person is starting the run, with hold, begin and dependency options that are to apply.
    by_hand: bool = False
    # Start once any of these has started.
    after_start: tuple[str, ...] = ()
    after_end: str | None = None
    delay: float = 0
    # Nodes to exclude, besides those that the user does.
    avoid: tuple[str, ...] = ()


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
    """The limit is the whole cluster's, and counts a job for minutes after it has ended."""


class Executor(Protocol):
    # Whether jobs can wait for one another.
    queues: bool
    # The least seconds between two questions that a run should put to it.
    pace: float

    def script(self, state: State, request: JobRequest) -> str: ...

    def submit(self, state: State, request: JobRequest) -> dict[str, Slot]: ...

    def survey(self, state: State) -> dict[str, JobStatus]:
        """Every job in `state.jobs`, and any other that bears the run's name."""

    def cancel(self, ids: Collection[str]) -> None: ...

    def avoid_bad_nodes(self, state: State, ids: Collection[str]) -> None:
        """Bring what these queued jobs exclude into line with `state.bad_nodes`."""

    def is_being_cancelled(self, job_id: str) -> bool:
        """Asked from inside a job that has had a signal."""

    def has_restarted(self, job_id: str, launch: str) -> bool:
        """Whether the job was requeued since the start that `Place.launch` names."""


def executor_for(run: RunDir, state: State) -> Executor:
    if state.job.cluster.executor == "slurm":
        from hpc_rl.cluster.slurm.executor import SlurmExecutor

        return SlurmExecutor(run)
    if state.job.cluster.executor == "allocation":
        from hpc_rl.cluster.slurm.allocation import AllocationExecutor

        return AllocationExecutor(run)
    from hpc_rl.cluster.executors.local import LocalExecutor

    return LocalExecutor(run)
