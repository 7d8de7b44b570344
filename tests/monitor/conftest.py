"""Folders of run directories in known states."""

import os
import tempfile
import time
from pathlib import Path

import pytest

from hpc_rl.rundir.heartbeat import GpuTime, Usage
from tests.conftest import missing
from tests.monitor.tools import (
    HOUR,
    LOCAL,
    ODD,
    ended_run,
    live_run,
)
from tests.rundir.builders import make_run


@pytest.fixture
def root(tmp_path):
    live_run(tmp_path / "well", usage={"gpu_time": GpuTime(10 * HOUR, 2 * HOUR, HOUR), "gpus": 8})
    live_run(tmp_path / "idle", usage={"gpu_time": GpuTime(10 * HOUR, 6 * HOUR, 0), "gpus": 4})
    live_run(tmp_path / "stalled", usage={"progress_at": time.time() - 2 * HOUR})
    done = ended_run(tmp_path / "done")
    done.usage.publish(1, 0, Usage(gpu_time=GpuTime(5 * HOUR, 4 * HOUR, 0)))
    make_run(tmp_path / ODD, cluster=LOCAL)
    return tmp_path


@pytest.fixture
def public():
    """A folder that other users can reach, as pytest's own is not."""
    if os.geteuid() != 0:
        missing("acting for other users needs root")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)
