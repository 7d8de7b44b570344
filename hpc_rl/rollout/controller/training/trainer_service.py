"""The controller's answers to the trainer's requests. `train/loop.py` is the other side."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Literal

from msgspec.structs import replace

from hpc_rl.errors import RunError
from hpc_rl.rollout.controller.controller import Controller
from hpc_rl.rollout.controller.health import LogprobGapMonitor, SkippedSteps
from hpc_rl.rollout.controller.training import schedule
from hpc_rl.rollout.controller.training.checkpoints import Checkpoints
from hpc_rl.rollout.controller.training.evaluations import Evaluations
from hpc_rl.rollout.controller.training.gpu_turns import GpuTurns
from hpc_rl.rollout.controller.training.recorder import JournalRecorder
from hpc_rl.rollout.controller.training.task_scheduler import TaskScheduler
from hpc_rl.rollout.protocol import requests
from hpc_rl.rundir.heartbeat import Phase
from hpc_rl.rundir.journal import records
from hpc_rl.rundir.journal.records import FinishedTask
from hpc_rl.rundir.learning import learning_metrics
from hpc_rl.rundir.state import State
from hpc_rl.stats import MetricValues, metrics_of

StopReason = Literal[
    "notice",
    "cancelled",
    "time limit",
    "idle",
    "asked to",
    "the run has ended",
    "a larger job has started",
]
# A list is a step's batch.
Answer = requests.Reply | list[FinishedTask]


class TrainerService:
    """Handles the trainer's requests, and knows what the trainer is doing and if it must stop."""

    def __init__(
        self,
        state: State,
        controller: Controller,
        recorder: JournalRecorder,
        scheduler: TaskScheduler,
        evaluations: Evaluations,
        checkpoints: Checkpoints,
    ) -> None:
        # Why this incarnation must end before the run does.
        self.stop_reason: StopReason | None = None
        self.completed = False
        self.phase: Phase = "starting"
        # The phase in words, for `hpc-rl status`.
        self.activity = "starting"
        self.waited_until = 0.0
        self.logprob_gap = LogprobGapMonitor()
        self.skipped_steps = SkippedSteps(scheduler.window.max_staleness)
        self._state = state
        self._pool, self._dispatcher = controller.pool, controller.dispatcher
        self._weights, self._jobs = controller.weights, controller.jobs
        self._recorder = recorder
        self._journal, self._ledger = recorder.journal, recorder.journal.ledger
        self._scheduler = scheduler
        self._evaluations = evaluations
        self._checkpoints = checkpoints
        self._gpus = GpuTurns(state.job, controller, evaluations)
        self._step_began = time.monotonic()
        self._step_seconds = 0.0
        self._told_before_step = 0

    async def handle(self, request: requests.Request) -> Answer:
        """All that the answer rests on is durable by the time it is returned."""
        answer: Answer = requests.Accepted()
        match request:
            case requests.Restored(checkpoint, damaged):
                self._checkpoints.note_restored(checkpoint, damaged)
            case requests.GetBatch(step, timeout):
                answer = await self._get_batch(step, timeout)
            case requests.BeginPublish():
                answer = await self._begin_publish(request)
            case requests.SharePublished():
                self._check_finite(request)
                await self._weights.add_share(request)
            case requests.ReportStep(step, metrics, skip_reason):
                answer = await self._report_step(step, metrics, skip_reason)
            case requests.ShareSaved(checkpoint, ranks):
                await self._checkpoints.add_share(checkpoint, ranks, self._dispatcher)
                await self._jobs.record_own_progress()
            case requests.BackgroundFailure(error):
                raise OSError(error)
            case requests.Finish(step):
                answer = await self._finish(step)
            case requests.Stop(step):
                self.ask_to_stop("asked to")
                answer = await self._wait_result(step)
            case requests.ReplaceWeights(step):
                # Otherwise the old weights, still on their way, would be trusted again.
                await self._weights.wait_for_publication()
                self._journal.append(records.WeightsReplaced(step))
                self._recorder.event("weights_replaced", step=step)
                answer = requests.StepPlan(checkpoint=await self._begin_checkpoint(step))
            case requests.RecordSums(sums):
                self._journal.append(records.CallbackSums(sums))
            case requests.CallReplicas(function, kwargs, timeout):
                answer = await self._dispatcher.call_replicas(function, kwargs, timeout)
            case requests.WaitForReplicas(count, timeout):
                answer = await self._wait_for_replicas(count, timeout)
        await self._dispatcher.commit()
        return answer

    async def likely_batch(self, step: int) -> list[FinishedTask]:
        """What `step` is going to be trained on. Empty if the step before ends first."""

        def is_too_late() -> bool:
            return bool(self.stop_reason or self._ledger.trained >= step - 1)

        await self._dispatcher.wait_until(lambda: self._scheduler.reserve(step) or is_too_late())
        groups = self._scheduler.reserve(step)
        await self._dispatcher.commit()
        return groups

    def ask_to_stop(self, why: StopReason) -> None:
        if not self.stop_reason:
            self.stop_reason = why
            self._recorder.event("preempted" if why == "notice" else "stopping", reason=why)
            self._dispatcher.wake()

    def check_time_limit(self) -> None:
        if schedule.out_of_time(self._jobs.seconds_left(), self._step_seconds, self._ledger):
            self.ask_to_stop("time limit")

    async def _get_batch(self, step: int, timeout: float | None) -> Answer:
        def must_act() -> bool:
            return bool(self.stop_reason or self._weights.must_republish)

        def has_news() -> bool:
            return bool(self._pool.recreated or self._evaluations.results)

        def batch() -> list[FinishedTask] | None:
            return self._scheduler.batch_for(step) if self._gpus.may_train else None

        what = f"waiting for the rollouts of step {step}"
        await self._wait(what, lambda: must_act() or has_news() or batch(), timeout)
        # News goes before a batch only once, or a replica that keeps crashing could stop training.
        is_news_first = has_news() and self._told_before_step != step
        if must_act() or is_news_first or not (groups := batch()):
            if has_news():
                self._told_before_step = step
            return await self._wait_result(step - 1)
        self.activity = "waiting for the engines' memory"
        await self._gpus.give_to_trainer()
        self.phase = "replaying" if step <= self._ledger.trained else "training"
        self.activity, self._step_began = f"{self.phase} step {step}", time.monotonic()
        return groups

    async def _begin_publish(self, request: requests.BeginPublish) -> requests.PublishTarget:
        def needs_whole(form: records.Form) -> bool:
            return schedule.needs_whole_weights(request.version, form, self._state, self._ledger)

        if not (
            request.again or schedule.needs_weights(request.version, self._state, self._ledger)
        ):
            return requests.PublishTarget("", request.form)
        if request.again and (newest := self._pool.newest) and newest.version != request.version:
            # Supervised training has gone on since, so the trainer no longer has those weights.
            request = replace(request, again=False, form="whole")
        if request.form == "delta" and needs_whole("delta"):
            request = replace(request, form="whole")
        target = await self._weights.begin(request)
        # After a notice the checkpoint comes first. The resume then evaluates and exports.
        return replace(target, also_whole=not self.stop_reason and needs_whole(target.form))

    def _check_finite(self, share: requests.SharePublished) -> None:
        if share.probe and not all(map(math.isfinite, share.probe.logprobs)):
            cause = (
                f"Training diverged at step {share.version}. Lower trainer.lr, in a fork "
                "from an earlier step."
                if share.version
                else "The starting model has weights that are NaN or infinite. Use another copy."
            )
            raise RunError(f"The model's output is not finite. {cause}")

    async def _report_step(
        self, step: int, metrics: MetricValues | None, skip_reason: str
    ) -> requests.StepPlan:
        line = None
        if metrics is not None:
            self._step_seconds = time.monotonic() - self._step_began
            if step > self._ledger.trained:
                line = await self._record_step(step, metrics, skip_reason)
        if is_last := schedule.is_last(step, self._state, self._ledger):
            self._scheduler.stop_training()
        self.check_time_limit()
        await self._evaluate_and_export(step)
        is_due = (is_last or self._checkpoints.is_due(step)) and self._checkpoints.lacks(step)
        checkpoint = await self._begin_checkpoint(step) if is_due else None
        return requests.StepPlan(line, checkpoint, is_last)

    async def _record_step(
        self, step: int, metrics: MetricValues, skip_reason: str
    ) -> MetricValues:
        """Returns the step's line in metrics.jsonl."""
        ledger, has_filter = self._ledger, bool(self._state.job.rollout.filter)
        oldest = min(group.version for group in ledger.batches[step])
        revision = records.revision_at(step, ledger.changes)
        learning = learning_metrics(ledger.batches[step], ledger.untrained, has_filter=has_filter)
        reported = metrics_of(self._scheduler.take_stats())
        line = {
            "time": time.time(),
            **metrics,
            **{name: value for name, value in learning.items() if name not in metrics},
            **({"revision": revision} if revision else {}),
            "staleness_max": step - 1 - oldest,
            "journal_s": self._recorder.take_seconds(),
            **{f"rollout/{name}": value for name, value in reported.items()},
            "weights_bytes": self._weights.take_bytes_moved(),
            **metrics_of(self._pool.take_pauses()),
        }
        gap = metrics.get("logprob_gap")
        if gap is not None and self.logprob_gap.is_alarming(step, gap):
            self._recorder.event("logprob_gap_high", step=step, reason=self.logprob_gap.warning)
        self._recorder.record_result(records.Trained(step, line))
        if skip_reason:
            self._journal.append(records.UpdateSkipped(step, skip_reason))
            self._recorder.event("update_skipped", step=step, reason=skip_reason)
        await self._jobs.record_own_progress()
        # Replayed steps don't count, so that a resume after the fix gets past the skipped ones.
        if failure := self.skipped_steps.add(step, skip_reason):
            await self._dispatcher.commit()
            raise RunError(failure)
        return line

    async def _evaluate_and_export(self, step: int) -> bool:
        """Do what is due for the step's weights. A resume comes by here again.

        Returns False if it could not: the trainer must stop, or must first write whole weights.
        Unless it stops, that is so only where a step's reward has made it the last.
        """
        state, ledger = self._state, self._ledger
        evaluates = schedule.evaluation_due(step, state, ledger)
        exports = schedule.export_due(step, state.job.checkpoint)
        if not (evaluates or exports or schedule.is_last(step, state, ledger)):
            return True
        await self._dispatcher.wait_until(
            lambda: self.stop_reason or not self._weights.is_publishing
        )
        if self._weights.is_publishing:
            return False
        # There are none during a replay.
        if weights := self._pool.newest:
            if schedule.needs_whole_weights(step, weights.form, state, ledger):
                self._weights.want_whole()
                return False
            if evaluates:
                self._evaluations.open(weights, state.inputs.eval_items)
            if exports:
                await asyncio.to_thread(self._checkpoints.keep_export, weights)
        return True

    async def _finish(self, step: int) -> requests.WaitResult:
        def is_evaluated() -> bool:
            return not (self._evaluations.any_open or self._weights.must_republish)

        if await self._evaluate_and_export(step):
            await self._wait(
                "evaluating",
                lambda: self.stop_reason or self._weights.must_republish or is_evaluated(),
            )
            if is_evaluated():
                assert self._pool.newest
                await asyncio.to_thread(self._checkpoints.keep_final, self._pool.newest)
                self.completed = True
        return await self._wait_result(step)

    async def _wait_result(self, step: int) -> requests.WaitResult:
        recreated, evaluated = self._pool.take_recreated(), self._evaluations.take_results()
        if self.completed:
            return requests.WaitResult(recreated, evaluated, end="completed")
        if self.stop_reason:
            name = await self._begin_checkpoint(step) if self._checkpoints.lacks(step) else None
            return requests.WaitResult(recreated, evaluated, end="stopped", checkpoint=name)
        return requests.WaitResult(recreated, evaluated, republish=self._weights.must_republish)

    async def _wait_for_replicas(self, count: int, timeout: float) -> requests.ReplicaHealth:
        pool = self._pool

        def healthy() -> list[int]:
            indices = sorted(pool.replicas.keys() - pool.evaluators)
            return [index for index in indices if pool.holds_newest(pool.replicas[index])]

        await self._weights.wait_for_publication()
        await self._gpus.give_to_replicas()
        await self._dispatcher.wait_until(lambda: len(healthy()) >= count, timeout)
        return requests.ReplicaHealth(healthy(), pool.take_recreated(), dict(pool.restarts))

    async def _begin_checkpoint(self, step: int) -> str:
        self.phase, self.activity = "saving", f"saving a checkpoint of step {step}"
        return await self._checkpoints.begin(step)

    async def _wait(
        self, what: str, condition: Callable[[], object], timeout: float | None = None
    ) -> None:
        """The trainer is held up by the replicas."""
        # A trainer that must stop keeps the GPUs, for its checkpoint.
        if not self.stop_reason:
            await self._gpus.give_to_replicas()
        self.phase, self.activity = "waiting", what
        await self._dispatcher.wait_until(condition, timeout)
        self.phase, self.waited_until = "training", time.monotonic()
