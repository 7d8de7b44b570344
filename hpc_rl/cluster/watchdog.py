"""Keeps a run alive from outside its trainer job. Replicas and `hpc-rl wait` each run one."""

import logging
import math
import random
import time
from contextlib import suppress

from hpc_rl.cluster.executors import SchedulerUnavailable
from hpc_rl.cluster.reconcile import Reconciler, ReconcilerBusy, RunSnapshot
from hpc_rl.rundir.heartbeat import Heartbeat
from hpc_rl.rundir.layout import RunDir

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 5.0
# In multiples of cluster.silence_limit: how long a running replica may stay away from the
# controller, and how long its set-up may take before it first connects.
ABSENCE_FACTOR = 3
SETUP_FACTOR = 60
# In multiples of the executor's poll_seconds: how often to reconcile while nothing is wrong.
CALM_POLLS = 4


def heartbeat_interval(silence_limit: float) -> float:
    """The longest that a live controller leaves its heartbeat unchanged."""
    return min(_HEARTBEAT_SECONDS, silence_limit / 4)


class Watchdog:
    """Reconciles a run while its controller is silent, unless another process just has.

    Where the run's jobs can't submit, a watchdog outside them also reconciles for the controller.
    """

    def __init__(self, run: RunDir, own_job: str | None = None) -> None:
        self.reconciler = Reconciler(run, own_job, patience=0)
        self.snapshot: RunSnapshot | None = None
        self.quiet = False
        self._run = run
        cluster = run.state.read().job.cluster
        self._silence_limit = cluster.silence_limit
        self._replaces_controller = cluster.is_confined and self.reconciler.may_submit
        self._beat: object = None
        self._beat_seen = self._asked = time.monotonic()
        self._serial = run.state.serial()
        self._hung_since: tuple[object, float] | None = None

    @property
    def silence(self) -> float:
        """How long the controller's heartbeat has not changed, as of the last `poll`."""
        return time.monotonic() - self._beat_seen

    def poll(self, *, cut_off: bool = False) -> None:
        """Call it often. `cut_off` says that the caller has no connection to the controller."""
        now, heartbeat = time.monotonic(), self._run.heartbeat.resolve()
        beat = heartbeat and (heartbeat.address.incarnation, heartbeat.beat)
        if beat != self._beat:
            self._beat, self._beat_seen = beat, now
        poll_seconds = self.reconciler.executor.poll_seconds
        self.quiet = now - self._beat_seen > (
            poll_seconds / 5 if cut_off else 1.5 * heartbeat_interval(self._silence_limit)
        )
        interval = (
            poll_seconds
            if self.quiet
            else CALM_POLLS * poll_seconds
            if self._replaces_controller
            else math.inf
        )
        has_died = self._has_just_died(heartbeat)
        if not has_died and now - self._asked < interval * random.uniform(1, 1.2):
            return
        serial, self._asked = self._run.state.serial(), now
        if has_died or serial == self._serial or self._replaces_controller:
            self._reconcile(heartbeat)
        self._serial = self._run.state.serial()

    def _has_just_died(self, heartbeat: Heartbeat | None) -> bool:
        """With no queue no successor waits, but the trainer's process can be looked for."""
        if not heartbeat or self.reconciler.executor.queues or heartbeat.trainer.may_live():
            return False
        state = self._run.state.read()
        return state.job.cluster.executor == "local" and heartbeat.job_id in state.jobs

    def _hung(self, heartbeat: Heartbeat) -> dict[str, str]:
        """The trainer's job, if it has been seen running all through a long silence."""
        if not self._hung_since or self._hung_since[0] != self._beat:
            return {}
        if (silence := time.monotonic() - self._hung_since[1]) <= 3 * self._silence_limit:
            return {}
        job_id, why = heartbeat.job_id, f"It still ran after {silence:.0f} s without a heartbeat."
        # The scheduler may have forgotten the job. A requeued one may spend long on its set-up.
        with suppress(SchedulerUnavailable):
            if not self.reconciler.executor.has_restarted(job_id, heartbeat.address.launch):
                return {job_id: why}
        return {}

    def _reconcile(self, heartbeat: Heartbeat | None) -> None:
        try:
            hung = self._hung(heartbeat) if heartbeat else {}
            self.snapshot = self.reconciler.reconcile(hung=hung)
            status = self.snapshot.seen.get(heartbeat.job_id) if heartbeat else None
            if not status or status.phase != "running":
                self._hung_since = None
            elif not self._hung_since or self._hung_since[0] != self._beat:
                self._hung_since = self._beat, time.monotonic()
        except (ReconcilerBusy, SchedulerUnavailable, OSError) as error:
            if self.reconciler.may_submit:
                log.info("The run's jobs could not be checked: %s", error)
