"""A trainer in the user's own process, for loops of their own."""

import os
import secrets
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from types import TracebackType
from typing import Self

from hpc_rl.cluster.job_env import Placement
from hpc_rl.cluster.resources import trainer_ranks
from hpc_rl.errors import BadInput, RunError
from hpc_rl.launch import lifecycle
from hpc_rl.roles import trainer
from hpc_rl.roles.process_setup import apply_run_settings
from hpc_rl.rollout.protocol.wire import Disconnected
from hpc_rl.rundir.state import Ending
from hpc_rl.spec.job import Job
from hpc_rl.stats import MetricValues


class Trainer:
    """A single-rank trainer in the user's own process. It continues an unfinished run.

    The replicas run on the job's executor.
    `callbacks` are added to the job's, and may be classes, instances or functions.
    """

    def __init__(self, job: Job, callbacks: Iterable[object] = ()) -> None:
        if trainer_ranks(lifecycle.with_run_executor(job, "local")) > 1:
            raise BadInput("A Trainer is one rank, but trainer.sbatch asks for more. Use submit.")
        self.run = lifecycle.start(job, "local", attached=True)
        state = self.run.state.read()
        if state.ending:
            raise BadInput(f"{self.run.path} is complete. Raise trainer.steps to go on.")
        apply_run_settings(state)
        self._term = state.term
        place = Placement(f"attached-{os.getpid()}", secrets.token_hex(4))
        self._controller = trainer.start_controller(self.run, place)
        self._joined = ExitStack()
        try:
            hooks = [*job.callbacks, *callbacks]
            joining = trainer.joined(self.run, state, place, self._controller, hooks)
            self._loop = self._joined.enter_context(joining)
        except BaseException:
            self._release()
            raise
        self.learner = self._loop.learner
        self.metrics = self._loop.metrics
        self.replicas = self._loop.replicas

    @property
    def done(self) -> bool:
        return self._loop.done

    def step(self, timeout: float | None = None) -> MetricValues | None:
        """Train one step. Returns None, with no update, if no batch comes or the run is done."""
        try:
            return self._loop.step(timeout)
        except Disconnected as error:
            ending = self.run.state.read().ending
            raise RunError(
                ending.reason if ending else f"The controller has gone: {error}"
            ) from None

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the weights and the optimizer's state to a new folder."""
        self._loop.save(folder)

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Take the weights and the optimizer's state from `save` or a checkpoint."""
        self._loop.load(folder)

    def stop(self) -> None:
        """Checkpoint, and release the replicas. Safe to call twice."""
        if self._controller.returncode is not None:
            return
        try:
            self._loop.stop()
            self._joined.close()
            trainer.wait_for(self._controller)
        except Disconnected:
            pass
        finally:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if kind is None:
            self.stop()
        else:
            # The learner may be in mid-step, so nothing is saved. The journal has the steps.
            self._release()

    def _release(self) -> None:
        self._controller.stop()
        with suppress(Disconnected):
            self._joined.close()
        ending = Ending("interrupted", "The program that trained it has stopped.")
        lifecycle.stop(self.run, ending, self._term)
