"""Running one of Slurm's commands."""

import subprocess

from hpc_rl.cluster.executor import SchedulerSilent
from hpc_rl.cluster.scripts import clean_environment


def ask(*command: str, limit: float = 60) -> str:
    """What it prints. Raises SchedulerSilent."""
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=limit,
            env=clean_environment(),
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SchedulerSilent(str(error)) from error
    if done.returncode:
        raise SchedulerSilent(done.stderr.strip())
    return done.stdout
