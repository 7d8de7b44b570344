"""What a process inside a job can find out about that job."""

import os
import shutil
import signal
import subprocess
import time
from typing import NamedTuple

import msgspec

from hpc_rl.cluster.slurm.commands import array_id, parse_duration, restart_count
from hpc_rl.rundir.state import Role

# Preemption sends only TERM. The user signals come if the site or `sbatch.signal` asks for them.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)
# The id by which the run knows the job. Slurm gives its parts and steps ids of their own.
JOB_VARIABLE = "HPC_RL_JOB"
# Set for a replica that was forked: the placement of the process that forked it.
PLACEMENT_VARIABLE = "HPC_RL_PLACE"
# For a job that may not see squeue: the Unix time of its start, and the time that it then had left.
TIME_VARIABLE = "HPC_RL_TIME_LEFT"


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
    start = os.environ.get("SUBMITIT_LOCAL_START") or restart_count()
    launch = f"{job_id}.{start}"
    return Placement(job_id, launch, job.global_rank, job.num_tasks, job.local_rank, job.num_nodes)


def in_a_job() -> bool:
    """Whether this process is in one of hpc-rl's jobs, rather than just any Slurm job."""
    return JOB_VARIABLE in os.environ


def time_left() -> float | None:
    began, _, left = os.environ.get(TIME_VARIABLE, "").partition(" ")
    seconds = parse_duration(left)
    return None if seconds is None else int(began) + seconds - time.time()


def current_job() -> tuple[str, Role]:
    """The id and role of the Slurm job that this process is in. Only replicas form arrays."""
    job_id = os.environ[JOB_VARIABLE]
    return job_id, "trainer" if job_id == array_id(job_id) else "rollout"


def visible_gpus() -> list[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None and shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        visible = ",".join(
            subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
        )
    names = (visible or "").split(",")
    return [name for name in names if name.isdecimal() or name.startswith(("GPU-", "MIG-"))]
