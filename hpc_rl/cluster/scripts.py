"""What a job's script and environment hold on every executor."""

import os
import shlex
from pathlib import Path

from hpc_rl.cluster.job_env import JOB_VARIABLE, PLACEMENT_VARIABLE, TIME_VARIABLE
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import ExitReason, Role, State

_ENTRY = "hpc_rl.roles.main"

# What the job or the launcher that we are in has set, and a new job must not take for its own.
_INHERITED_PREFIXES = (
    "SLURM_", "SLURMD_", "SBATCH_", "SRUN_", "SQUEUE_", "SCANCEL_", "SACCT_", "SUBMITIT_",
    "OMPI_COMM_", "PMI_", "PMIX_", "TORCHELASTIC_",
)  # fmt: skip
_INHERITED = {
    "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT",
    "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "DS_ACCELERATOR",
    JOB_VARIABLE, PLACEMENT_VARIABLE, TIME_VARIABLE,
}  # fmt: skip
# These say how to reach Slurm and whom to bill, not what shape a job has.
_KEPT = {
    "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT",
    "SBATCH_ACCOUNT", "SBATCH_QOS", "SBATCH_PARTITION", "SBATCH_RESERVATION",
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
    """Python's arguments. But for the trainer's, the index of a replica comes after them."""
    # -P, so that a random.py in the working directory can't stand in for a library.
    return ["-uPm", _ENTRY, name, str(run.path)]


def inherited_names() -> list[str]:
    names = [
        name
        for name in os.environ
        if name not in _KEPT and (name in _INHERITED or name.startswith(_INHERITED_PREFIXES))
    ]
    # Many sites give each job a temporary folder, and remove it with the job.
    return [*names, "TMPDIR"] if "SLURM_JOB_ID" in os.environ else names


def clean_environment() -> dict[str, str]:
    inherited = set(inherited_names())
    return {name: value for name, value in os.environ.items() if name not in inherited}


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
    """For a process that ended without a farewell, from its log."""
    guess, tail = "It gave no reason: it may have been killed, or out of memory.", log_tail(path)
    return ExitReason("crash", f"{guess} {path} ends:\n{tail}" if tail.strip() else guess)
