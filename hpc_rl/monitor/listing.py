"""Finding runs, and summarising many users' runs for `hpc-rl runs` and the exporter."""

import os
import socket
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from hpc_rl.cluster.executors import RUNNING, SchedulerUnavailable
from hpc_rl.cluster.reconcile import RunSnapshot
from hpc_rl.cluster.resources import gpu_counts, replica_count, served_gpus
from hpc_rl.cluster.slurm.queue import WholeQueue, run_of_job, runs_in_queue
from hpc_rl.errors import BadInput
from hpc_rl.fs.lines import last_lines
from hpc_rl.host.owner import OwnerCallFailed, as_owner, owners_name
from hpc_rl.monitor.formatting import one_line
from hpc_rl.monitor.status import RunState, RunStatus, is_fresh, status_of, step_seconds
from hpc_rl.rundir.heartbeat import Usage
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import State, served_name

READ_TIMEOUT_SECONDS = 20

# A count too large for a float would fail the whole Prometheus scrape.
_Count = Annotated[int, Meta(ge=0, le=2**53)]


class RunSummary(Struct, frozen=True, kw_only=True):
    """One run's line in `hpc-rl runs`."""

    path: str = ""
    user: str = ""
    name: str = ""
    state: RunState | Literal["unreadable"]
    reason: str
    warnings: list[str] = []
    advice: str = ""
    step: _Count = 0
    steps: _Count = 0
    reward: float | None = None
    eval_reward: float | None = None
    eval_failed: _Count | None = None
    step_s: float | None = None
    time_left: float | None = None
    # While it runs: seconds since its last start, step or evaluation.
    quiet_s: float | None = None
    restarts: _Count = 0
    replicas: _Count = 0
    replicas_wanted: _Count = 0
    # At this moment.
    gpus: float = 0
    idle_gpus: float = 0
    # Over its life. The idle and the lost are parts of the used.
    gpu_hours: float = 0
    idle_gpu_hours: float = 0
    lost_gpu_hours: float = 0


class RunListing:
    """Summaries of many runs. Slurm is asked once for all, and no damaged run hides another."""

    def __init__(self, roots: Sequence[Path], depth: int, queued: bool) -> None:
        search = RunSearch(roots, depth)
        self.errors, paths = search.errors, set(search.runs)
        try:
            paths.update(map(_real_path, runs_in_queue() if queued else ()))
        except SchedulerUnavailable as error:
            self.errors.append(f"Slurm did not answer: {error}")
        self._queue: WholeQueue | None = None
        self._has_asked = False
        self.runs = {path: self._read(RunDir(path)) for path in sorted(paths)}

    def _read(self, run: RunDir) -> RunSummary:
        try:
            while not (found := self._try_reading(run)):
                self._ask_slurm()
        except OwnerCallFailed as error:
            found = RunSummary(state="unreadable", reason=str(error))
        name, user = one_line(found.name or run.path.name)[:100], owners_name(run.state_folder)
        return replace(found, path=one_line(run.path), user=user, name=name)

    def _try_reading(self, run: RunDir) -> RunSummary | None:
        """None if the run needs Slurm's queue, which has not been read yet."""

        def read() -> list[RunSummary]:
            state = RunDir.open(run.path).state.read()
            is_queued = state.job.cluster.executor == "slurm" and not state.ending
            return [] if is_queued and not self._has_asked else [_summary(run, self._queue)]

        return next(
            iter(as_owner(run.state_folder, read, list[RunSummary], READ_TIMEOUT_SECONDS)), None
        )

    def _ask_slurm(self) -> None:
        self._has_asked = True
        try:
            self._queue = WholeQueue()
        except SchedulerUnavailable as error:
            self.errors.append(f"Slurm did not answer, so states may be out of date: {error}")


def _real_path(path: Path) -> Path:
    """If its links can't be followed, it is found unreadable later."""
    try:
        return Path(os.path.realpath(path))
    except (OSError, RecursionError):
        return path


def _summary(run: RunDir, queue: WholeQueue | None) -> RunSummary:
    state, usage = run.state.read(), run.usage.resolve() or Usage()
    status = status_of(run, _snapshot(run, state, usage, queue))
    is_metered = bool(status.trainer) and is_fresh(usage, state)
    gpus, idle_gpus = (
        (usage.gpus, usage.idle_gpus) if is_metered else _gpus_without_controller(state, status)
    )
    evaluation = status.evaluation or {}
    return RunSummary(
        name=status.name,
        state=status.state,
        reason=status.reason,
        warnings=status.warnings,
        advice=status.advice,
        step=status.step,
        steps=status.steps,
        reward=status.reward,
        eval_reward=evaluation.get("reward"),
        eval_failed=evaluation.get("failed"),
        step_s=step_seconds(last_lines(run.metrics)) or None,
        time_left=status.time_left,
        quiet_s=max(0, time.time() - usage.progress_at) if status.trainer and usage.time else None,
        restarts=max(0, usage.incarnation - 1),
        replicas=len(status.replicas),
        replicas_wanted=replica_count(state.job),
        gpus=gpus,
        idle_gpus=idle_gpus,
        gpu_hours=usage.gpu_time.used / 3600,
        idle_gpu_hours=usage.gpu_time.idle / 3600,
        lost_gpu_hours=usage.gpu_time.lost / 3600,
    )


def _snapshot(
    run: RunDir, state: State, usage: Usage, queue: WholeQueue | None
) -> RunSnapshot | None:
    """None where the scheduler has to be asked what became of this run's jobs."""
    if state.ending:
        return RunSnapshot(state, {})
    if state.job.cluster.executor == "slurm":
        seen = queue.jobs_of(run, state) if queue else {}
        return RunSnapshot(state, seen) if not queue or seen.keys() >= state.jobs.keys() else None
    is_elsewhere = state.origin.host != socket.gethostname()
    return RunSnapshot(state, {}) if is_elsewhere and is_fresh(usage, state) else None


def _gpus_without_controller(state: State, status: RunStatus) -> tuple[float, float]:
    """The GPUs held, and those of them that are idle: the replicas can only wait."""
    each, running = gpu_counts(state), [job for job in status.jobs if job.state == RUNNING]
    slots = [state.jobs[job.id] for job in running if job.id in state.jobs]
    idle = each.replica * sum(len(slot.replicas) for slot in slots)
    idle += sum(served_gpus(state, slot.role) for slot in slots if served_name(slot.role))
    return idle + each.trainer * any(job.role == "trainer" for job in running), idle


def open_run(name: Path) -> RunDir:
    """A run directory, or the id of one of a run's Slurm jobs."""
    if os.path.exists(name) or not str(name).replace("_", "").replace("+", "").isdecimal():
        return RunDir.open(name)
    if not (path := run_of_job(str(name))):
        raise BadInput(
            f"There is no folder {name}, and Slurm knows no job {name} from hpc-rl. It forgets an "
            "ended job after a few minutes: give the run directory."
        )
    return RunDir.open(path)


def open_runs(names: Iterable[Path]) -> list[RunDir]:
    """Each run once, in the order given."""
    return list({os.path.realpath(run.path): run for run in map(open_run, names)}.values())


class RunSearch:
    """The runs under some folders. It skips links, hidden folders and a run's own folders."""

    def __init__(self, roots: Iterable[Path], depth: int) -> None:
        self.runs: list[Path] = []
        # Each of these may have hidden runs.
        self.errors: list[str] = []
        for root in roots:
            self._visit(Path(os.path.realpath(root)), depth)

    def _visit(self, folder: Path, depth: int) -> None:
        try:
            with os.scandir(folder) as entries:
                inside = {each.name for each in entries if each.is_dir(follow_symlinks=False)}
        except OSError as error:
            self.errors.append(f"{folder} can't be searched: {error.strerror}.")
            return
        run = RunDir(folder)
        # Any two will do, so that a run that has lost a part is shown as damaged.
        if len(inside & {run.journal.name, run.inputs.name, run.state_folder.name}) > 1:
            self.runs.append(folder)
            # It may only look like one, and hold many.
            inside -= {*run.own_names(), run.wandb.name}
        if depth:
            for name in sorted(name for name in inside if not name.startswith(".")):
                self._visit(folder / name, depth - 1)
