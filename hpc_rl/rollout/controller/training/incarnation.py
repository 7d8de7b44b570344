"""The controller of a training run, put together, with its watches on the trainer."""

import asyncio
import os
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from hpc_rl.cluster.job_env import Placement
from hpc_rl.cluster.reconcile import Reconciler
from hpc_rl.cluster.resources import takes_turns
from hpc_rl.rollout.admission import AdmissionWindow
from hpc_rl.rollout.controller.controller import Controller, OwnerStatus
from hpc_rl.rollout.controller.training import schedule
from hpc_rl.rollout.controller.training.checkpoints import Checkpoints
from hpc_rl.rollout.controller.training.evaluations import Evaluations
from hpc_rl.rollout.controller.training.label_feed import ReadGroup, feed_labels
from hpc_rl.rollout.controller.training.rank_connections import RankConnections
from hpc_rl.rollout.controller.training.recorder import JournalRecorder
from hpc_rl.rollout.controller.training.sizer import Sizer
from hpc_rl.rollout.controller.training.stall_detector import StallDetector
from hpc_rl.rollout.controller.training.task_scheduler import TaskScheduler
from hpc_rl.rollout.controller.training.trainer_service import TrainerService
from hpc_rl.rollout.controller.training.usage_tracker import UsageTracker
from hpc_rl.rollout.curriculum import Curriculum
from hpc_rl.rollout.data_order import DataOrder, visits_of
from hpc_rl.rundir.heartbeat import Usage
from hpc_rl.rundir.journal.records import InputsAccepted
from hpc_rl.rundir.journal.segments import history
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.scores import EvaluationSize
from hpc_rl.rundir.state import State
from hpc_rl.weights.disk.kept import KeptWeights, has_private_weights

_TICK_SECONDS = 0.5


class Incarnation:
    """One start of a run's controller. Making it opens the run's files, so do that in a thread."""

    def __init__(
        self,
        run: RunDir,
        state: State,
        place: Placement,
        reconciler: Reconciler,
        evaluation_size: EvaluationSize,
        read_label: ReadGroup | None = None,
    ) -> None:
        """With `read_label` the training is supervised, and no replica makes its groups."""
        job, window = state.job, _window_of(state)
        self.recorder = recorder = JournalRecorder(run, window.max_staleness)
        kept = KeptWeights(run, private=has_private_weights(job))
        usage = run.usage.resolve() or Usage()
        self.checkpoints = Checkpoints(run, recorder, job.checkpoint, kept, usage)
        self.evaluations = Evaluations(recorder, self.checkpoints, evaluation_size)
        order = DataOrder(state.inputs.train_items, state.inputs.first_seed(job))
        curriculum = _curriculum_of(run, state)
        self.scheduler = TaskScheduler(
            recorder, self.evaluations, window, order, job.rollout.retries, curriculum
        )
        self.controller = Controller(run, job, self.scheduler, recorder, reconciler, place)
        self.trainer = TrainerService(
            state, self.controller, recorder, self.scheduler, self.evaluations, self.checkpoints
        )
        self.ranks = RankConnections(self.trainer, recorder.journal, job.cluster.silence_limit)
        self.usage = UsageTracker(
            run, state, usage, recorder, self.controller, self.trainer, place.ranks
        )
        self._sizer = Sizer(
            run, place, recorder, self.controller, self.trainer, self.usage, window.max_concurrent
        )
        self._stalls = StallDetector(run, state.label, job.cluster.silence_limit, recorder.event)
        feed = order, window, recorder.journal, self.evaluations, self.controller.dispatcher
        self._feeds = [partial(feed_labels, read_label, *feed)] if read_label else []
        self._state = state
        self._place = place
        self._reconciler = reconciler

    async def run(self, *others: Callable[[], Awaitable[object]]) -> None:
        """Returns when the ranks have gone. `others` run beside it."""
        controller, poll_seconds = self.controller, self._reconciler.executor.poll_seconds
        self._record_start()
        try:
            await asyncio.to_thread(self.checkpoints.delete_drafts)
            await controller.run(
                self._status,
                {"rank": self.ranks.serve},
                self.ranks.gone.wait,
                partial(self.evaluations.report_finished, controller.pool, controller.dispatcher),
                partial(self.usage.run, poll_seconds),
                partial(self._stalls.run, min(5, poll_seconds)),
                self._watch_for_stop,
                self._watch_for_hang,
                self._sizer.run,
                *self._feeds,
                *others,
            )
        finally:
            await self.usage.publish()
            with suppress(OSError):
                await self.recorder.write_events()

    def _record_start(self) -> None:
        state, journal, event = self._state, self.recorder.journal, self.recorder.event
        step, job, ranks = journal.ledger.trained, self._place.job_id, self._place.ranks
        host = socket.gethostname()
        event("started", incarnation=journal.incarnation, job=job, host=host, ranks=ranks)
        if journal.torn_bytes:
            event("journal_cut", bytes=journal.torn_bytes, step=step)
        folder = os.path.basename(state.inputs.folder)
        if state.accepted is not None and folder != journal.ledger.inputs:
            journal.append(InputsAccepted(step, folder))
            files = ", ".join(state.accepted) or "no file of yours differs"
            event("changes_accepted", step=step, files=files)
        if change := schedule.settings_change(state, journal.ledger):
            self.scheduler.change_settings(change, state.inputs.eval_items)
            event("settings_changed", step=change.step, changes=change.description)

    def _status(self) -> OwnerStatus:
        trainer, ledger = self.trainer, self.recorder.journal.ledger
        warnings = [self.scheduler.failures.warning, self._stalls.warning]
        warnings += [trainer.logprob_gap.warning, trainer.skipped_steps.warning]
        if schedule.saves_nothing(ledger):
            warnings.append(
                f"The last {ledger.unsaved_starts - 1} incarnations saved nothing. Lower "
                "checkpoint.every or checkpoint.interval, or ask for longer or safer allocations."
            )
        return OwnerStatus(os.getppid(), trainer.activity, warnings)

    async def _watch_for_stop(self) -> None:
        """Stop the trainer if the run has ended, time is up, or no replica comes."""
        # Ticks are counted, so that time in which this process was suspended is not.
        jobs, ticks_alone = self.controller.jobs, 0
        while True:
            self.trainer.check_time_limit()
            ticks_alone = ticks_alone + 1 if self._waits_alone() else 0
            if jobs.ending:
                self.trainer.ask_to_stop("the run has ended")
            elif ticks_alone * _TICK_SECONDS > jobs.idle_limit():
                self.trainer.ask_to_stop("idle")
            await asyncio.sleep(_TICK_SECONDS)

    def _waits_alone(self) -> bool:
        """Whether the trainer waits, and no replica is here that could end its wait."""
        pool = self.controller.pool
        needs_rollouts = self.scheduler.is_training and not self._state.job.trainer.is_supervised
        useful = pool.replicas.keys() - (pool.evaluators if needs_rollouts else set())
        is_helpless = not useful or self.controller.served.without_replica()
        return self.trainer.phase == "waiting" and bool(is_helpless)

    async def _watch_for_hang(self) -> None:
        """A user's own loop is exempt: it may pause between steps for as long as it likes."""
        limit = self._state.job.trainer.step_timeout
        pause = min(5, limit / 4)
        while True:
            await asyncio.sleep(pause)
            if not self._state.attached and self.ranks.silent_for() >= limit:
                # After a suspension, this may be the first to wake.
                await asyncio.sleep(pause)
                unexcused = time.monotonic() - self._stalls.excused_at
                if min(self.ranks.silent_for(), unexcused) >= limit:
                    break
        self.recorder.event("trainer_hung", activity=self.trainer.activity)
        raise TimeoutError(f"The trainer spent over {limit:g} s {self.trainer.activity}.")


def _curriculum_of(run: RunDir, state: State) -> Curriculum | None:
    """It reads the whole journal, since the ledger holds nothing that grows with the data."""
    job, inputs = state.job, state.inputs
    if not (job.data and job.data.curriculum and inputs.train_items):
        return None
    curriculum = Curriculum(inputs.train_items, visits_of(job, inputs))
    for record in history(run.journal):
        curriculum.observe(record)
    return curriculum


def _window_of(state: State) -> AdmissionWindow:
    job, batch_size = state.job, state.job.trainer.batch_size
    # Where the trainer and the engines take turns, stale rollouts would save no time.
    staleness = 0 if takes_turns(job) else job.rollout.max_staleness
    concurrent = job.rollout.max_concurrent or (staleness + 1) * batch_size
    return AdmissionWindow(batch_size, staleness, concurrent, state.steps)
