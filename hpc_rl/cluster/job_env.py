"""A job's environment on every executor: its name, variables, set-up lines and log."""

import os
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import msgspec

from hpc_rl.cluster.slurm import commands as slurm
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import ExitReason, Role, State, roles_of

# Preemption sends only TERM. The user signals come if the site or `sbatch.signal` asks for them.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)
# The id by which the run knows the job. Slurm gives its parts and steps ids of their own.
JOB_VARIABLE = "HPC_RL_JOB"
# Set for a replica that was forked: the placement of the process that forked it.
PLACEMENT_VARIABLE = "HPC_RL_PLACE"
# For a job that may not see squeue: the Unix time of its start, and the time that it then had left.
TIME_VARIABLE = "HPC_RL_TIME_LEFT"
# Set by the job or launcher that this process runs in. A new job must not inherit them.
_INHERITED_PREFIXES = ("SUBMITIT_", "OMPI_COMM_", "PMI_", "PMIX_", "TORCHELASTIC_")
_INHERITED = {
    "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT",
    "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL",
    JOB_VARIABLE, PLACEMENT_VARIABLE, TIME_VARIABLE,
}  # fmt: skip


class Placement(NamedTuple):
    """A process's place in its job: the job's id, and the process's rank in it."""

    job_id: str
    # Differs between the starts of a requeued job, which keeps its id.
    launch: str
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    nodes: int = 1


def current_placement() -> Placement:
    if inherited := os.environ.get(PLACEMENT_VARIABLE):
        return msgspec.json.decode(inherited, type=Placement)
    from submitit import JobEnvironment

    job = JobEnvironment()
    job_id = os.environ.get(JOB_VARIABLE) or job.job_id
    start = os.environ.get("SUBMITIT_LOCAL_START") or slurm.restart_count()
    launch = f"{job_id}.{start}"
    return Placement(job_id, launch, job.global_rank, job.num_tasks, job.local_rank, job.num_nodes)


def in_a_job() -> bool:
    """Whether this process is in one of hpc-rl's jobs, rather than just any Slurm job."""
    return JOB_VARIABLE in os.environ


def time_left() -> float | None:
    began, _, left = os.environ.get(TIME_VARIABLE, "").partition(" ")
    seconds = slurm.parse_duration(left)
    return None if seconds is None else int(began) + seconds - time.time()


def visible_gpus() -> list[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        visible = ",".join(
            subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
        )
    names = (visible or "").split(",")
    return [name for name in names if name.isdecimal() or name.startswith(("GPU-", "MIG-"))]


def job_name(state: State, role: Role) -> str:
    return f"{state.label}-{role}"


def roles_by_job_name(state: State) -> dict[str, Role]:
    return {job_name(state, role): role for role in roles_of(state.job)}


def setup_lines(state: State) -> list[str]:
    cluster = state.job.cluster
    exports = {name: value for name, value in cluster.env.items() if value is not None}
    return [
        f"cd {shlex.quote(state.origin.workdir)}",
        *(f"export {name}={shlex.quote(value)}" for name, value in exports.items()),
        *cluster.setup,
    ]


def role_arguments(run: RunDir, name: str) -> list[str]:
    """Python's arguments for a role. A replica's index has to be appended."""
    # -P, so that a random.py in the working directory can't stand in for a library.
    return ["-uPm", "hpc_rl.roles.main", name, str(run.path)]


def clean_environment() -> dict[str, str]:
    """The environment for a new job."""
    return {
        name: value
        for name, value in slurm.environment_without_job().items()
        if name not in _INHERITED and not name.startswith(_INHERITED_PREFIXES)
    }


def log_file(run: RunDir, role: Role, job_id: str, rank: int | str = 0) -> Path:
    """Named as submitit names them."""
    return run.logs(role) / f"{job_id}_{rank}_log.out"


def log_tail(path: Path) -> str:
    try:
        with path.open("rb") as log:
            log.seek(max(0, path.stat().st_size - 2000))
            return log.read().decode(errors="replace")
    except OSError:
        return ""


def crash_from_log(path: Path) -> ExitReason:
    """The exit reason of a process that recorded none."""
    guess, tail = "It gave no reason: it may have been killed, or out of memory.", log_tail(path)
    return ExitReason("crash", f"{guess} {path} ends:\n{tail}" if tail.strip() else guess)
