"""The controller's answers to the trainer: batches, and a verdict after every step."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Literal

from hpc_rl.errors import RunError
from hpc_rl.rollout import schedule
from hpc_rl.rollout.controller.training.recorder import Controller
from hpc_rl.rollout.controller.weight_versions import WeightVersions
from hpc_rl.rollout.protocol import requests
from hpc_rl.rollout.protocol.requests import StepPlan
from hpc_rl.rundir.checkpoints import checkpoint_name
from hpc_rl.rundir.journal import records
from hpc_rl.rundir.journal.records import Checkpointed, FinishedTask
from hpc_rl.rundir.state import State
from hpc_rl.stats import MetricValues, metrics_of

Stop = Literal["notice", "cancelled", "time limit", "idle", "asked to", "the run has ended"]
Decision = StepPlan | requests.PublishTarget | list[FinishedTask]


class TrainerService:
    def __init__(self, controller: Controller, state: State) -> None:
        # Why this incarnation is to end before the run does.
        self.stop: Stop | None = None
        self.completed = False
        self.activity = "starting"
        # Whether the trainer is held up by the replicas, and not at work.
        self.waiting = False
        self.waited_until = 0.0
        # When the job's time limit falls, on the monotonic clock.
        self.deadline = math.inf
        self.on_progress: Callable[[], None] = lambda: None
        self.publishing = WeightVersions(controller, state.job)
        self._controller = controller
        self._dispatcher = controller.dispatcher
        self._ledger = controller.ledger
        self._state = state
        self._saves = 0
        # The checkpoints that don't count yet: their steps, and how many ranks have reported.
        self._saving: dict[str, int] = {}
        self._shares: Counter[str] = Counter()
        # Callbacks hear of a step only once its weights have been exported, if they are to be.
        self._untold_line: MetricValues | None = None
        self._saved_at = time.monotonic()
        self._step_began = time.monotonic()
        self._step_seconds = 0.0

    def ask_to_stop(self, why: Stop) -> None:
        if not self.stop:
            self.stop = why
            self._controller.event("preempted" if why == "notice" else "stopping", reason=why)
            self._controller.stir()

    async def decide(self, request: requests.Request) -> Decision:
        """The decision is durable by the time it is returned."""
        decision: Decision = StepPlan()
        match request:
            case requests.Restored(checkpoint, damaged):
                self._restored(checkpoint, damaged)
            case requests.GetBatch(step, patience):
                decision = await self._want(step, patience)
            case requests.BeginPublish():
                decision = await self.publishing.commission(request)
            case requests.SharePublished():
                await self.publishing.take(request)
            case requests.BackgroundFailure(error):
                raise OSError(error)
            case requests.ReportStep(step, figures, skip_reason):
                decision = await self._report(step, figures, skip_reason)
            case requests.Conclude(step):
                decision = await self._conclude(step)
            case requests.ReplaceWeights(step):
                # Or the old weights, still on their way, would be trusted again.
                await self.publishing.finish()
                self._controller.journal.append(records.WeightsReplaced(step))
                self._controller.event("weights_replaced", step=step)
                decision = StepPlan(checkpoint=self._begin_checkpoint(step))
            case requests.Stop(step):
                self.ask_to_stop("asked to")
                decision = self._verdict(step)
            case requests.ShareSaved(checkpoint, ranks):
                await self._saved(checkpoint, ranks)
            case requests.RecordSums(sums):
                self._controller.journal.append(records.CallbackSums(sums))
        self._controller.stir()
        await self._controller.commit()
        return decision

    def _restored(self, checkpoint: Checkpointed | None, damaged: dict[str, str]) -> None:
        step, ledger = checkpoint.step if checkpoint else 0, self._ledger
        if step < ledger.released:
            raise RunError(
                f"No whole checkpoint is left: {'; '.join(damaged.values())}. "
                "Restore one from a backup, or start a new run from exported weights."
            )
        for folder, fault in damaged.items():
            self._controller.journal.append(records.CheckpointDropped(folder))
            self._controller.event("checkpoint_damaged", folder=folder, reason=fault)
        if step or ledger.batched:
            self._controller.event("resumed", step=step, replay=ledger.batched - step)

    async def _want(self, step: int, patience: float | None) -> Decision:
        dispatcher = self._dispatcher

        def news() -> bool:
            told = dispatcher.untold or self._controller.evaluated
            return bool(self.stop or told or self.publishing.is_owed)

        def batch() -> list[FinishedTask] | None:
            return dispatcher.batch_for(step) if self._may_train() else None

        await self._wait(
            f"waiting for the rollouts of step {step}", lambda: news() or batch(), patience
        )
        if news() or not (groups := batch()):
            return self._verdict(step - 1)
        if schedule.takes_turns(self._state.job):
            await self._take_the_gpus()
        verb = "replaying" if step <= self._ledger.trained else "training"
        self.activity, self._step_began = f"{verb} step {step}", time.monotonic()
        return groups

    def _may_train(self) -> bool:
        """Replicas that take turns with the trainer finish their evaluations first."""
        is_theirs = schedule.takes_turns(self._state.job) and not self._dispatcher.trainers_turn
        return not (is_theirs and self._ledger.evaluations)

    async def give_the_gpus_back(self) -> None:
        """Only once the trainer waits, since a checkpoint needs their memory too."""
        if self._dispatcher.trainers_turn:
            await self.publishing.finish()
            # A replay has no use for the replicas.
            self._dispatcher.trainers_turn = not self._dispatcher.serving
            self._controller.stir()

    async def _take_the_gpus(self) -> None:
        await self.publishing.finish()
        self.activity, self._dispatcher.trainers_turn = "waiting for the engines' memory", True
        self._controller.stir()
        replicas = self._dispatcher.replicas.values()
        await self._controller.wait_until(
            lambda: not any(replica.held or replica.loading for replica in replicas), None
        )

    async def _wait(self, what: str, ready: Callable[[], object], patience: float | None) -> None:
        await self.give_the_gpus_back()
        self.activity, self.waiting = what, True
        await self._controller.wait_until(ready, patience)
        self.waiting, self.waited_until = False, time.monotonic()

    async def _report(self, step: int, figures: MetricValues | None, skip_reason: str) -> StepPlan:
        ledger, controller = self._ledger, self._controller
        if figures is not None:
            self._step_seconds = time.monotonic() - self._step_began
            if step > ledger.trained:
                self._untold_line = self._record(step, figures)
                await self._note_skip(step, skip_reason)
        last = schedule.is_last(step, self._state, ledger)
        controller.training = not last
        self.check_deadline()
        is_in_use = await self._put_to_use(step, last)
        if not (is_in_use or self.stop):
            return self._verdict(step)
        line, self._untold_line = self._untold_line, None
        if not is_in_use:
            return self._verdict(step, figures=line)
        since = time.monotonic() - self._saved_at
        due = last or schedule.checkpoint_due(step, self._state, ledger, since)
        return self._verdict(step, "conclude" if last else "go on", save=due, figures=line)

    async def _put_to_use(self, step: int, last: bool) -> bool:
        """Evaluate and export the step's weights, if due. False if they must first be whole.

        Only then does the trainer wait for its publication. A resume comes by here again.
        """
        controller, state = self._controller, self._state
        evaluates = schedule.evaluation_due(step, state, self._ledger)
        exports = schedule.export_due(step, state)
        if not (evaluates or exports or last):
            return True
        await controller.wait_until(lambda: self.stop or not self.publishing.under_way, None)
        if self.publishing.under_way:
            return False
        if not (weights := self._dispatcher.serving):
            return True
        is_kept = exports or last or state.job.checkpoint.keep_best
        if weights.form == "broadcast" or (is_kept and weights.form != "whole"):
            self.publishing.want_whole()
            return False
        if evaluates:
            controller.journal.append(records.EvaluationOpened(weights, state.inputs.eval_items))
        if exports:
            await asyncio.to_thread(controller.archive.keep_export, weights)
        return True

    def _record(self, step: int, figures: MetricValues) -> MetricValues:
        controller = self._controller
        oldest = min(group.version for group in self._ledger.batches[step])
        line = {"time": time.time(), **figures, "staleness_max": step - 1 - oldest}
        line["journal_s"], controller.journal_seconds = controller.journal_seconds, 0
        reported, self._dispatcher.reported = metrics_of(self._dispatcher.reported), {}
        line |= {f"rollout/{name}": value for name, value in reported.items()}
        line["weights_bytes"], self.publishing.bytes_moved = self.publishing.bytes_moved, 0
        pauses, self._dispatcher.pauses = self._dispatcher.pauses, {}
        line |= metrics_of(pauses)
        gap = figures.get("logprob_gap")
        if gap is not None and controller.drift.is_alarming(step, gap):
            controller.event("logprob_gap_high", step=step, reason=controller.drift.warning)
        controller.report(records.Trained(step, line))
        self.on_progress()
        return line

    async def _note_skip(self, step: int, reason: str) -> None:
        """Only of new steps, so that a resume after the fix gets past those that were skipped."""
        controller = self._controller
        if reason:
            controller.journal.append(records.UpdateSkipped(step, reason))
            controller.event("update_skipped", step=step, reason=reason)
        if failure := controller.skips.add(step, reason):
            await controller.commit()
            raise RunError(failure)

    def check_deadline(self) -> None:
        if schedule.out_of_time(self.deadline - time.monotonic(), self._step_seconds, self._ledger):
            self.ask_to_stop("time limit")

    async def _conclude(self, step: int) -> StepPlan:
        controller, ledger = self._controller, self._ledger
        await self._wait(
            "evaluating",
            lambda: self.stop or self.publishing.is_owed or not ledger.evaluations,
            None,
        )
        if ledger.evaluations or self.publishing.is_owed:
            return self._verdict(step)
        assert self._dispatcher.serving
        await asyncio.to_thread(controller.archive.keep_final, self._dispatcher.serving)
        self.completed = True
        return self._verdict(step, "completed")

    def _verdict(
        self,
        step: int,
        outcome: requests.Outcome = "go on",
        save: bool = False,
        figures: MetricValues | None = None,
    ) -> StepPlan:
        if self.stop and outcome == "go on":
            outcome, save = "stop", True
        save = (
            save and schedule.is_unsaved(step, self._ledger) and step not in self._saving.values()
        )
        recreated, self._dispatcher.untold = self._dispatcher.untold, []
        evaluated, self._controller.evaluated = self._controller.evaluated, []
        checkpoint = self._begin_checkpoint(step) if save else None
        republish = outcome == "go on" and self.publishing.is_owed
        return StepPlan(outcome, checkpoint, figures, recreated, evaluated, republish)

    def _begin_checkpoint(self, step: int) -> str:
        self._saves += 1
        name = checkpoint_name(step, self._controller.journal.incarnation, self._saves)
        self._controller.with_next_commit(partial(self._controller.archive.begin_checkpoint, name))
        self._saving[name], self._saved_at = step, time.monotonic()
        self.activity = f"saving a checkpoint of step {step}"
        return name

    async def _saved(self, checkpoint: Checkpointed, ranks: int) -> None:
        controller, archive, name = self._controller, self._controller.archive, checkpoint.folder
        self._shares[name] += 1
        if self._shares[name] < ranks:
            await controller.wait_until(lambda: name not in self._saving, None)
            return
        await asyncio.to_thread(archive.place_checkpoint, name)
        archive.record_checkpoint(checkpoint)
        await controller.commit()
        controller.event("checkpoint", step=checkpoint.step, seconds=checkpoint.seconds)
        self._saved_at = time.monotonic()
        self.on_progress()
        spent = archive.find_spent_checkpoints()
        await asyncio.to_thread(lambda: archive.delete(spent()))
        del self._saving[name], self._shares[name]
