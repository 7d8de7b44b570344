"""The local executor, for laptops and tests."""

import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Collection
from contextlib import suppress

import psutil

from hpc_rl.cluster import job_env
from hpc_rl.cluster.executors import (
    RUNNING,
    Executor,
    JobRefused,
    JobRequest,
    JobStatus,
    RunOnOtherHost,
)
from hpc_rl.cluster.job_env import in_a_job, visible_gpus
from hpc_rl.cluster.resources import local_share, slot_at, trainer_ranks
from hpc_rl.cluster.slurm.commands import cluster_from_environment, enclosing_job
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import TRAINER, Ending, Slot, State, SubmitOrigin

_LEADER = "hpc_rl.cluster.executors.local_job"
# Time for a trainer to finish its step and checkpoint.
_GRACE_SECONDS = 30
# For a filesystem's cache, and for another host's clock against ours.
CLOCK_SLACK_SECONDS = 120


class LocalExecutor(Executor):
    """Runs each job as a session of processes on this machine. A job's id is its leader's pid."""

    queues = False
    poll_seconds = 0.5

    def __init__(self, run: RunDir) -> None:
        self._run = run
        # Kept so that they are reaped.
        self._started: list[subprocess.Popen[bytes]] = []

    def script(self, state: State, request: JobRequest) -> str:
        slots = (slot_at(state.job, index, request.role) for index in request.indices)
        return "\n".join(self._script(state, slot, request.delay) for slot in slots)

    def submit(self, state: State, request: JobRequest) -> dict[str, Slot]:
        if is_on_other_host(state) and not in_a_job():
            reason = f"Its processes on {state.origin.host} have gone."
            self._run.end(Ending("interrupted", reason))
            raise JobRefused(reason)
        slots = (slot_at(state.job, index, request.role) for index in request.indices)
        return {self._start(state, slot, request.delay): slot for slot in slots}

    def job_statuses(self, state: State) -> dict[str, JobStatus]:
        self._started = [process for process in self._started if process.poll() is None]
        seen = {job_id: JobStatus(slot, "failed", "EXITED") for job_id, slot in state.jobs.items()}
        roles = job_env.roles_by_job_name(state)
        for process in psutil.process_iter(["cmdline"]):
            match process.info["cmdline"]:
                # Not by the leader's module, which a job of another release may name differently.
                case [_, "-Pm", _, name, index, _] if name in roles:
                    if _leads_a_session(process.pid):
                        job_id = str(process.pid)
                        slot = state.jobs.get(job_id) or slot_at(state.job, int(index), roles[name])
                        seen[job_id] = JobStatus(slot, "running", RUNNING)
        # Its processes may still be here if the host has been renamed.
        if is_on_other_host(state) and all(each.phase != "running" for each in seen.values()):
            # It counts as alive there while its state changes, as it does every few seconds.
            quiet = time.time() - self._run.state.changed_at()
            may_live = state.jobs and quiet < state.job.cluster.silence_limit + CLOCK_SLACK_SECONDS
            if may_live and not state.ending:
                raise RunOnOtherHost(f"It runs on {state.origin.host}.")
            return {job: JobStatus(slot, "stopped", "ENDED") for job, slot in state.jobs.items()}
        return seen

    def cancel(self, ids: Collection[str]) -> None:
        leaders = []
        for job_id in ids:
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                leaders.append(psutil.Process(int(job_id)))
                os.killpg(int(job_id), signal.SIGCONT)
                leaders[-1].terminate()
        deadline = time.monotonic() + _GRACE_SECONDS
        while (leaders := list(filter(_is_alive, leaders))) and time.monotonic() < deadline:
            time.sleep(0.05)
        for leader in leaders:
            with suppress(ProcessLookupError):
                os.killpg(leader.pid, signal.SIGKILL)

    def _tasks(self, state: State, slot: Slot) -> int:
        return trainer_ranks(state.job) if slot.role == "trainer" else 1

    def _script(self, state: State, slot: Slot, delay: float) -> str:
        share = local_share(state.job, slot, state.origin)
        index = f" {slot.index}" if slot != TRAINER else ""
        command = [state.origin.python, *job_env.role_arguments(self._run, slot.role)]
        lines = [
            "#!/bin/bash",
            f"# {slot}, in {self._tasks(state, slot)} process(es)",
            *([f"sleep {delay:g}"] if delay else []),
            f"export OMP_NUM_THREADS={share.threads}",
            f"export CUDA_VISIBLE_DEVICES={shlex.quote(','.join(share.gpus))}",
            *job_env.setup_lines(state),
            f"exec {shlex.join(command)}{index}",
        ]
        return "\n".join(lines) + "\n"

    def _start(self, state: State, slot: Slot, delay: float) -> str:
        """As submitit's LocalExecutor would, but with a session and environment of its own."""
        script = self._script(state, slot, delay)
        environment = job_env.clean_environment() | {
            "SUBMITIT_EXECUTOR": "local",
            # Not as an argument, which `ps` shows to every user.
            "HPC_RL_SCRIPT": script,
            "SUBMITIT_LOCAL_COMMAND": "bash -c 'eval \"unset HPC_RL_SCRIPT; $HPC_RL_SCRIPT\"'",
            "SUBMITIT_LOCAL_NTASKS": str(self._tasks(state, slot)),
            "SUBMITIT_LOCAL_TIMEOUT_S": "0",
            "SUBMITIT_LOCAL_SIGNAL_DELAY_S": "0",
            "SUBMITIT_LOCAL_WITH_SHELL": "",
            "SUBMITIT_STDERR_TO_STDOUT": "1",
            "SUBMITIT_LOCAL_START": secrets.token_hex(4),
        }
        name, logs = job_env.job_name(state, slot.role), self._run.logs(slot.role)
        leader = subprocess.Popen(
            [state.origin.python, "-Pm", _LEADER, name, str(slot.index), str(logs)],
            env=environment,
            start_new_session=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self._started.append(leader)
        return str(leader.pid)


def current_origin() -> SubmitOrigin:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    host, cluster = socket.gethostname(), cluster_from_environment()
    return SubmitOrigin(
        sys.executable, os.getcwd(), cores, visible_gpus(), host, enclosing_job(), cluster
    )


def is_on_other_host(state: State) -> bool:
    """Whether another host starts the run's processes itself, with no queue in between."""
    is_queued = state.job.cluster.executor == "slurm"
    return not is_queued and state.origin.host not in ("", socket.gethostname())


def _leads_a_session(pid: int) -> bool:
    """A leader's child has the same command line between its fork and its exec."""
    try:
        return os.getsid(pid) == pid
    except ProcessLookupError:
        return False


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
