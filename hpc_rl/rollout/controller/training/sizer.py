"""Measures the steps, and changes the run's size as `cluster/scaling.py` says."""

import asyncio
import math
import time
from contextlib import suppress

from msgspec.structs import replace

from hpc_rl.cluster import plan, resources, scaling
from hpc_rl.cluster.job_env import Placement
from hpc_rl.cluster.scaling import Measurement, Scaling
from hpc_rl.rollout.controller.controller import Controller
from hpc_rl.rollout.controller.training.recorder import JournalRecorder
from hpc_rl.rollout.controller.training.trainer_service import TrainerService
from hpc_rl.rollout.controller.training.usage_tracker import UsageTracker
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import OTHER_TRAINER, State
from hpc_rl.spec.sections.backend import with_replicas

_TICK_SECONDS = 0.1
_STATE_SECONDS = 2
# A measurement lasts for so many steps, and for cluster.silence_limit, whichever is longer.
_LEAST_STEPS = 3
# In multiples of cluster.silence_limit: the pause after a larger job has ended unused.
_ASK_AGAIN_FACTOR = 30
# A larger job keeps its place in the queue until so many measurements in a row are against it.
_MOST_DOUBTS = 5


class Sizer:
    """Writes the wanted sizes into the run's state. `Reconciler` then submits and cancels jobs."""

    def __init__(
        self,
        run: RunDir,
        place: Placement,
        recorder: JournalRecorder,
        controller: Controller,
        trainer: TrainerService,
        usage: UsageTracker,
        most_tasks: int,
    ) -> None:
        self._run = run
        self._place = place
        self._event, self._ledger = recorder.event, recorder.journal.ledger
        self._pool, self._jobs = controller.pool, controller.jobs
        self._trainer = trainer
        self._usage = usage
        self._most_tasks = most_tasks
        self._scaling = Scaling(0)
        self._restart_seconds = 0.0
        self._ask_again_at = -math.inf
        self._doubts = 0

    async def run(self) -> None:
        """Runs until it is cancelled."""
        await asyncio.gather(self._keep_measuring(), self._watch_for_larger_job())

    async def _keep_measuring(self) -> None:
        began = time.monotonic()
        while self._trainer.phase == "starting":
            await asyncio.sleep(_TICK_SECONDS)
        self._restart_seconds = time.monotonic() - began
        while True:
            # The first step after a change was mostly made before it.
            await self._step_ends()
            first = self._ledger.trained
            self._usage.take_load()
            while not self._has_measured_enough(first):
                await self._step_ends()
            load, steps = self._usage.take_load(), self._ledger.trained - first
            measured = Measurement(
                steps,
                load.seconds,
                max(load.training, _TICK_SECONDS),
                load.present,
                load.generating,
            )
            if self._jobs.snapshot and not self._trainer.stop_reason:
                await self._size_replicas(self._jobs.snapshot.state, measured)
                await self._size_trainer(self._jobs.snapshot.state, measured)

    def _has_measured_enough(self, first: int) -> bool:
        snapshot = self._jobs.snapshot
        is_long = snapshot and self._usage.load.seconds > snapshot.state.job.cluster.silence_limit
        return bool(is_long) and self._ledger.trained >= first + _LEAST_STEPS

    async def _step_ends(self) -> None:
        step = self._ledger.trained
        while self._ledger.trained == step:
            await asyncio.sleep(_TICK_SECONDS)

    async def _size_replicas(self, state: State, measured: Measurement) -> None:
        job, first = state.job, state.job.eval.replicas
        if not (settings := job.rollout.autoscale) or state.scaled_by_hand:
            return
        count = resources.replica_count(job)
        # The decision is made as if the replicas that were given up had never been there.
        usable = plan.usable_replicas(state, max(settings.max, count - first))
        wanted, replicas = sum(index < count for index in usable), self._pool.replicas
        at_work = {index for index, each in replicas.items() if each.held and not each.draining}
        with_jobs = {index for slot in state.jobs.values() for index in slot.replicas}
        now = scaling.CurrentReplicas(
            wanted,
            [number for number, index in enumerate(usable) if index in at_work],
            min(self._most_tasks, len(usable)),
            resources.replicas_per_node(job),
            len(with_jobs.intersection(usable)) if state.refusal else None,
        )
        forced = scaling.within_limits(settings, wanted, self._usage.usage.gpu_time.used / 3600)
        self._scaling = new = forced or scaling.next_scaling(settings, self._scaling, now, measured)
        is_news, kept = forced and forced.reason not in state.scaling_note, usable[: new.replicas]
        if not kept or (len(kept) == wanted and not is_news):
            return
        verb = "stays at" if len(kept) == wanted else f"went from {wanted} to"
        note = f"The run {verb} {len(kept)} replica(s), since {new.reason}."

        def change(current: State) -> State:
            if current.scaled_by_hand or current.job.rollout != job.rollout:
                return current
            scaled = with_replicas(current.job, kept[-1] + 1 - first)
            return replace(current, job=scaled, scaling_note=note)

        with suppress(OSError):
            if (await asyncio.to_thread(self._run.state.update, change)).scaling_note == note:
                self._event("scaled", replicas=len(kept), reason=note)
            await self._jobs.reconcile()

    async def _size_trainer(self, state: State, measured: Measurement) -> None:
        job, nodes = state.job, 0
        if plan.may_grow(state):
            autoscale = None if state.scaled_by_hand else job.rollout.autoscale
            nodes = scaling.larger_trainer(
                resources.trainer_sizes(job, state.inputs.least_trainer_ranks),
                self._place.nodes,
                measured,
                min(autoscale.max, self._most_tasks)
                if autoscale
                else measured.present / measured.seconds,
                state.steps - self._ledger.trained,
                self._restart_seconds + sum(c.seconds for c in self._ledger.checkpoints[-1:]),
            )
        now, self._doubts = time.monotonic(), 0 if nodes else self._doubts + 1
        is_too_soon = now < self._ask_again_at if nodes else self._doubts < _MOST_DOUBTS
        if bool(nodes) == bool(state.larger_trainer) or is_too_soon:
            return
        self._ask_again_at = now + _ASK_AGAIN_FACTOR * job.cluster.silence_limit
        await self._ask_for(nodes)
        self._event("larger_trainer_asked" if nodes else "larger_trainer_dropped", size=nodes)

    async def _ask_for(self, nodes: int) -> None:
        with suppress(OSError):
            update = self._run.state.update
            await asyncio.to_thread(update, lambda state: replace(state, larger_trainer=nodes))
            await self._jobs.reconcile()

    async def _watch_for_larger_job(self) -> None:
        """Once it has started, it makes itself the run's trainer, and waits for this one to go."""
        while True:
            state = self._jobs.snapshot.state if self._jobs.snapshot else None
            if state and 0 < state.larger_trainer <= self._place.nodes:
                await self._ask_for(0)
            if state and (state.larger_trainer or OTHER_TRAINER in state.jobs.values()):
                with suppress(OSError):
                    jobs = (await asyncio.to_thread(self._run.state.read)).jobs
                    if jobs.get(self._place.job_id) == OTHER_TRAINER:
                        self._trainer.ask_to_stop("a larger job has started")
            await asyncio.sleep(_STATE_SECONDS)
