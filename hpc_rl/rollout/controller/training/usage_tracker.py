"""Measures where the run's time and GPU-hours go, by looking ten times a second."""

import asyncio
import copy
import itertools
import math
import time
from contextlib import suppress

from hpc_rl.cluster.resources import gpu_counts, served_gpus
from hpc_rl.rollout.controller.controller import Controller
from hpc_rl.rollout.controller.replica_pool import Replica
from hpc_rl.rollout.controller.training.recorder import JournalRecorder
from hpc_rl.rollout.controller.training.trainer_service import TrainerService
from hpc_rl.rundir.heartbeat import IDLE_PHASES, LOST_PHASES, PendingWork, Phase, RecentLoad, Usage
from hpc_rl.rundir.journal.records import Task
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import State, served_role

_TICK_SECONDS = 0.1
# "Recent" is the longer of these.
_RECENT_SECONDS = 600
_RECENT_STEPS = 10


class UsageTracker:
    """Adds up what the trainer and each replica are doing, for `status` and the report."""

    def __init__(
        self,
        run: RunDir,
        state: State,
        usage: Usage,
        recorder: JournalRecorder,
        controller: Controller,
        trainer: TrainerService,
        ranks: int,
    ) -> None:
        self.usage = usage
        # Since `take_load`. Evaluations count, and so does time in which no replica is there.
        self.load = RecentLoad()
        self._run = run
        self._event = recorder.event
        self._ledger = recorder.journal.ledger
        self._pool, self._served = controller.pool, controller.served
        self._trainer = trainer
        self._gpus = gpu_counts(state, ranks)
        self._served_gpus = {n: served_gpus(state, served_role(n)) for n in state.job.serve}
        self._serials = itertools.count()
        self._progress: object = None
        self._has_replayed = False
        self._issued_at: dict[Task, float] = {}
        # The replicas of the last incarnation that have not been seen in this one, and since when.
        self._away, self._away_since = dict(self.usage.boots), self.usage.time
        self.usage.incarnation = recorder.incarnation
        self.usage.time = self.usage.progress_at = time.time()

    async def run(self, poll_seconds: float) -> None:
        """Runs until it is cancelled."""
        if self._away_since:
            self._event("trainer_back", since=self._away_since)
        counted, published = time.monotonic(), -math.inf
        while True:
            now = time.monotonic()
            self.count(now - counted, time.time())
            counted = now
            if now - published > max(1, poll_seconds):
                published = now
                await self.publish()
            await asyncio.sleep(_TICK_SECONDS)

    async def publish(self) -> None:
        await asyncio.to_thread(self._publish, self._snapshot())

    def take_load(self) -> RecentLoad:
        load, self.load = self.load, RecentLoad()
        return load

    def count(self, seconds: float, now: float) -> None:
        """Charge the last `seconds` to what each part is doing now."""
        usage, gpus, ledger = self.usage, self._gpus, self._ledger
        replicas = self._pool.replicas.values()
        usage.time = now
        for replica in replicas:
            if self._away.pop(replica.index, None) == replica.boot:
                self._add_replica("stranded", max(0, now - seconds - self._away_since))
            if replica.held:
                usage.boots[replica.index] = replica.boot
        trainer, phases = self._trainer_phase(), [self._phase_of(each) for each in replicas]
        is_lent = (
            gpus.shared
            and trainer in IDLE_PHASES
            and any(phase not in IDLE_PHASES for phase in phases)
        )
        usage.trainer[trainer] = usage.trainer.get(trainer, 0) + seconds
        self._charge("generating" if is_lent else trainer, seconds * gpus.trainer)
        for phase in phases:
            self._add_replica(phase, seconds)
        usage.gpus = gpus.trainer + gpus.replica * len(phases)
        usage.idle_gpus = gpus.replica * sum(phase in IDLE_PHASES for phase in phases)
        usage.idle_gpus += gpus.trainer * (trainer in IDLE_PHASES and not is_lent)
        for served in self._served.replicas.values():
            # Only a rollout calls it.
            phase = "generating" if "generating" in phases else "waiting"
            phase, held = phase if served.is_ready else "starting", self._served_gpus[served.name]
            self._charge(phase, seconds * held)
            usage.gpus += held
            usage.idle_gpus += held * (phase in IDLE_PHASES)
        if trainer in ("training", "waiting", "saving"):
            self._update_loads(seconds, trainer)
        progress = (
            ledger.trained,
            ledger.evaluated,
            trainer == "replaying" and self._trainer.activity,
        )
        if trainer == "replaying" and not self._has_replayed:
            self._has_replayed, usage.replays = True, usage.replays + 1
        if progress != self._progress:
            self._progress, usage.progress_at = progress, now

    def _add_replica(self, phase: Phase, seconds: float) -> None:
        self.usage.replicas[phase] = self.usage.replicas.get(phase, 0) + seconds
        self._charge(phase, seconds * self._gpus.replica)

    def _charge(self, phase: Phase, gpu_seconds: float) -> None:
        gpu_time = self.usage.gpu_time
        gpu_time.used += gpu_seconds
        gpu_time.idle += gpu_seconds * (phase in IDLE_PHASES)
        gpu_time.lost += gpu_seconds * (phase in LOST_PHASES)

    def _trainer_phase(self) -> Phase:
        phase = self._trainer.phase
        return "restarting" if phase == "starting" and self.usage.incarnation > 1 else phase

    def _phase_of(self, replica: Replica) -> Phase:
        served = self.usage.boots.get(replica.index)
        if served != replica.boot and not replica.device:
            return "restarting" if served else "starting"
        return "generating" if replica.task_count else "loading" if replica.loading else "waiting"

    def _update_loads(self, seconds: float, trainer: Phase) -> None:
        pool, ledger = self._pool, self._ledger
        generators = [
            replica
            for replica in pool.replicas.values()
            if replica.held and replica.index not in pool.evaluators
        ]
        busy = sum(bool(replica.task_count or replica.loading) for replica in generators)

        def added(old: RecentLoad, kept: float) -> RecentLoad:
            return RecentLoad(
                seconds=kept * old.seconds + seconds,
                training=kept * old.training + seconds * (trainer != "waiting"),
                present=kept * old.present + seconds * len(generators),
                generating=kept * old.generating + seconds * busy,
            )

        self.load = added(self.load, kept=1)
        if generators and trainer != "saving" and not ledger.evaluations:
            span = max(_RECENT_SECONDS, _RECENT_STEPS * (ledger.metrics.get("step_s") or 0))
            self.usage.recent = added(self.usage.recent, math.exp(-seconds / span))

    def _snapshot(self) -> Usage:
        ledger, now = self._ledger, self.usage.time
        self._issued_at = {task: self._issued_at.get(task, now) for task in ledger.running}
        self.usage.step, self.usage.reward = ledger.trained, ledger.metrics.get("reward")
        self.usage.backlog = PendingWork(
            finished=len(ledger.finished),
            running=len(ledger.running),
            longest_s=now - min(self._issued_at.values(), default=now),
            loading=sum(bool(r.loading) for r in self._pool.replicas.values()),
            evaluations=len(ledger.evaluations),
        )
        return copy.deepcopy(self.usage)

    def _publish(self, snapshot: Usage) -> None:
        # Training does not depend on it.
        with suppress(OSError):
            self._run.usage.publish(snapshot.incarnation, next(self._serials), snapshot)
