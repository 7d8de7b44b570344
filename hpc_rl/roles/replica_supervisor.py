"""Replicas as child processes, where one job holds several, or the trainer too.

A replica that has a job of its own is replaced by `cluster/reconcile.py` instead.
"""

import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec

from hpc_rl.cluster import job_env, plan
from hpc_rl.cluster.job_env import PLACEMENT_VARIABLE, Placement, visible_gpus
from hpc_rl.cluster.resources import colocation_of
from hpc_rl.cluster.watchdog import ABSENCE_FACTOR, SETUP_FACTOR, heartbeat_interval
from hpc_rl.host.children import Child
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import ExitReason, Slot
from hpc_rl.spec.job import Job

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
# For a replica to hand in what it has, and to close its engine.
_GRACE_SECONDS = 12
# Variables that a trainer back end sets, and that an engine would take for its own.
_NOT_PASSED_ON = ("LOCAL_RANK",)


class NodeShare(NamedTuple):
    """What one replica gets of the node."""

    environment: Mapping[str, str] = {}
    # If empty, all of its parent's.
    cores: frozenset[int] = frozenset()


@dataclass
class _Fork:
    process: Child
    # Seconds until it counts as hung. They run down while a live controller doesn't list it.
    time_left: float


def exit_reason_name(job_id: str, index: int) -> str:
    return f"{job_id}.{index}"


class ReplicaSupervisor:
    """Starts the replicas that have a share of this node, and restarts those that die or hang."""

    def __init__(self, run: RunDir, place: Placement, shares: Mapping[int, NodeShare]) -> None:
        # Set when the whole job is to end: a replica has waited in vain, or can't start here.
        self.exit_reason: ExitReason | None = None
        self._run = run
        self._place = place
        self._shares = shares
        self._job = run.state.read().job
        self._silence_limit = self._job.cluster.silence_limit
        self._forks: dict[int, _Fork] = {}
        self._wanted = set(shares)
        self._dismissed: set[int] = set()
        self._not_before = dict.fromkeys(shares, 0.0)
        self._beat: object = None
        self._checked_at = self._next_check = time.monotonic()

    @property
    def has_work(self) -> bool:
        return bool(self._forks or self._wanted)

    def poll(self) -> None:
        """Call it every POLL_SECONDS."""
        try:
            for index, fork in list(self._forks.items()):
                if fork.process.poll() is not None or fork.time_left < 0:
                    self._handle_exit(index)
            if time.monotonic() >= self._next_check:
                self._start_and_stop()
        except OSError as error:
            log.warning("The replicas could not be checked: %s", error)
            self._next_check = time.monotonic() + heartbeat_interval(self._silence_limit)

    def close(self) -> None:
        for fork in self._forks.values():
            fork.process.terminate()
        deadline = time.monotonic() + _GRACE_SECONDS
        for index, fork in self._forks.items():
            with suppress(subprocess.TimeoutExpired):
                fork.process.wait(max(0, deadline - time.monotonic()))
            fork.process.stop()
            self._run.clear_exit_reason(exit_reason_name(self._place.job_id, index))
        self._forks.clear()

    def _start_and_stop(self) -> None:
        now, state = time.monotonic(), self._run.state.read()
        self._count_absences(now - self._checked_at)
        self._checked_at, self._next_check = now, now + heartbeat_interval(self._silence_limit)
        wanted = set() if state.ending else plan.wanted_replicas(state) - self._dismissed
        self._wanted = wanted & self._shares.keys()
        for index in self._forks.keys() - self._wanted:
            self._forks[index].process.terminate()
        for index in sorted(self._wanted - self._forks.keys()):
            if now >= self._not_before[index]:
                self._forks[index] = _Fork(self._fork(index), SETUP_FACTOR * self._silence_limit)
            else:
                self._next_check = min(self._next_check, self._not_before[index])

    def _count_absences(self, seconds: float) -> None:
        heartbeat = self._run.heartbeat.resolve()
        if not heartbeat or self._beat == (beat := (heartbeat.address.incarnation, heartbeat.beat)):
            return
        self._beat, present = beat, {(view.index, view.pid) for view in heartbeat.replicas}
        for index, fork in self._forks.items():
            is_known = (index, fork.process.pid) in present
            fork.time_left = (
                ABSENCE_FACTOR * self._silence_limit if is_known else fork.time_left - seconds
            )

    def _fork(self, index: int) -> Child:
        share = self._shares[index]
        environment = {n: value for n, value in os.environ.items() if n not in _NOT_PASSED_ON}
        environment |= {
            **share.environment,
            PLACEMENT_VARIABLE: msgspec.json.encode(self._place).decode(),
        }
        with self._log_of(index).open("ab") as output:
            process = Child(
                [sys.executable, *job_env.role_arguments(self._run, "rollout"), str(index)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        if share.cores:
            with suppress(ProcessLookupError):
                os.sched_setaffinity(process.pid, share.cores)
        return process

    def _handle_exit(self, index: int) -> None:
        fork, name = self._forks.pop(index), exit_reason_name(self._place.job_id, index)
        fork.process.stop()
        exit_reason = self._run.exit_reason(name) or job_env.crash_from_log(self._log_of(index))
        self._run.clear_exit_reason(name)
        if fork.time_left < 0:
            exit_reason = ExitReason("crash", "It kept running without contacting the controller.")
        self._next_check = time.monotonic()
        self._not_before[index] = time.monotonic() + self._job.rollout.restart_delay
        if exit_reason.cause == "dismissed":
            self._dismissed.add(index)
        elif exit_reason.cause == "idle":
            self.exit_reason = exit_reason
        elif exit_reason.cause in ("crash", "gave up") and index in self._wanted:
            how = f"Its process in job {self._place.job_id} ended with {fork.process.returncode}"
            slot, state = Slot("rollout", index), self._run.state.read()
            record = plan.crash_record_of(plan.record_crash(state, slot, how, exit_reason), slot)
            if record.final and plan.may_retry_elsewhere(state, self._place.job_id):
                self.exit_reason = ExitReason("gave up", record.reason)
                return
            self._run.state.update(
                lambda state: (
                    state if state.ending else plan.record_crash(state, slot, how, exit_reason)
                )
            )

    def _log_of(self, index: int) -> Path:
        return job_env.log_file(self._run, "rollout", self._place.job_id, f"replica{index}")


@contextmanager
def colocated_replicas(run: RunDir, job: Job, place: Placement) -> Iterator[None]:
    """Runs the replica that this trainer rank forks, if any. Every rank enters it."""
    colocation = colocation_of(job)
    if not colocation or (index := colocation.replica_of(place.rank)) is None:
        yield
        return
    gpus = colocation.gpus_of(place.local_rank, visible_gpus())
    share = NodeShare({"CUDA_VISIBLE_DEVICES": ",".join(gpus)})
    supervisor, leaving = ReplicaSupervisor(run, place, {index: share}), threading.Event()

    def poll() -> None:
        with closing(supervisor):
            while not leaving.is_set():
                supervisor.poll()
                leaving.wait(POLL_SECONDS)

    thread = threading.Thread(target=poll, name="hpc-rl replicas", daemon=True)
    thread.start()
    try:
        yield
    finally:
        leaving.set()
        thread.join()
