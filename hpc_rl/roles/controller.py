"""The controller's process. Rank 0 starts it, and it ends with rank 0."""

import asyncio
import logging
import os
import signal
import time
from contextlib import suppress
from typing import Literal

import msgspec

from hpc_rl.cluster import plan
from hpc_rl.cluster.executors import SchedulerUnavailable
from hpc_rl.cluster.job_env import STOP_SIGNALS, Placement
from hpc_rl.cluster.reconcile import Reconciler, ReconcilerBusy, RunSnapshot
from hpc_rl.host.memory import use_one_malloc_arena
from hpc_rl.roles.failure import end_run, record_failure
from hpc_rl.roles.family import family_of
from hpc_rl.roles.process_setup import logging_in_a_thread
from hpc_rl.roles.wandb_process import wandb_process
from hpc_rl.rollout.controller.training.incarnation import Incarnation
from hpc_rl.rollout.controller.training.trainer_service import StopReason
from hpc_rl.rundir.journal.writer import Superseded
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import OTHER_TRAINER, Ending, ExitReason, State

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
        # While a folder is being deleted, any of its files may be the first to go.
        has_lost_run = isinstance(error, Superseded | FileNotFoundError)
        with suppress(FileNotFoundError):
            if run.is_gone(state.label):
                has_lost_run = True
                log.error("%s has been deleted or moved, so the trainer ends.", run.path)
            elif isinstance(error, Superseded):
                log.error("%s", error)
            else:
                record_failure(run, state.term, place.job_id, error)
        if has_lost_run and not state.attached and os.getppid() == trainer:
            # It may be in a step of any length, and has nowhere to save it.
            os.kill(trainer, signal.SIGKILL)
    return 1


async def _control(run: RunDir, state: State, place: Placement) -> int:
    signalled = asyncio.Event()
    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    await asyncio.to_thread(run.clear_exit_reason, place.job_id)
    reconciler = await asyncio.to_thread(Reconciler, run, place.job_id, patience=30)
    snapshot = await asyncio.to_thread(_first_reconcile, reconciler)
    if snapshot and snapshot.state.jobs.get(place.job_id) == OTHER_TRAINER:
        await _take_over(run, reconciler, state.job.trainer.step_timeout / 2, signalled)
        snapshot = await asyncio.to_thread(_first_reconcile, reconciler)
    if refusal := _refusal(await asyncio.to_thread(run.state.read), snapshot, place):
        log.error("%s", refusal)
        await asyncio.to_thread(run.write_exit_reason, place.job_id, ExitReason("notice", refusal))
        return UNFINISHED
    await asyncio.to_thread(run.keep_private)
    family, read_label = family_of(state.job), None
    size = await asyncio.to_thread(family.evaluation_size, state.job, state.inputs)
    if state.job.trainer.is_supervised:
        read_label = await asyncio.to_thread(family.label_reader, state.job, state.inputs)
    incarnation = await asyncio.to_thread(
        Incarnation, run, state, place, reconciler, size, read_label
    )
    if snapshot:
        incarnation.controller.jobs.update(snapshot)

    async def stop_on_signal() -> None:
        await signalled.wait()
        reason = await asyncio.to_thread(_explain_signal, run, reconciler, place.job_id)
        incarnation.trainer.ask_to_stop(reason)
        await asyncio.Future()

    try:
        with wandb_process(run, state.job):
            await incarnation.run(stop_on_signal)
            await incarnation.controller.dispatcher.commit()
            if incarnation.trainer.completed and incarnation.ranks.all_quit:
                await _complete(run, state.term, place.job_id, incarnation)
                return 0
            reason = incarnation.trainer.stop_reason
            await asyncio.to_thread(_leave_unfinished, run, reconciler, place.job_id, reason)
            return UNFINISHED
    except Exception:
        # One that wakes after it was replaced may hit any error, and must not report it.
        await asyncio.to_thread(incarnation.recorder.check_current)
        raise


async def _take_over(
    run: RunDir, reconciler: Reconciler, patience: float, signalled: asyncio.Event
) -> None:
    """A larger job waits for the earlier one's checkpoint. Without that, it replays."""

    def is_awaited() -> bool:
        state = run.state.read()
        earlier = [job for job, slot in state.jobs.items() if slot == OTHER_TRAINER]
        return bool(earlier and not state.ending and not run.exit_reason(earlier[0]))

    if await asyncio.to_thread(reconciler.take_over):
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline and not signalled.is_set():
            if not await asyncio.to_thread(is_awaited):
                return
            await asyncio.sleep(0.5)


def _first_reconcile(reconciler: Reconciler) -> RunSnapshot | None:
    """This also queues the successor. If that fails, the journal's fence still holds."""
    try:
        return reconciler.reconcile()
    except (ReconcilerBusy, SchedulerUnavailable) as error:
        if reconciler.may_submit:
            log.warning("The run's jobs could not be checked: %s", error)
        return None


def _refusal(state: State, snapshot: RunSnapshot | None, place: Placement) -> str | None:
    if state.ending:
        return f"The run is {state.ending.state}, so this trainer does not start."
    head = plan.current_trainer(state)
    is_known = snapshot or state.jobs.get(place.job_id) == OTHER_TRAINER
    if is_known and not state.attached and head != place.job_id:
        return f"The run's trainer is job {head}, so this one does not start."
    return None


def _explain_signal(run: RunDir, reconciler: Reconciler, job_id: str) -> StopReason:
    """Preemption and cancelling send the same signal, so ask the scheduler which it was."""
    if run.state.read().ending:
        return "the run has ended"
    reason: Literal["notice", "cancelled"] = "notice"
    with suppress(SchedulerUnavailable):
        reason = "cancelled" if reconciler.executor.is_being_cancelled(job_id) else "notice"
    run.write_exit_reason(job_id, ExitReason(reason))
    return reason


async def _complete(run: RunDir, term: int, job_id: str, incarnation: Incarnation) -> None:
    recorder, controller = incarnation.recorder, incarnation.controller
    step = recorder.journal.ledger.trained
    recorder.event("completed", step=step)
    await recorder.write_events()
    ending = Ending("completed", f"Trained {step} steps.")
    await asyncio.to_thread(run.end, ending, term)
    await controller.dispatcher.shut_down_replicas()
    await recorder.write_events()
    await asyncio.to_thread(controller.weights.delete_all)
    await asyncio.to_thread(end_run, run, term, job_id, ending)


def _leave_unfinished(
    run: RunDir, reconciler: Reconciler, job_id: str, reason: StopReason | None
) -> None:
    if reason == "idle":
        run.write_exit_reason(job_id, ExitReason("idle", missed=run.state.read().missed + 1))
        with suppress(ReconcilerBusy, SchedulerUnavailable):
            reconciler.queue_behind_replicas()
    elif reason in ("time limit", "a larger job has started"):
        run.write_exit_reason(job_id, ExitReason("notice"))
