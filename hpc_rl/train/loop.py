"""The training loop, for both families and on every rank."""

import math
import os
import time
from collections import Counter
from itertools import groupby
from pathlib import Path

from hpc_rl.cluster.resources import replica_count, takes_turns
from hpc_rl.rollout.protocol import requests
from hpc_rl.rollout.protocol.client import ControllerClient
from hpc_rl.rollout.protocol.requests import JoinReply, StepPlan, WaitResult
from hpc_rl.rundir.layout import RunDir
from hpc_rl.spec.job import Job
from hpc_rl.stats import MetricValues
from hpc_rl.train.batches import Batches
from hpc_rl.train.callbacks import Callbacks, Metrics, Replicas
from hpc_rl.train.checkpointer import Checkpointer
from hpc_rl.train.learner import Learner
from hpc_rl.train.publisher import Publisher
from hpc_rl.train.step_settings import StepSettings


class TrainingLoop:
    """Trains a run's steps. Callbacks receive this object as `trainer`.

    The constructor restores the newest checkpoint.
    """

    def __init__(
        self,
        run: RunDir,
        job: Job,
        learner: Learner,
        controller: ControllerClient,
        joined: JoinReply,
        settings: StepSettings,
        callbacks: Callbacks,
    ) -> None:
        self.run = run
        self.learner = learner
        self.metrics = Metrics(joined.sums)
        self.replicas = Replicas(
            controller, replica_count(job) - job.eval.replicas, self._announce_recreated
        )
        # Whether the run is complete, or this incarnation has stopped.
        self.done = False
        self._controller = controller
        self._settings = settings
        self._callbacks = callbacks
        self._shares_gpus = takes_turns(job)
        self._evaluators = job.eval.replicas
        self._last_journalled = joined.last_step
        self._batches = Batches(controller, learner.mesh.data, bool(job.rollout.max_staleness))
        self._publisher = Publisher(run.weights, job, learner, controller, joined.last_step)
        self._checkpoints = Checkpointer(run.checkpoints, learner, controller)

        checkpoint = self._checkpoints.restore(joined.checkpoints)
        self._publisher.publish()
        self._fire("on_algorithm_init")
        if checkpoint:
            self._fire("on_checkpoint_loaded", path=checkpoint)
        self._end_step(None)

    def step(self, timeout: float | None = None) -> MetricValues | None:
        """Get a batch, train on it, publish the weights, report, and save a checkpoint if due.

        Returns None, with no update, if no batch came.
        """
        began = time.perf_counter()
        if (groups := self._next_batch(timeout)) is None:
            return None
        received = time.perf_counter()
        self._settings.apply(self.learner)
        metrics = self.learner.update(groups)
        trained = time.perf_counter()
        self._publisher.publish()
        published = time.perf_counter()
        metrics |= self.learner.speed | {
            "step_s": published - began,
            "wait_s": received - began,
            "train_s": trained - received,
            "publish_s": published - trained,
        }
        self._end_step(metrics)
        return metrics

    def _end_step(self, metrics: MetricValues | None) -> None:
        # Before it answers, the controller starts the step's evaluation and export, if due.
        report = requests.ReportStep(self.learner.step, metrics, self.learner.skip_reason)
        plan = self._controller.ask(report, StepPlan)
        if plan.metrics:
            self._fire("on_step_end", figures=plan.metrics)
        if plan.checkpoint:
            self._save_checkpoint(plan.checkpoint)
        if self._shares_gpus:
            self.learner.release_memory()
        while plan.is_last and not self.done:
            self._handle(self._controller.ask(requests.Finish(self.learner.step), WaitResult))

    def save(self, folder: str | os.PathLike[str]) -> None:
        self._checkpoints.save_to(Path(folder))

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Keeps the step number, and saves a checkpoint: no replay could give these weights."""
        while self.learner.step < self._last_journalled and self.step():
            pass
        self._checkpoints.load_from(Path(folder))
        plan = self._controller.ask(requests.ReplaceWeights(self.learner.step), StepPlan)
        assert plan.checkpoint
        self._save_checkpoint(plan.checkpoint)
        self._checkpoints.wait()
        self._publisher.publish()
        self._fire("on_checkpoint_loaded", path=Path(folder))

    def stop(self) -> None:
        if not self.done:
            self._handle(self._controller.ask(requests.Stop(self.learner.step), WaitResult))

    def close(self) -> None:
        self._publisher.close()
        self._checkpoints.close()

    def _next_batch(self, timeout: float | None) -> list[bytes] | None:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        is_overdue = False
        while not self.done:
            left = None if timeout is None else max(0, deadline - time.monotonic())
            reply = self._batches.get(self.learner.step + 1, left)
            if not isinstance(reply, WaitResult):
                return reply
            self._handle(reply)
            if time.monotonic() >= deadline:
                # These are told before a batch that is ready, so ask once more.
                if is_overdue or not (reply.evaluated or reply.recreated):
                    break
                is_overdue = True
        return None

    def _handle(self, result: WaitResult) -> None:
        self.done = result.end is not None
        if result.checkpoint:
            self._save_checkpoint(result.checkpoint)
        if result.end:
            self._checkpoints.wait()
        for evaluation in result.evaluated:
            self._fire("on_evaluation", step=evaluation.step, figures=evaluation.metrics)
        self._announce_recreated(result.recreated)
        if result.republish:
            self._publisher.publish(again=True)
        if self._shares_gpus:
            self.learner.release_memory()
        if result.end == "completed":
            self._fire("on_run_end", path=self.run.final)
        elif result.end == "stopped":
            self._fire("on_preemption")

    def _save_checkpoint(self, name: str) -> None:
        path = self._checkpoints.save(name)
        if self._callbacks.has("on_checkpoint"):
            self._checkpoints.wait()
            self._fire("on_checkpoint", path=path)

    def _announce_recreated(self, indices: list[int]) -> None:
        # A replica that came back twice is announced twice.
        left = Counter(indices)
        while left:
            for evaluates, alike in groupby(sorted(left), lambda index: index < self._evaluators):
                self._fire("on_replicas_recreated", indices=list(alike), is_evaluation=evaluates)
            left -= Counter(left.keys())

    def _fire(self, hook: str, **details: object) -> None:
        before = dict(self.metrics.sums)
        offered = {"trainer": self, "metrics": self.metrics, "step": self.learner.step}
        self._callbacks.fire(hook, **offered | details)
        if self.metrics.sums != before:
            self._controller.tell(requests.RecordSums(self.metrics.sums))
