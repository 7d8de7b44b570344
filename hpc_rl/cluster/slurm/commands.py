"""Running one of Slurm's commands."""

import logging
import os
import re
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hpc_rl.cluster.executors.base import SchedulerUnavailable
from hpc_rl.cluster.scripts import clean_environment

log = logging.getLogger(__name__)

_SLOW_SECONDS = 5


def run_command(program: str, *arguments: str, cluster: str = "", limit: float = 60) -> str:
    """What it prints. Without `cluster` it goes to the default one. Raises SchedulerSilent."""
    command = [program, *([f"--clusters={cluster}"] if cluster else []), *arguments]
    try:
        with warn_if_slow(f"Waiting for Slurm to answer {program}."):
            done = subprocess.run(
                command,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=limit,
                env=clean_environment(),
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


@contextmanager
def warn_if_slow(text: str) -> Iterator[None]:
    """Logs the text if the block takes more than a few seconds."""
    timer = threading.Timer(_SLOW_SECONDS, log.warning, ["%s", text])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
