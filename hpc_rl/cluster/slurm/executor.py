"""The Slurm executor. It uses only output formats that every release since 20.11 has."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime, timedelta

from hpc_rl.cluster import scripts
from hpc_rl.cluster.executors.base import (
    JobPhase,
    JobRefused,
    JobRequest,
    JobStatus,
    SchedulerUnavailable,
)
from hpc_rl.cluster.job_env import parse_duration
from hpc_rl.cluster.resources import options_for, slot_at, slurm_cluster
from hpc_rl.cluster.slurm.commands import run_command
from hpc_rl.cluster.slurm.options import hosts_of
from hpc_rl.cluster.slurm.script import batch_script
from hpc_rl.fs.atomic import is_listed
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import TRAINER, Role, Slot, State

_COLUMNS = "%i|%T|%L|%M|%N|%r"
_PHASES: dict[str, JobPhase] = {
    "PENDING": "queued",
    "RUNNING": "running",
    "COMPLETING": "ending",
    "CANCELLED": "cancelled",
    **dict.fromkeys(("REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"), "held"),
    **dict.fromkeys(("TIMEOUT", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL"), "stopped"),
    # A job with a good reason to exit says so itself, in a farewell.
    **dict.fromkeys(("COMPLETED", "FAILED", "OUT_OF_MEMORY", "DEADLINE"), "failed"),
}


class SlurmExecutor:
    queues = True
    pace = 15.0

    def __init__(self, run: RunDir) -> None:
        self._run = run

    def script(self, state: State, request: JobRequest) -> str:
        from hpc_rl.cluster.slurm.sbatch import render

        return render(batch_script(self._run, state, request))

    def submit(self, state: State, request: JobRequest) -> dict[str, Slot]:
        from hpc_rl.cluster.slurm.sbatch import submit

        request = request._replace(avoid=self._avoidable(state, request.role))
        job_id = submit(batch_script(self._run, state, request))
        if request.role == "trainer":
            return {job_id: TRAINER}
        return {f"{job_id}_{index}": slot_at(state.job, index) for index in request.indices}

    def survey(self, state: State) -> dict[str, JobStatus]:
        """squeue knows an ended job for a few minutes. Then sacct may, if the site has it."""
        seen = self._queue(state)
        forgotten = {job_id: slot for job_id, slot in state.jobs.items() if job_id not in seen}
        accounts = _accounting_records(state, forgotten) if forgotten else {}
        for job_id, slot in forgotten.items():
            name, nodes = accounts.get(job_id, ("", ""))
            phase = _PHASES.get(name, "unknown")
            if phase not in ("cancelled", "stopped", "failed"):
                # Only a cancel takes a job out of the queue before it has opened its log.
                began = is_listed(scripts.log_file(self._run, slot.role, job_id))
                name, phase = ("UNKNOWN", "unknown") if began else ("CANCELLED", "cancelled")
            seen[job_id] = JobStatus(slot, phase, name, nodes=nodes)
        return seen

    def cancel(self, ids: Collection[str]) -> None:
        state = self._run.state.read()
        if "mail-type" in options_for(state.job, "trainer"):
            self._spare_the_mail(state, ids)
        _ask(state, "scancel", "--quiet", *ids)

    def avoid_bad_nodes(self, state: State, ids: Collection[str]) -> None:
        for role in dict.fromkeys(state.jobs[job_id].role for job_id in ids):
            request = JobRequest(role, avoid=self._avoidable(state, role))
            components = batch_script(self._run, state, request).components
            for number, options in enumerate(components):
                part = f"+{number}" if len(components) > 1 else ""
                jobs = ",".join(f"{job}{part}" for job in ids if state.jobs[job].role == role)
                excluded = f"ExcNodeList={hosts_of(options, 'exclude')}"
                # It is refused for a job that has just started.
                with suppress(SchedulerUnavailable):
                    _ask(state, "scontrol", "update", f"JobId={jobs}", excluded)

    def is_being_cancelled(self, job_id: str) -> bool:
        """A cancel and a preemption send the same signals, but leave different marks."""
        marks = self._fields(job_id, "State:40,Reason:40,PreemptTime:40,RestartCnt:40", limit=5)
        restarts = os.environ.get("SLURM_RESTART_COUNT", "0")
        components = {tuple(line.split()) for line in marks.splitlines()}
        return components == {("COMPLETING", "None", "N/A", restarts)}

    def has_restarted(self, job_id: str, launch: str) -> bool:
        restarts = self._fields(job_id, "RestartCnt")
        return launch not in (f"{job_id}.{count}" for count in restarts.split())

    def _fields(self, job_id: str, fields: str, limit: float = 60) -> str:
        question = ("squeue", "--noheader", "--jobs", job_id, "--Format", fields)
        return _ask(self._run.state.read(), *question, limit=limit)

    def _avoidable(self, state: State, role: Role) -> tuple[str, ...]:
        """The bad nodes that the role's job can do without, the latest first.

        Slurm is the judge: it knows the user's nodelist, the partition and which nodes are down.
        """
        from hpc_rl.cluster.slurm.sbatch import forecast_start

        def can_run(avoid: tuple[str, ...]) -> bool:
            try:
                forecast = forecast_start(
                    batch_script(self._run, state, JobRequest(role, avoid=avoid))
                )
            except JobRefused:
                return False
            return role == "trainer" or not self._waits_for_own_job(state, forecast)

        every = tuple(bad.names for bad in reversed(state.bad_nodes))
        if len(every) > 1 and can_run(every):
            return every
        chosen: tuple[str, ...] = ()
        for names in every:
            if can_run((*chosen, names)):
                chosen += (names,)
        return chosen

    def _waits_for_own_job(self, state: State, forecast: str) -> bool:
        """Whether, by what `sbatch --test-only` said, a job needs a node that the run holds."""
        found = re.search(r"to start at (\d{4}-[\dT:-]+) .*on nodes (\S+)", forecast)
        if not found or datetime.fromisoformat(found[1]) < datetime.now() + timedelta(minutes=1):
            return False
        held = [job.nodes for job in self._queue(state).values() if job.phase == "running"]
        return bool(held) and not _hosts(found[2]).isdisjoint(_hosts(",".join(held)))

    def _spare_the_mail(self, state: State, ids: Collection[str]) -> None:
        """That a successor was never needed is no news."""
        for job_id in filter(str.isdecimal, ids):
            if not is_listed(scripts.log_file(self._run, "trainer", job_id)):
                with suppress(SchedulerUnavailable):
                    _ask(state, "scontrol", "update", f"JobId={job_id}", "MailType=NONE")

    def _queue(self, state: State) -> dict[str, JobStatus]:
        trainer, rollout = (scripts.job_name(state, role) for role in ("trainer", "rollout"))
        table = _ask(
            state, "squeue", "--noheader", "--all", "--array", "--states=all",
            f"--name={trainer},{rollout}", f"--user={self._run.owner()}", f"--format={_COLUMNS}",
        )  # fmt: skip
        return _parse_jobs(state, table.splitlines())


class WholeQueue:
    """Every user's live jobs on the default cluster, from one question. Raises SchedulerSilent."""

    def __init__(self) -> None:
        self._lines: dict[str, list[str]] = {}
        table = run_command(
            "squeue", "--noheader", "--all", "--array", f"--format=%U %j|{_COLUMNS}"
        )
        for line in table.splitlines():
            owner_and_name, _, columns = line.partition("|")
            self._lines.setdefault(owner_and_name, []).append(columns)

    def jobs_of(self, run: RunDir, state: State) -> dict[str, JobStatus]:
        if slurm_cluster(state.job, state.origin):
            return {}
        keys = (f"{run.owner()} {scripts.job_name(state, r)}" for r in ("trainer", "rollout"))
        return _parse_jobs(state, [line for key in keys for line in self._lines.get(key, [])])


def _ask(state: State, *command: str, limit: float = 60) -> str:
    return run_command(*command, cluster=slurm_cluster(state.job, state.origin), limit=limit)


def _parse_jobs(state: State, lines: list[str]) -> dict[str, JobStatus]:
    seen = {}
    hosts: dict[str, list[str]] = {}
    for line in lines:
        job_id, name, left, used, nodes, reason = line.split("|", 5)
        job_id, _, component = job_id.partition("+")
        index = job_id.partition("_")[2]
        if index and not index.isdecimal():
            continue  # The remains of a cancelled array, as in 12_[0-3].
        slot = state.jobs.get(job_id) or (slot_at(state.job, int(index)) if index else TRAINER)
        # Such as CONFIGURING or SUSPENDED: alive, and not at work.
        phase = (
            "held"
            if "held" in reason.lower() and name == "PENDING"
            else _PHASES.get(name, "queued")
        )
        reason = "" if reason == "None" else reason
        hosts.setdefault(job_id, []).extend(filter(None, [nodes]))
        if component in ("", "0"):
            seen[job_id] = JobStatus(
                slot, phase, name, reason, parse_duration(left), time_used=parse_duration(used)
            )
    return {job_id: each._replace(nodes=",".join(hosts[job_id])) for job_id, each in seen.items()}


def _accounting_records(state: State, ids: Collection[str]) -> dict[str, tuple[str, str]]:
    """Each job's state and nodes."""
    columns = "--format=JobID,State,NodeList"
    try:
        table = _ask(state, "sacct", "-nXP", columns, f"--jobs={','.join(ids)}")
    except SchedulerUnavailable:
        return {}
    # A state may have more words, as in "CANCELLED by 1000". A heterogeneous job is 12+0, 12+1.
    rows = re.findall(r"^([\d_]+)(?:\+0)?\|(\w+).*\|(.*)", table, re.MULTILINE)
    return {job: (name, nodes.removeprefix("None assigned")) for job, name, nodes in rows}


def _hosts(hostlist: str) -> set[str]:
    return set(run_command("scontrol", "show", "hostnames", hostlist).split())
