"""Reading Slurm's queue and accounting, in output formats that every release since 20.11 has.

Each job's comment names its run, so that runs are found without searching folders. Anybody can
write any comment, so a path from one is only a hint, to be opened with care.
"""

import os
import re
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

from hpc_rl.cluster import job_env
from hpc_rl.cluster.executors import JobPhase, JobStatus, SchedulerUnavailable
from hpc_rl.cluster.resources import slot_at
from hpc_rl.cluster.slurm.commands import cluster_from_environment, parse_duration, run_command
from hpc_rl.cluster.slurm.options import slurm_cluster
from hpc_rl.fs.atomic import is_listed
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import State

_MARK = re.compile(r"(?:^| )hpc-rl=(/[\w./%~-]*)$", re.MULTILINE | re.ASCII)
_JOB_ID = re.compile(r"\d+(?:[_+]\d+)?", re.ASCII)
_COLUMNS = "%j|%i|%T|%L|%M|%N|%r"
_PHASES: dict[str, JobPhase] = {
    "PENDING": "queued",
    "RUNNING": "running",
    "COMPLETING": "ending",
    "CANCELLED": "cancelled",
    **dict.fromkeys(("REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"), "held"),
    **dict.fromkeys(("TIMEOUT", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL"), "stopped"),
    # A job with a good reason to exit records that reason itself.
    **dict.fromkeys(("COMPLETED", "FAILED", "OUT_OF_MEMORY", "DEADLINE"), "failed"),
}
# Why a job is queued, by Slurm's name for the reason. The first pattern that matches applies.
_QUEUE_REASONS = {
    "Priority": "jobs of higher priority are ahead",
    "Resources": "it is next, once nodes are free",
    "Dependency": "it waits for another job",
    "DependencyNeverSatisfied": "the job that it waits for has failed, so it will never start",
    "BeginTime": "its start is delayed, as for two minutes after a requeue",
    "ReqNodeNotAvail*": "nodes are down or reserved; before maintenance, a shorter time may fit",
    "Nodes required*": "nodes are down, or kept for another partition",
    "Reservation": "its reservation has not begun",
    "Partition[DI]*": "the partition is closed",
    "Partition*": "it asks for more than the partition allows, so it will never start",
    "*PerJob*": "it asks for more than one job may have, so it will never start",
    "JobArrayTaskLimit": "the array's limit on running tasks is reached",
    "Assoc*": "your account is at a limit",
    "QOS*": "you are at a limit of the QOS",
    "Max*": "you are at a limit of the QOS",
}


def queued_jobs(run: RunDir, state: State) -> dict[str, JobStatus]:
    """The run's jobs that squeue knows."""
    names = ",".join(job_env.roles_by_job_name(state))
    table = run_on_cluster(
        state, "squeue", "--noheader", "--all", "--array", "--states=all",
        f"--name={names}", f"--user={run.owner()}", f"--format={_COLUMNS}",
    )  # fmt: skip
    return _parse_jobs(state, table.splitlines())


def forgotten_jobs(run: RunDir, state: State, ids: list[str]) -> dict[str, JobStatus]:
    """How jobs ended that squeue no longer knows."""
    records, ended = _accounting_records(state, ids) if ids else {}, {}
    for job_id in ids:
        slot, (name, nodes) = state.jobs[job_id], records.get(job_id, ("", ""))
        phase = _PHASES.get(name, "unknown")
        if phase not in ("cancelled", "stopped", "failed"):
            # Only a cancel takes a job out of the queue before it has opened its log.
            began = is_listed(job_env.log_file(run, slot.role, job_id))
            name, phase = ("UNKNOWN", "unknown") if began else ("CANCELLED", "cancelled")
        ended[job_id] = JobStatus(slot, phase, name, nodes=nodes)
    return ended


class WholeQueue:
    """Every user's live jobs on the default cluster, from one call of squeue."""

    def __init__(self) -> None:
        self._lines: dict[str, list[str]] = {}
        table = run_command("squeue", "--noheader", "--all", "--array", f"--format=%U {_COLUMNS}")
        for line in table.splitlines():
            self._lines.setdefault(line.partition("|")[0], []).append(line.partition(" ")[2])

    def jobs_of(self, run: RunDir, state: State) -> dict[str, JobStatus]:
        if slurm_cluster(state.job, state.origin):
            return {}
        keys = (f"{run.owner()} {name}" for name in job_env.roles_by_job_name(state))
        return _parse_jobs(state, [line for key in keys for line in self._lines.get(key, [])])


def why_queued(reason: str) -> str:
    """Slurm's reason and its meaning, in brackets after a space. Empty if Slurm gives none."""
    meanings = (meaning for name, meaning in _QUEUE_REASONS.items() if fnmatch(reason, name))
    return f" ({': '.join(filter(None, [reason, next(meanings, '')]))})" if reason else ""


def run_on_cluster(state: State, *command: str, limit: float = 60) -> str:
    return run_command(*command, cluster=slurm_cluster(state.job, state.origin), limit=limit)


def run_comment(run: Path, users_own: str = "") -> str:
    return f"{users_own} hpc-rl={quote(os.fsencode(run))}".lstrip()


def runs_in_queue() -> list[Path]:
    """The runs of all users, as far as Slurm shows their jobs. Raises SchedulerUnavailable."""
    return _runs_from("squeue", "--noheader", "--all", "--format=%k")


def run_of_job(job_id: str) -> Path | None:
    """For an id such as 12, 12_3 or 12+1. sacct knows ended jobs, where it stores comments."""
    if not _JOB_ID.fullmatch(job_id):
        return None
    for query in (
        ("squeue", "--noheader", "--all", "--states=all", "--format=%k"),
        ("sacct", "-nXP", "--format=Comment"),
    ):
        with suppress(SchedulerUnavailable):
            if runs := _runs_from(*query, f"--jobs={job_id}"):
                return runs[0]
    return None


def _runs_from(*query: str) -> list[Path]:
    return _runs_in(run_command(*query, cluster=cluster_from_environment()))


def _runs_in(comments: str) -> list[Path]:
    paths = {os.fsdecode(unquote_to_bytes(path)) for path in _MARK.findall(comments)}
    return sorted(Path(path) for path in paths if "\0" not in path)


def _parse_jobs(state: State, lines: list[str]) -> dict[str, JobStatus]:
    seen, roles = {}, job_env.roles_by_job_name(state)
    hosts: dict[str, list[str]] = {}
    for line in lines:
        job_name, job_id, name, left, used, nodes, reason = line.split("|", 6)
        job_id, _, component = job_id.partition("+")
        index = job_id.partition("_")[2]
        if index and not index.isdecimal():
            continue  # The remains of a cancelled array, as in 12_[0-3].
        slot = state.jobs.get(job_id) or slot_at(state.job, int(index or 0), roles[job_name])
        # Any other state, such as CONFIGURING or SUSPENDED, means alive but not working.
        phase = _PHASES.get(name, "queued")
        if name == "PENDING" and "held" in reason.lower():
            phase = "held"
        reason = "" if reason == "None" else reason
        hosts.setdefault(job_id, []).extend(filter(None, [nodes]))
        if component in ("", "0"):
            seen[job_id] = JobStatus(
                slot, phase, name, reason, parse_duration(left),
                time_used=parse_duration(used), suspended=name in ("SUSPENDED", "STOPPED"),
            )  # fmt: skip
    return {job_id: each._replace(nodes=",".join(hosts[job_id])) for job_id, each in seen.items()}


def _accounting_records(state: State, ids: list[str]) -> dict[str, tuple[str, str]]:
    """Each job's state and nodes."""
    columns = "--format=JobID,State,NodeList"
    try:
        table = run_on_cluster(state, "sacct", "-nXP", columns, f"--jobs={','.join(ids)}")
    except SchedulerUnavailable:
        return {}
    # A state may have more words, as in "CANCELLED by 1000". A heterogeneous job is 12+0, 12+1.
    rows = re.findall(r"^([\d_]+)(?:\+0)?\|(\w+).*\|(.*)", table, re.MULTILINE)
    return {job: (name, nodes.removeprefix("None assigned")) for job, name, nodes in rows}
