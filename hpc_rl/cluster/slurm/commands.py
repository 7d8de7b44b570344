"""Running Slurm's commands, and reading Slurm's environment variables."""

import os
import re
import shutil
import subprocess

from hpc_rl.cluster.executors import SchedulerUnavailable, warn_if_slow

_PREFIXES = ("SLURM_", "SLURMD_", "SBATCH_", "SRUN_", "SQUEUE_", "SCANCEL_", "SACCT_")
# These say how to reach Slurm and whom to bill, not what shape a job has.
_KEPT = {
    "SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT",
    "SBATCH_ACCOUNT", "SBATCH_QOS", "SBATCH_PARTITION", "SBATCH_RESERVATION",
}  # fmt: skip


def run_command(program: str, *arguments: str, cluster: str = "", limit: float = 60) -> str:
    """What the command prints. Raises SchedulerUnavailable. No `cluster` means the default one."""
    command = [program, *([f"--clusters={cluster}"] if cluster else []), *arguments]
    try:
        with warn_if_slow(f"Waiting for Slurm to answer {program}."):
            done = subprocess.run(
                command,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=limit,
                env=environment_without_job(),
            )
    except subprocess.TimeoutExpired as error:
        raise SchedulerUnavailable(f"{program} timed out after {limit:g} s.") from error
    except OSError as error:
        raise SchedulerUnavailable(str(error)) from error
    if done.returncode:
        raise SchedulerUnavailable(done.stderr.strip())
    # Some releases print this line in spite of --noheader.
    return (
        re.sub(r"^CLUSTER: .*\n", "", done.stdout, flags=re.MULTILINE) if cluster else done.stdout
    )


def cluster_from_environment() -> str:
    """The cluster that the user's own sbatch would go to. Empty for the default one."""
    return os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS", "")


def is_installed() -> bool:
    return bool(shutil.which("sbatch"))


def enclosing_job() -> str:
    """The id of the Slurm job that this process runs in. Empty if there is none."""
    return os.environ.get("SLURM_JOB_ID", "")


def enclosing_step() -> str:
    """As in 123.0. Empty outside of a step."""
    step = os.environ.get("SLURM_STEP_ID")
    return f"{enclosing_job()}.{step}" if step else ""


def is_on_jobs_only_node() -> bool:
    return os.environ.get("SLURM_JOB_NUM_NODES") == "1" and bool(node_name())


def restart_count() -> str:
    """How often the enclosing job has been requeued."""
    return os.environ.get("SLURM_RESTART_COUNT", "0")


def environment_without_job() -> dict[str, str]:
    """This process's environment, without the variables that would shape a new job or command."""
    dropped = {name for name in os.environ if name.startswith(_PREFIXES)} - _KEPT
    if enclosing_job():
        # Many sites give each job a temporary folder, and remove it with the job.
        dropped.add("TMPDIR")
    return {name: value for name, value in os.environ.items() if name not in dropped}


def array_id(job_id: str) -> str:
    """The id that all tasks of an array share. Any other job's is its own."""
    return job_id.partition("_")[0]


def parse_duration(text: str) -> float | None:
    """Seconds, from [days-][hours:]minutes:seconds. None for UNLIMITED and the like."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)
    if not match:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def node_name() -> str:
    """Slurm's name for this host. Empty outside a job."""
    return os.environ.get("SLURMD_NODENAME", "")
