"""The parts of a job's script, environment and log that all executors share."""

import shlex
from pathlib import Path

from hpc_rl.cluster.job_env import JOB_VARIABLE, PLACEMENT_VARIABLE, TIME_VARIABLE
from hpc_rl.cluster.slurm.commands import environment_without_job
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import ExitReason, Role, State

_ENTRY = "hpc_rl.roles.main"

# Set by the job or launcher that this process runs in. A new job must not inherit them.
_INHERITED_PREFIXES = ("SUBMITIT_", "OMPI_COMM_", "PMI_", "PMIX_", "TORCHELASTIC_")
_INHERITED = {
    "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT",
    "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "DS_ACCELERATOR",
    JOB_VARIABLE, PLACEMENT_VARIABLE, TIME_VARIABLE,
}  # fmt: skip


def job_name(state: State, role: Role) -> str:
    return f"{state.label}-{role}"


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
    return ["-uPm", _ENTRY, name, str(run.path)]


def clean_environment() -> dict[str, str]:
    """The environment for a new job."""
    return {
        name: value
        for name, value in environment_without_job().items()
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
