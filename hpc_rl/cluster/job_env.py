"""What a process of a job can learn about itself, and the signals that warn it."""

import os
import re
import signal
import time
from typing import NamedTuple

import msgspec

# Preemption sends only TERM. The user signals come if the site or `sbatch.signal` asks for them.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)
# The id by which the run knows the job. Slurm gives its parts and steps ids of their own.
JOB_VARIABLE = "HPC_RL_JOB"
# Set for a replica that was forked: the place of the process that forked it.
PLACEMENT_VARIABLE = "HPC_RL_PLACE"
# For a job that may not see squeue: the Unix time of its start, and the time that it then had left.
TIME_VARIABLE = "HPC_RL_TIME_LEFT"


class Placement(NamedTuple):
    job_id: str
    # Differs between the starts of a requeued job, which keeps its id.
    launch: str
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    nodes: int = 1


def current_placement() -> Placement:
    if forker := os.environ.get(PLACEMENT_VARIABLE):
        return msgspec.json.decode(forker, type=Placement)
    from submitit import JobEnvironment

    job = JobEnvironment()
    job_id = os.environ.get(JOB_VARIABLE) or job.job_id
    start = os.environ.get("SUBMITIT_LOCAL_START") or os.environ.get("SLURM_RESTART_COUNT", "0")
    launch = f"{job_id}.{start}"
    return Placement(job_id, launch, job.global_rank, job.num_tasks, job.local_rank, job.num_nodes)


def in_a_job() -> bool:
    """Of hpc-rl's, and not just any of Slurm's."""
    return JOB_VARIABLE in os.environ


def time_left() -> float | None:
    began, _, left = os.environ.get(TIME_VARIABLE, "").partition(" ")
    seconds = parse_duration(left)
    return None if seconds is None else int(began) + seconds - time.time()


def parse_duration(text: str) -> float | None:
    """Of [days-][hours:]minutes:seconds. None for UNLIMITED and the like."""
    match = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)
    if not match:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
