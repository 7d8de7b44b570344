"""The process that sends a run's metrics to Weights & Biases. Its failure costs the run nothing."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec

from hpc_rl.errors import BadInput
from hpc_rl.host.children import Child
from hpc_rl.rundir.layout import RunDir
from hpc_rl.spec.job import Job

_FLUSH_SECONDS = 20


def check_wandb() -> None:
    # A folder named wandb in the working directory passes for a package with no origin.
    if not ((found := find_spec("wandb")) and found.origin):
        raise BadInput("Weights & Biases is not installed. Install it with: pip install wandb")


@contextmanager
def wandb_process(run: RunDir, job: Job) -> Iterator[None]:
    """It sends what is left once its input is closed."""
    if not job.wandb:
        yield
        return
    command = [sys.executable, "-uPm", "hpc_rl.monitor.wandb_upload", str(run.path)]
    feed = Child(command, stdin=subprocess.PIPE)
    try:
        yield
        with suppress(subprocess.TimeoutExpired):
            feed.communicate(timeout=_FLUSH_SECONDS)
    finally:
        feed.stop()
