"""The controller's process. Rank 0 starts it, and it ends with rank 0."""

import asyncio
import logging
import os
import signal
import socket
import time
from contextlib import suppress
from typing import Any

import msgspec

from hpc_rl.cluster import plan
from hpc_rl.cluster.executors.base import SchedulerUnavailable
from hpc_rl.cluster.job_env import STOP_SIGNALS, Placement
from hpc_rl.cluster.reconcile import Reconciler, ReconcilerBusy, RunSnapshot
from hpc_rl.host.memory import use_one_malloc_arena
from hpc_rl.roles.failure import end_run, record_failure
from hpc_rl.roles.process_setup import logging_in_a_thread
from hpc_rl.roles.wandb_process import wandb_process
from hpc_rl.rollout import schedule
from hpc_rl.rollout.controller.job_monitor import JobMonitor
from hpc_rl.rollout.controller.server import ControllerServer, views_of
from hpc_rl.rollout.controller.training.rank_connections import RankConnections
from hpc_rl.rollout.controller.training.recorder import Controller
from hpc_rl.rollout.controller.training.stall_detector import StallDetector
from hpc_rl.rollout.controller.training.trainer_service import TrainerService
from hpc_rl.rollout.controller.training.usage_tracker import UsageTracker
from hpc_rl.rundir.heartbeat import Heartbeat, HostProcess
from hpc_rl.rundir.journal.records import InputsAccepted
from hpc_rl.rundir.journal.writer import Superseded
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.scores import EvaluationSize
from hpc_rl.rundir.state import Ending, ExitReason, State

log = logging.getLogger(__name__)

# The exit status of a trainer job that has stopped before the run's end (EX_TEMPFAIL).
UNFINISHED = 75


def main(run: RunDir, encoded_place: str) -> int:
    use_one_malloc_arena()
    place = msgspec.json.decode(encoded_place, type=Placement)
    state, trainer = run.state.read(), os.getppid()
    try:
        with logging_in_a_thread():
            return asyncio.new_event_loop().run_until_complete(_control(run, state, place))
    except Exception as error:
        if run.is_gone(state.label):
            log.error("%s has been deleted or moved, so the trainer ends.", run.path)
            if not state.attached and os.getppid() == trainer:
                # It may be in a step of any length, and has nowhere to save it.
                os.kill(trainer, signal.SIGKILL)
        elif isinstance(error, Superseded):
            log.error("%s", error)
        else:
            record_failure(run, state.term, place.job_id, error)
    return 1


async def _control(run: RunDir, state: State, place: Placement) -> int:
    noticed = asyncio.Event()
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, noticed.set)
    await asyncio.to_thread(run.clear_exit_reason, place.job_id)
    reconciler = await asyncio.to_thread(Reconciler, run, place.job_id, patience=30)
    survey = await asyncio.to_thread(_first_survey, reconciler)
    if refusal := _refusal(await asyncio.to_thread(run.state.read), survey, place):
        log.error("%s", refusal)
        await asyncio.to_thread(run.write_exit_reason, place.job_id, ExitReason("notice", refusal))
        return UNFINISHED
    await asyncio.to_thread(run.keep_private)
    incarnation = await asyncio.to_thread(Incarnation, run, state, place, reconciler)
    if survey:
        incarnation.keeper.take_in(survey)
    try:
        with wandb_process(run, state.job):
            return await incarnation.live(noticed)
    except Exception:
        # One that wakes after it was replaced may trip over anything, and must blame nobody.
        await asyncio.to_thread(incarnation.journal.check_current)
        raise


def _evaluation_size(state: State) -> EvaluationSize | None:
    if state.job.family == "control" or not state.inputs.eval_items:
        return None
    from hpc_rl.lm.rollout.evaluation import evaluation_size

    return evaluation_size(state.inputs, state.job.eval)


def _first_survey(reconciler: Reconciler) -> RunSnapshot | None:
    """This also queues the successor. If that fails, the journal's fence still holds."""
    try:
        return reconciler.reconcile()
    except (ReconcilerBusy, SchedulerUnavailable) as error:
        if reconciler.may_submit:
            log.warning("The run's jobs could not be seen to: %s", error)
        return None


def _refusal(state: State, survey: RunSnapshot | None, place: Placement) -> str | None:
    if state.ending:
        return f"The run is {state.ending.state}, so this trainer does not start."
    head = plan.current_trainer(state)
    if survey and not state.attached and head != place.job_id:
        return f"The run's trainer is job {head}, so this one does not start."
    return None


class Incarnation:
    """One start of the controller. Making it opens the run's files, so that belongs in a thread."""

    def __init__(self, run: RunDir, state: State, place: Placement, reconciler: Reconciler) -> None:
        self._run = run
        self._state = state
        self._place = place
        self._reconciler = reconciler
        self._controller = Controller(run, state, _evaluation_size(state))
        self.journal = self._controller.journal
        self._desk = TrainerService(self._controller, state)
        self._ranks = RankConnections(self._controller, self._desk, state)
        self.keeper = JobMonitor(run, reconciler, self._controller, self._desk, place.job_id)
        self._meter = UsageTracker(run, state, self._controller, self._desk)
        self._front = ControllerServer(
            run, state.job.cluster, self.journal.incarnation, place.launch
        )
        limit = state.job.cluster.silence_limit
        self._stalls = StallDetector(run, state.label, limit, self._controller.event)

    async def live(self, noticed: asyncio.Event) -> int:
        try:
            return await self._live(noticed)
        finally:
            with suppress(OSError):
                await self._controller.write_events()

    async def _live(self, noticed: asyncio.Event) -> int:
        controller, journal = self._controller, self.journal
        controller.event(
            "started",
            incarnation=journal.incarnation,
            job=self._place.job_id,
            host=socket.gethostname(),
            ranks=self._place.ranks,
        )
        if journal.torn_bytes:
            controller.event("journal_cut", bytes=journal.torn_bytes, step=journal.ledger.trained)
        self._record_accepted_changes()
        await asyncio.to_thread(controller.archive.clear_drafts)
        await self._front.listen({"replica": controller.serve_replica, "rank": self._ranks.serve})
        chores = [
            self._ranks.gone.wait(),
            controller.pump(),
            self.keeper.keep_jobs(),
            self.keeper.keep_time(),
            self.keeper.forgive(),
            self._front.show(self._presence, self._reconciler.executor.pace),
            self._meter.keep_count(self._reconciler.executor.pace),
            self._heed_notice(noticed),
            self._watch_trainer(),
            self._stalls.watch(min(5, self._reconciler.executor.pace)),
        ]
        tasks: list[asyncio.Future[Any]] = [*map(asyncio.ensure_future, chores), self._front.fault]
        done, _ = await asyncio.wait(tasks, return_when="FIRST_COMPLETED")
        await self._meter.publish()
        for task in done:
            task.result()
        return await self._wind_up()

    def _record_accepted_changes(self) -> None:
        state, ledger = self._state, self.journal.ledger
        folder = os.path.basename(state.inputs.folder)
        if state.accepted is not None and folder != ledger.inputs:
            self.journal.append(InputsAccepted(ledger.trained, folder))
            files = ", ".join(state.accepted) or "no file of yours differs"
            self._controller.event("changes_accepted", step=ledger.trained, files=files)

    def _presence(self) -> Heartbeat:
        dispatcher, ledger = self._controller.dispatcher, self._controller.ledger
        warnings = [*self._controller.warnings(), *filter(None, [self.keeper.complaint])]
        warnings += self._stalls.warnings()
        if schedule.saves_nothing(ledger):
            warnings.append(
                f"The last {ledger.unsaved_starts - 1} incarnations saved nothing. Lower "
                "checkpoint.every or checkpoint.interval, or ask for longer or safer allocations."
            )
        return Heartbeat(
            address=self._front.address,
            beat=0,
            job_id=self._place.job_id,
            trainer=HostProcess(socket.gethostname(), os.getppid()),
            activity=self._desk.activity,
            warnings=warnings,
            replicas=views_of(dispatcher),
        )

    async def _heed_notice(self, noticed: asyncio.Event) -> None:
        await noticed.wait()
        if (await asyncio.to_thread(self._run.state.read)).ending:
            self._desk.ask_to_stop("the run has ended")
        else:
            executor, cancelled = self._reconciler.executor, False
            with suppress(SchedulerUnavailable):
                cancelled = await asyncio.to_thread(executor.is_being_cancelled, self._place.job_id)
            await self._say(ExitReason("cancelled" if cancelled else "notice"))
            self._desk.ask_to_stop("cancelled" if cancelled else "notice")
        await asyncio.Future()

    async def _watch_trainer(self) -> None:
        """A user's own loop may pause between steps for as long as it likes."""
        limit = self._state.job.trainer.step_timeout
        pause = min(5, limit / 4)
        while True:
            await asyncio.sleep(pause)
            if not self._state.attached and self._ranks.working_for() >= limit:
                # After a suspension, this may be the first to wake.
                await asyncio.sleep(pause)
                unexcused = time.monotonic() - self._stalls.excused_at
                if min(self._ranks.working_for(), unexcused) >= limit:
                    break
        self._controller.event("trainer_hung", activity=self._desk.activity)
        raise TimeoutError(f"The trainer spent over {limit:g} s {self._desk.activity}.")

    async def _say(self, exit_reason: ExitReason) -> None:
        await asyncio.to_thread(self._run.write_exit_reason, self._place.job_id, exit_reason)

    async def _wind_up(self) -> int:
        controller, run, job_id = self._controller, self._run, self._place.job_id
        await controller.commit()
        if self._desk.completed and self._ranks.left_in_order:
            step = controller.ledger.trained
            controller.event("completed", step=step)
            ending = Ending("completed", f"Trained {step} steps.")
            await controller.write_events()
            await asyncio.to_thread(run.end, ending, self._state.term)
            await controller.dismiss_replicas()
            await asyncio.to_thread(controller.archive.clear_weights)
            await asyncio.to_thread(end_run, run, self._state.term, job_id, ending)
            return 0
        if self._desk.stop == "idle":
            state = await asyncio.to_thread(run.state.read)
            await self._say(ExitReason("idle", missed=state.missed + 1))
            with suppress(ReconcilerBusy, SchedulerUnavailable):
                await asyncio.to_thread(self._reconciler.queue_behind_replicas)
        elif self._desk.stop == "time limit":
            await self._say(ExitReason("notice"))
        return UNFINISHED
