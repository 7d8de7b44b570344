"""The replicas that one process forks and keeps alive, where a job holds more than one thing."""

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

from hpc_rl.cluster import plan, scripts
from hpc_rl.cluster.executors.local import current_origin
from hpc_rl.cluster.job_env import PLACEMENT_VARIABLE, Placement
from hpc_rl.cluster.watchdog import ABSENCE_FACTOR, SETUP_FACTOR, heartbeat_interval
from hpc_rl.host.children import Child
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import ExitReason, Slot
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.backend import parse_backend

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
# For a replica to hand in what it has, and to close its engine.
_GRACE_SECONDS = 12
# A trainer rank's, which an engine would take for its own.
_NOT_PASSED_ON = ("LOCAL_RANK", "DS_ACCELERATOR")


class NodeShare(NamedTuple):
    """What one replica gets of the node."""

    environment: Mapping[str, str] = {}
    # If empty, all of its parent's.
    cores: frozenset[int] = frozenset()


@dataclass
class _Fork:
    process: Child
    # The seconds for which a live controller may still not know it, before it is taken for hung.
    patience: float


def farewell_name(job_id: str, index: int) -> str:
    return f"{job_id}.{index}"


class ReplicaSupervisor:
    """Of the replicas that have a berth here, it runs those that the run wants at the moment."""

    def __init__(self, run: RunDir, place: Placement, berths: Mapping[int, NodeShare]) -> None:
        # Set when the whole job is to end: a replica has waited in vain, or can't start here.
        self.exit_reason: ExitReason | None = None
        self._run = run
        self._place = place
        self._berths = berths
        self._job = run.state.read().job
        self._silence_limit = self._job.cluster.silence_limit
        self._forks: dict[int, _Fork] = {}
        self._wanted = set(berths)
        self._dismissed: set[int] = set()
        self._not_before = dict.fromkeys(berths, 0.0)
        self._beat: object = None
        self._looked = self._look_again = time.monotonic()

    @property
    def has_work(self) -> bool:
        return bool(self._forks or self._wanted)

    def tend(self) -> None:
        """Call it every POLL_SECONDS."""
        try:
            for index, fork in list(self._forks.items()):
                if fork.process.poll() is not None or fork.patience < 0:
                    self._bury(index)
            if time.monotonic() >= self._look_again:
                self._look()
        except OSError as error:
            log.warning("The replicas could not be seen to: %s", error)
            self._look_again = time.monotonic() + heartbeat_interval(self._silence_limit)

    def close(self) -> None:
        for fork in self._forks.values():
            fork.process.terminate()
        deadline = time.monotonic() + _GRACE_SECONDS
        for index, fork in self._forks.items():
            with suppress(subprocess.TimeoutExpired):
                fork.process.wait(max(0, deadline - time.monotonic()))
            fork.process.stop()
            self._run.clear_exit_reason(farewell_name(self._place.job_id, index))
        self._forks.clear()

    def _look(self) -> None:
        now, state = time.monotonic(), self._run.state.read()
        self._count_absences(now - self._looked)
        self._looked, self._look_again = now, now + heartbeat_interval(self._silence_limit)
        wanted = set() if state.ending else plan.wanted_replicas(state) - self._dismissed
        self._wanted = wanted & self._berths.keys()
        for index in self._forks.keys() - self._wanted:
            self._forks[index].process.terminate()
        for index in sorted(self._wanted - self._forks.keys()):
            if now >= self._not_before[index]:
                self._forks[index] = _Fork(self._fork(index), SETUP_FACTOR * self._silence_limit)
            else:
                self._look_again = min(self._look_again, self._not_before[index])

    def _count_absences(self, seconds: float) -> None:
        presence = self._run.names.resolve()
        if not presence or self._beat == (beat := (presence.address.incarnation, presence.beat)):
            return
        self._beat, present = beat, {(view.index, view.pid) for view in presence.replicas}
        for index, fork in self._forks.items():
            is_known = (index, fork.process.pid) in present
            fork.patience = (
                ABSENCE_FACTOR * self._silence_limit if is_known else fork.patience - seconds
            )

    def _fork(self, index: int) -> Child:
        berth = self._berths[index]
        environment = {n: value for n, value in os.environ.items() if n not in _NOT_PASSED_ON}
        environment |= {
            **berth.environment,
            PLACEMENT_VARIABLE: msgspec.json.encode(self._place).decode(),
        }
        with self._log_of(index).open("ab") as output:
            process = Child(
                [sys.executable, *scripts.role_arguments(self._run, "rollout"), str(index)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        if berth.cores:
            with suppress(ProcessLookupError):
                os.sched_setaffinity(process.pid, berth.cores)
        return process

    def _bury(self, index: int) -> None:
        fork, name = self._forks.pop(index), farewell_name(self._place.job_id, index)
        fork.process.stop()
        exit_reason = self._run.exit_reason(name) or scripts.crash_from_log(self._log_of(index))
        self._run.clear_exit_reason(name)
        if fork.patience < 0:
            exit_reason = ExitReason(
                "crash", "It went on running without a word to the controller."
            )
        self._look_again = time.monotonic()
        self._not_before[index] = time.monotonic() + self._job.rollout.restart_delay
        if exit_reason.cause == "dismissed":
            self._dismissed.add(index)
        elif exit_reason.cause == "idle":
            self.exit_reason = exit_reason
        elif exit_reason.cause in ("crash", "gave up") and index in self._wanted:
            how = f"Its process in job {self._place.job_id} ended with {fork.process.returncode}"
            slot, state = Slot("rollout", index), self._run.state.read()
            trouble = plan.crash_record_of(plan.record_crash(state, slot, how, exit_reason), slot)
            if trouble.final and plan.may_retry_elsewhere(state, self._place.job_id):
                self.exit_reason = ExitReason("gave up", trouble.reason)
                return
            self._run.state.update(
                lambda state: (
                    state if state.ending else plan.record_crash(state, slot, how, exit_reason)
                )
            )

    def _log_of(self, index: int) -> Path:
        return scripts.log_file(self._run, "rollout", self._place.job_id, f"replica{index}")


# MERGED: The replica that a trainer rank forks onto the trainer's own GPUs.


@contextmanager
def colocated_replicas(run: RunDir, job: Job, place: Placement) -> Iterator[None]:
    """Every rank enters it, whatever the layout. Replica i is forked by rank i * tp."""
    tp = parse_backend(job.rollout.backend).tp
    if job.cluster.layout != "colocated" or place.rank % tp:
        yield
        return
    berth = NodeShare({"CUDA_VISIBLE_DEVICES": ",".join(gpus_of(place, tp, current_origin().gpus))})
    brood, leaving = ReplicaSupervisor(run, place, {place.rank // tp: berth}), threading.Event()

    def tend() -> None:
        with closing(brood):
            while not leaving.is_set():
                brood.tend()
                leaving.wait(POLL_SECONDS)

    tending = threading.Thread(target=tend, name="hpc-rl replicas", daemon=True)
    tending.start()
    try:
        yield
    finally:
        leaving.set()
        tending.join()


def gpus_of(place: Placement, tp: int, visible: list[str]) -> list[str]:
    """Those of this rank and the next ones. A rank that Slurm has bound sees only its own."""
    return [visible[(place.local_rank + n) % len(visible)] for n in range(tp)] if visible else []
