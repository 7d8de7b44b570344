"""The Python API for runs: `submit` and `Run`."""

import os
from collections.abc import Sequence
from typing import Any, Literal

from hpc_rl.fs.lines import Line, every_line
from hpc_rl.launch import lifecycle
from hpc_rl.launch.fork import fork
from hpc_rl.monitor.follow import follow_run
from hpc_rl.monitor.samples.prompts import PromptHistories
from hpc_rl.monitor.samples.rollouts import RolloutFilter, Rollouts
from hpc_rl.monitor.status import RunStatus, status_of
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import Ending
from hpc_rl.spec.job import Job
from hpc_rl.spec.load import JobSource, load_job
from hpc_rl.spec.overrides import override


class Run:
    """A run directory. Its methods do what the commands of the same names do."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._run = RunDir.open(path)
        self.path = self._run.path

    def status(self) -> RunStatus:
        return status_of(self._run)

    def metrics(self) -> list[Line]:
        """The lines of metrics.jsonl. `pandas.DataFrame` takes these lists as they are."""
        return list(every_line(self._run.metrics))

    def evaluations(self) -> list[Line]:
        return list(every_line(self._run.evaluations))

    def rollouts(
        self,
        *,
        eval: bool = False,
        rejected: bool = False,
        step: int | None = None,
        row: int | None = None,
        dataset: str | None = None,
        min_reward: float | None = None,
        max_reward: float | None = None,
    ) -> list[dict[str, Any]]:
        wanted = RolloutFilter(eval, rejected, step, row, dataset, min_reward, max_reward)
        return list(Rollouts(self._run, wanted))

    def prompts(self, *, eval: bool = False, dataset: str | None = None) -> list[dict[str, Any]]:
        return list(PromptHistories(self._run, is_eval=eval, dataset=dataset).by_row())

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

    def fork(
        self,
        path: str | os.PathLike[str],
        overrides: Sequence[str] = (),
        *,
        step: int | None = None,
        accept_changes: bool = False,
    ) -> "Run":
        return Run(
            fork(self._to_steer(), path, step, overrides, accept_changes=accept_changes).path
        )

    def scale(self, replicas: int | Literal["auto"]) -> None:
        lifecycle.scale(self._to_steer(), replicas)

    def _to_steer(self) -> RunDir:
        return RunDir.open_to_modify(self.path)


def submit(job: Job | JobSource) -> Run:
    """Start the job, or go on with the run in its directory. Raises BadInput."""
    return Run(lifecycle.start(job if isinstance(job, Job) else load_job(job)).path)
