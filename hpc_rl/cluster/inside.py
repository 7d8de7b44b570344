"""What a process of a job can learn about itself, and the signals that warn it."""

import os
import signal
from typing import NamedTuple

import msgspec

# Preemption sends only TERM. The user signals come if the site or `sbatch.signal` asks for them.
NOTICES = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)
# The id by which the run knows the job, where Slurm gives the parts of one job ids of their own.
JOB_VARIABLE = "HPC_RL_JOB"
# Set for a replica that was forked: the place of the process that forked it.
PLACE_VARIABLE = "HPC_RL_PLACE"


class Place(NamedTuple):
    job_id: str
    # Differs between the starts of a requeued job, which keeps its id.
    launch: str
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    nodes: int = 1


def my_place() -> Place:
    if forker := os.environ.get(PLACE_VARIABLE):
        return msgspec.json.decode(forker, type=Place)
    from submitit import JobEnvironment

    job = JobEnvironment()
    job_id = os.environ.get(JOB_VARIABLE) or job.job_id
    start = os.environ.get("SUBMITIT_LOCAL_START") or os.environ.get("SLURM_RESTART_COUNT", "0")
    launch = f"{job_id}.{start}"
    return Place(job_id, launch, job.global_rank, job.num_tasks, job.local_rank, job.num_nodes)
