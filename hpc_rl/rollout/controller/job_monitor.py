"""The controller's care for the run's jobs: its own successor, and the replicas."""

import asyncio
import logging
import time
from contextlib import suppress

from hpc_rl.cluster import plan
from hpc_rl.cluster.executors.base import SchedulerUnavailable
from hpc_rl.cluster.job_env import time_left
from hpc_rl.cluster.reconcile import Reconciler, ReconcilerBusy, RunSnapshot
from hpc_rl.cluster.watchdog import ABSENCE_FACTOR, CALM_POLLS, SETUP_FACTOR
from hpc_rl.rollout.controller.training.recorder import Controller
from hpc_rl.rollout.controller.training.trainer_service import TrainerService
from hpc_rl.rollout.schedule import must_retire
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import TRAINER, Slot, State

log = logging.getLogger(__name__)

# The clock is read twice a second, so a longer gap means that this process did not run.
_PAUSE_SECONDS = 3


class JobMonitor:
    """Resubmits the run's jobs that have died or hung, and watches their time limits."""

    def __init__(
        self,
        run: RunDir,
        reconciler: Reconciler,
        controller: Controller,
        desk: TrainerService,
        job_id: str,
    ) -> None:
        self.survey: RunSnapshot | None = None
        self.complaint = ""
        self._run = run
        self._reconciler = reconciler
        self._controller = controller
        self._desk = desk
        self._job_id = job_id
        self._job = run.state.read().job
        self._began = self._company_at = self._awake_at = time.monotonic()
        # By job: when a running replica is taken for hung, and the time it had when first seen.
        self._hung_at: dict[str, float] = {}
        self._spans: dict[str, float] = {}
        self._deadlines: dict[str, float] = {}
        # The slots that have made progress, and those of them that the run's state doesn't know of.
        self._productive: set[Slot] = set()
        self._unforgiven: asyncio.Queue[tuple[Slot, str]] = asyncio.Queue()
        self._avoided: set[str] = set()
        if (left := time_left()) is not None:
            desk.deadline = self._began + left
        desk.on_progress = lambda: self._progress(TRAINER)
        controller.on_group = lambda index: self._progress(Slot("rollout", index))
        controller.on_leave = lambda index: self._productive.discard(Slot("rollout", index))

    async def keep_jobs(self) -> None:
        """Runs until it is cancelled."""
        pace = self._reconciler.executor.pace
        while True:
            for _ in range(CALM_POLLS):
                await asyncio.sleep(pace)
                if self._is_amiss():
                    break
            try:
                self.take_in(await asyncio.to_thread(self._reconciler.reconcile, hung=self._hung()))
            except (ReconcilerBusy, SchedulerUnavailable) as error:
                if self._reconciler.may_submit:
                    log.warning("The run's jobs could not be seen to: %s", error)
                    self.complaint = "" if isinstance(error, ReconcilerBusy) else str(error)
                if (await asyncio.to_thread(self._run.state.read)).ending:
                    self._desk.ask_to_stop("the run has ended")

    async def keep_time(self) -> None:
        """Runs until it is cancelled."""
        dispatcher = self._controller.dispatcher
        while True:
            now, longest = self._now(), max(self._controller.task_seconds)
            self._desk.check_deadline()
            for replica in dispatcher.replicas.values():
                job_id = replica.hello.job_id
                if job_id != self._job_id:
                    self._hung_at[job_id] = now + ABSENCE_FACTOR * self._job.cluster.silence_limit
                span = self._spans.get(job_id, 0)
                if job_id in self._deadlines and must_retire(
                    self._deadlines[job_id] - now, longest, span
                ):
                    dispatcher.retire(replica)
            if now - self._began > self._job.cluster.silence_limit:
                dispatcher.release_absent()
            if self._has_company() or not self._desk.waiting:
                self._company_at = now
            elif (
                self._can_yield()
                and self.survey
                and now - self._company_at > self.survey.state.idle_limit
            ):
                self._desk.ask_to_stop("idle")
            if dispatcher.outbox or self._controller.journal.has_pending():
                self._controller.stir()
            await asyncio.sleep(0.5)

    async def forgive(self) -> None:
        """Runs until it is cancelled."""

        def change(state: State) -> State:
            state = plan.reset_crash_count(state, slot)
            return plan.record_progress(state, job_id, time.time()) if job_id else state

        while True:
            slot, job_id = await self._unforgiven.get()
            with suppress(OSError):
                await asyncio.to_thread(self._run.state.update, change)

    def take_in(self, survey: RunSnapshot) -> None:
        now, self.survey, self.complaint = time.monotonic(), survey, ""
        running = {job: seen for job, seen in survey.seen.items() if seen.phase == "running"}
        self._deadlines = {
            j: now + s.time_left for j, s in running.items() if s.time_left is not None
        }
        self._desk.deadline = self._deadlines.get(self._job_id, self._desk.deadline)
        replicas = {
            job: seen.slot.replicas for job, seen in running.items() if seen.slot != TRAINER
        }
        # One that has served an earlier trainer is past its set-up, and may have died with it.
        limits = {
            job: ABSENCE_FACTOR if job in survey.state.productive else SETUP_FACTOR
            for job in replicas
        }
        self._hung_at = {
            job: self._hung_at.get(job, now + limit * self._job.cluster.silence_limit)
            for job, limit in limits.items()
        }
        self._spans = {j: self._spans.get(j, end - now) for j, end in self._deadlines.items()}
        self._controller.dispatcher.release_absent(expected=set[int]().union(*replicas.values()))
        wanted = plan.wanted_replicas(survey.state)
        self._controller.dispatcher.evaluators = set(range(self._job.eval.replicas)) & wanted
        for bad in survey.state.bad_nodes:
            if bad.names not in self._avoided:
                self._controller.event("node_avoided", nodes=bad.names, reason=bad.reason)
        self._avoided = {bad.names for bad in survey.state.bad_nodes}
        self._controller.stir()
        if survey.state.ending:
            self._desk.ask_to_stop("the run has ended")

    def _now(self) -> float:
        """Time in which this process was suspended is not held against the replicas."""
        now = time.monotonic()
        if (pause := now - self._awake_at) > _PAUSE_SECONDS:
            self._hung_at = {job: when + pause for job, when in self._hung_at.items()}
            self._company_at += pause
        self._awake_at = now
        return now

    def _progress(self, slot: Slot) -> None:
        if slot not in self._productive:
            self._productive.add(slot)
            self._unforgiven.put_nowait((slot, self._job_of(slot)))

    def _job_of(self, slot: Slot) -> str:
        """Empty for a replica that has no job of its own, or has just left."""
        if slot == TRAINER:
            return self._job_id
        replica = self._controller.dispatcher.replicas.get(slot.index)
        return replica.hello.job_id if replica and replica.hello.job_id != self._job_id else ""

    def _has_company(self) -> bool:
        """Whether a replica is here that could end the trainer's wait."""
        controller, dispatcher = self._controller, self._controller.dispatcher
        return any(
            not controller.training or index not in dispatcher.evaluators
            for index in dispatcher.replicas
        )

    def _can_yield(self) -> bool:
        can_return = self._reconciler.executor.queues and self._reconciler.may_submit
        return can_return and self._job_id in (self.survey.state.jobs if self.survey else ())

    def _is_amiss(self) -> bool:
        if not self.survey or self.complaint:
            return True
        return len(self._controller.dispatcher.replicas) < plan.expected_replicas(self.survey.state)

    def _hung(self) -> dict[str, str]:
        why = "It went on running without a word to the controller."
        now = self._now()
        return {job: why for job, when in self._hung_at.items() if now > when}
