"""The training loop, for both families and on every rank."""

import os
import time
from collections import Counter
from itertools import groupby
from pathlib import Path

from hpc_rl.cluster.resources import replica_count
from hpc_rl.errors import BadInput
from hpc_rl.fs.atomic import listing
from hpc_rl.rollout.protocol.client import ControllerClient
from hpc_rl.rollout.protocol.requests import (
    Conclude,
    JoinReply,
    Outcome,
    RecordSums,
    ReplaceWeights,
    ReportStep,
    StepPlan,
    Stop,
)
from hpc_rl.rollout.schedule import takes_turns
from hpc_rl.rundir.layout import RunDir
from hpc_rl.spec.job import Job
from hpc_rl.stats import MetricValues
from hpc_rl.train.callbacks import Callbacks, Metrics, Replicas
from hpc_rl.train.checkpointer import Checkpointer
from hpc_rl.train.learner import Learner
from hpc_rl.train.publisher import Publisher
from hpc_rl.train.ranks import Ranks


class TrainingLoop:
    """Callbacks get this as `trainer`."""

    def __init__(
        self,
        run: RunDir,
        learner: Learner,
        ranks: Ranks,
        link: ControllerClient,
        briefing: JoinReply,
        callbacks: Callbacks,
        job: Job,
    ) -> None:
        self.run = run
        self.learner = learner
        self.metrics = Metrics(briefing.sums)
        self.replicas = Replicas(
            link, replica_count(job) - job.eval.replicas, self._announce_recreated
        )
        self.outcome: Outcome = "go on"
        self._link = link
        self._shares_gpus = takes_turns(job)
        self._evaluators = job.eval.replicas
        self._last_journalled = briefing.batched
        self._callbacks = callbacks
        self._weights = Publisher(run.weights, job, learner, ranks, link, briefing.batched)
        self._saver = Checkpointer(run.checkpoints, link, ranks)
        self._start(briefing)

    def train(self) -> None:
        """Until the run is complete, or this incarnation must stop."""
        while self.outcome == "go on":
            self.step()

    def step(self, timeout: float | None = None) -> MetricValues | None:
        """Train one step. Returns None, with no update, if no batch came."""
        began = time.perf_counter()
        groups = self._next_batch(timeout)
        if groups is None:
            return None
        received = time.perf_counter()
        figures = self.learner.update(groups)
        trained = time.perf_counter()
        self._weights.publish()
        published = time.perf_counter()
        figures |= {
            "step_s": published - began,
            "wait_s": received - began,
            "train_s": trained - received,
            "publish_s": published - trained,
        }
        self._obey(
            self._link.tell(ReportStep(self.learner.step, figures, self.learner.skip_reason))
        )
        return figures

    def save(self, folder: str | os.PathLike[str]) -> None:
        folder = Path(folder)
        if folder.is_file() or listing(folder):
            raise BadInput(f"{folder} is in the way, and is never overwritten. Name a new folder.")
        folder.mkdir(parents=True, exist_ok=True)
        self._saver.write(self.learner, folder)

    def load(self, folder: str | os.PathLike[str]) -> None:
        """The run's steps go on counting, from a checkpoint: no replay could lead here."""
        folder = Path(folder)
        while self.learner.step < self._last_journalled and self.step():
            pass
        step = self.learner.step
        self._saver.read(self.learner, folder)
        self.learner.step = step
        self._obey(self._link.tell(ReplaceWeights(step)))
        self._saver.wait()
        self._weights.publish()
        self._fire("on_checkpoint_loaded", path=folder)

    def stop(self) -> None:
        if self.outcome == "go on":
            self._obey(self._link.tell(Stop(self.learner.step)))

    def close(self) -> None:
        self._weights.close()
        self._saver.close()

    def _start(self, briefing: JoinReply) -> None:
        checkpoint = self._saver.restore(self.learner, briefing.checkpoints)
        self._weights.publish()
        self._fire("on_algorithm_init")
        if checkpoint:
            self._fire("on_checkpoint_loaded", path=checkpoint)
        self._obey(self._link.tell(ReportStep(self.learner.step, None)))

    def _next_batch(self, timeout: float | None) -> list[bytes] | None:
        deadline = None if timeout is None else time.monotonic() + timeout
        while self.outcome == "go on":
            reply = self._link.batch_for(self.learner.step + 1, deadline)
            if not isinstance(reply, StepPlan):
                return reply
            self._obey(reply)
            if deadline is not None and time.monotonic() >= deadline:
                break
        return None

    def _obey(self, verdict: StepPlan) -> None:
        self.outcome = verdict.outcome
        if verdict.figures:
            self._fire("on_step_end", figures=verdict.figures)
        if verdict.checkpoint:
            path = self._saver.checkpoint(self.learner, verdict.checkpoint)
            if self._callbacks.has("on_checkpoint"):
                self._saver.wait()
                self._fire("on_checkpoint", path=path)
        if verdict.outcome in ("stop", "completed"):
            self._saver.wait()
        for result in verdict.evaluated:
            self._fire("on_evaluation", step=result.step, figures=result.figures)
        self._announce_recreated(verdict.recreated)
        if self._shares_gpus:
            self.learner.release_memory()
        match verdict.outcome:
            case "go on" if verdict.republish:
                self._weights.publish(again=True)
                self._obey(self._link.tell(ReportStep(self.learner.step, None)))
            case "conclude":
                self._obey(self._link.tell(Conclude(self.learner.step)))
            case "completed":
                self._fire("on_run_end", path=self.run.final)
            case "stop":
                self._fire("on_preemption")

    def _announce_recreated(self, indices: list[int]) -> None:
        # A replica that came back twice is announced twice.
        untold = Counter(indices)
        while untold:
            for judges, alike in groupby(sorted(untold), lambda index: index < self._evaluators):
                self._fire("on_replicas_recreated", indices=list(alike), is_evaluation=judges)
            untold -= Counter(untold.keys())

    def _fire(self, hook: str, **details: object) -> None:
        if not self._callbacks.has(hook):
            return
        # It may change the weights.
        self.learner.await_readers()
        before = dict(self.metrics.sums)
        offered = {"trainer": self, "metrics": self.metrics, "step": self.learner.step}
        self._callbacks.fire(hook, **offered | details)
        if self.metrics.sums != before:
            self._link.tell(RecordSums(self.metrics.sums))
