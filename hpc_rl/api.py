"""The Python API for runs: `submit` and `Run`."""

import os
from collections.abc import Sequence

from hpc_rl.launch import lifecycle
from hpc_rl.monitor.follow import follow_run
from hpc_rl.monitor.status import RunStatus, status_of
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import Ending
from hpc_rl.spec.job import Job
from hpc_rl.spec.overrides import override


class Run:
    """A run directory. Its methods do what the commands of the same names do."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._run = RunDir.open(path)
        self.path = self._run.path

    def status(self) -> RunStatus:
        return status_of(self._run)

    def wait(self) -> RunStatus:
        for _ in follow_run(self._to_steer()):
            pass
        return self.status()

    def cancel(self) -> None:
        lifecycle.stop(self._to_steer(), Ending("cancelled", "It was cancelled from Python."))

    def resume(self, overrides: Sequence[str] = (), *, accept_changes: bool = False) -> None:
        run = self._to_steer()
        job = override(run.state.read().job, overrides)
        lifecycle.resume(run, job, accept_changes=accept_changes)

    def scale(self, replicas: int) -> None:
        lifecycle.scale(self._to_steer(), replicas)

    def _to_steer(self) -> RunDir:
        return RunDir.open_to_modify(self.path)


def submit(job: Job) -> Run:
    """Start the job, or go on with the run in its directory. Raises BadInput."""
    return Run(lifecycle.start(job).path)
