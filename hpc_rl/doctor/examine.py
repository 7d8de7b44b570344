"""The doctor's short jobs: one with each role's options, or one for both where they are alike."""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec.structs import replace

from hpc_rl.cluster import resources, scripts
from hpc_rl.cluster.executors.base import LIVE_PHASES, JobRefused, JobRequest, SchedulerUnavailable
from hpc_rl.cluster.executors.local import current_origin
from hpc_rl.cluster.resources import clusters_named, slurm_cluster
from hpc_rl.cluster.slurm import sbatch, site
from hpc_rl.cluster.slurm.executor import SlurmExecutor
from hpc_rl.cluster.slurm.options import (
    Options,
    effective,
    given_options,
    gpus_per_node,
    mentions_gpus,
)
from hpc_rl.cluster.slurm.script import BatchScript, batch_script
from hpc_rl.cluster.slurm.site import Partition
from hpc_rl.doctor import examine as settings
from hpc_rl.doctor import probe
from hpc_rl.doctor.probe import Finding
from hpc_rl.fs.atomic import listing
from hpc_rl.launch.dry_run import unsubmitted_state
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import TRAINER, Role, State
from hpc_rl.spec.job import Job

# The options that say how large a job is and when it runs, and not whether it can.
_LEFT_OUT = (
    *("ntasks", "nodelist", "time-min", "hold", "begin", "dependency", "deadline", "job-name"),
    *("mail-type", "mail-user", "comment", "gpus", "ntasks-per-gpu"),
)
_COUNT = {"gpus-per-node": r"(^|[:,])\d+(?=,|$)", "gres": r"(\bgpu:(?:[^:,]+:)?)\d+(?=,|$)"}


def examine(job: Job, show: Callable[[str], None]) -> Iterator[Finding]:
    try:
        config = site.configuration(cluster := slurm_cluster(job, current_origin()))
        partitions = site.partitions(cluster, config)
    except SchedulerUnavailable as error:
        mend = "Run this on a login node. Without Slurm, `hpc-rl run` trains on this machine."
        yield Finding("fault", "Slurm", f"It does not answer: {error}", mend)
        return
    yield Finding("ok", "Slurm", f"Release {config['SLURM_VERSION']} answers.")
    yield from settings.judge(job, config, partitions)
    with ExitStack() as tidying:
        visits = []
        for roles, small in _small_jobs(job):
            try:
                visits.append(ProbeJob(small, roles, tidying))
            except OSError as error:
                text = f"{Path(job.run_dir).parent} can't be written: {error.strerror}."
                yield Finding("fault", "filesystem", text, "Set run_dir or cluster.runs.")
                return
            except SchedulerUnavailable as error:
                yield Finding("fault", "Slurm", f"It does not answer: {error}", "Try again later.")
                return
            except JobRefused as error:
                mend = f"Mend {roles[0]}.sbatch or cluster.sbatch. See `hpc-rl init site`."
                yield Finding(
                    "fault", "submission", f"Slurm refuses the {roles[0]} job: {error}", mend
                )
        said: set[Finding] = set()
        for visit in visits:
            for finding in visit.findings(show):
                if finding not in said:
                    said.add(finding)
                    yield finding


class ProbeJob:
    """One job, in a folder beside where the run would be."""

    def __init__(self, job: Job, roles: list[Role], tidying: ExitStack) -> None:
        self._who = " and the ".join(roles)
        parent = Path(job.run_dir).parent
        parent.mkdir(parents=True, exist_ok=True)
        self._run = run = RunDir(tempfile.mkdtemp(prefix=".doctor-", dir=parent))
        tidying.callback(shutil.rmtree, run.path, ignore_errors=True)
        run.make_folders()
        program = ["-uPm", probe.__name__, str(run.path), *roles]

        def tried_on(nodes: int) -> tuple[int, State, BatchScript]:
            trainer = replace(job.trainer, sbatch=job.trainer.sbatch | {"nodes": str(nodes)})
            state = unsubmitted_state(replace(job, run_dir=str(run.path), trainer=trainer))
            batch = batch_script(run, state, JobRequest("trainer"), program)
            # A trainer would have a task for each GPU of a whole node.
            batch.components[0]["ntasks-per-node"] = "1"
            # Some sites would queue a job that can never start.
            sbatch.forecast_start(batch)
            return nodes, state, batch

        try:
            self._nodes, state, batch = tried_on(2)
        except JobRefused:
            self._nodes, state, batch = tried_on(1)
        run.state.create(state)
        self._job_id = sbatch.submit(batch)
        self._state = replace(state, jobs={self._job_id: TRAINER})
        self._slurm = SlurmExecutor(run)
        tidying.callback(self._cancel)

    def findings(self, show: Callable[[str], None]) -> Iterator[Finding]:
        ending = self._wait(show)
        if self._nodes == 1:
            yield Finding(
                "note", "network", f"The {self._who} can have one node, so no two were tried."
            )
        reports = [probe.report_of(self._run, rank) for rank in range(self._nodes)]
        yield from (finding for report in reports for finding in report.findings)
        if not all(report.complete for report in reports):
            yield self._unfinished(ending)

    def _wait(self, show: Callable[[str], None]) -> str:
        """Returns how the job has ended."""
        pause, shown = 1.0, ""
        while True:
            with suppress(SchedulerUnavailable):
                seen = self._slurm.survey(self._state)[self._job_id]
                if seen.phase not in LIVE_PHASES:
                    return seen.state
                if shown != (shown := f"{seen.state.lower()} {seen.reason}".strip()):
                    show(f"Job {self._job_id}, with the options of the {self._who}: {shown}")
            time.sleep(pause)
            pause = min(1.3 * pause, self._slurm.pace)

    def _unfinished(self, ending: str) -> Finding:
        logs, subject = self._run.logs("trainer"), f"The job of the {self._who} ended as {ending}"
        if not (names := listing(logs)):
            mend = "Set run_dir or cluster.runs to a filesystem that the compute nodes share."
            return Finding("fault", "filesystem", f"{subject}, and wrote nothing in {logs}.", mend)
        tails = dict.fromkeys(scripts.log_tail(logs / name).strip() for name in names)
        return Finding(
            "fault",
            "interpreter",
            "\n".join([f"{subject} before its checks did. Its log ends:", *filter(None, tails)]),
            "The nodes must be able to run this Python with hpc-rl. Install it on a shared "
            "filesystem, or mend cluster.setup or cluster.container.",
        )

    def _cancel(self) -> None:
        with suppress(SchedulerUnavailable):
            self._slurm.cancel([self._job_id])


def _small_jobs(job: Job) -> list[tuple[list[Role], Job]]:
    """Each is shaped as a trainer, with what a role would have."""
    found: list[tuple[list[Role], Job]] = []
    for role in settings.roles_with_nodes(job):
        container = job.cluster.container
        if container:
            image = (role == "rollout" and container.rollout_image) or container.image
            container = replace(container, image=image, rollout_image=None)
        cluster = replace(
            job.cluster, executor="slurm", layout="array", sbatch={}, container=container
        )
        trainer = replace(job.trainer, sbatch=_small_options(job, role))
        small = replace(job, name="doctor", cluster=cluster, trainer=trainer)
        if job.cluster.layout == "colocated":
            found.append((["trainer", "rollout"], small))
        elif found and found[0][1] == small:
            found[0][0].append(role)
        else:
            found.append(([role], small))
    return found


def _small_options(job: Job, role: Role) -> Options:
    """One task and one GPU a node, except where only whole nodes may be asked for."""
    given = given_options(job, role)
    options = {name: value for name, value in given.items() if name not in _LEFT_OUT}
    implied = role == "rollout" and job.model and not mentions_gpus(given)
    if implied or effective(given).get("gpus"):
        options["gpus-per-node"] = "1"
    elif (
        gpus_per_node(given, 1)
        and not given.get("exclusive")
        and job.cluster.replicas_per_node == 1
    ):
        for name in options.keys() & {"gpus-per-node", "gres"}:
            options[name] = re.sub(_COUNT[name], r"\g<1>1", str(options[name]))
    if clusters := clusters_named(job):
        options["clusters"] = clusters[0]
    return options | {"nodes": False, "ntasks-per-node": "1", "time": "10"}


# MERGED: What Slurm's configuration means for a job's runs.

# What a checkpoint of a few billion parameters takes on a parallel filesystem.
_CHECKPOINT_SECONDS = 60


def roles_with_nodes(job: Job) -> list[Role]:
    return ["trainer"] if job.cluster.layout == "colocated" else ["trainer", "rollout"]


def judge(job: Job, config: dict[str, str], partitions: list[Partition]) -> Iterator[Finding]:
    roles = roles_with_nodes(job)
    used = {role: list(_used_by(job, role, partitions)) for role in roles}
    for partition in dict.fromkeys(each for role in roles for each in used[role]):
        yield _preemption(partition, config, trains=partition in used["trainer"])
    if job.cluster.layout == "het" and "backfill" not in config["SchedulerType"]:
        text = f"The scheduler is {config['SchedulerType']}, which starts no heterogeneous job."
        yield Finding("fault", "layout", text, "Set cluster.layout: array.")
    slots, most = resources.rollout_slots(job), int(config["MaxArraySize"])
    if slots and slots[-1].index >= most:
        text = f"MaxArraySize is {most}, and the replicas' array would reach {slots[-1].index}."
        yield Finding("fault", "layout", text, "Use fewer replicas, or cluster.layout: het.")
    wasteful = any(each.whole_nodes for each in used.get("rollout", ()))
    if wasteful and resources.replica_nodes(job) == job.cluster.replicas_per_node == 1:
        mend = "Ask for a node's GPUs in rollout.sbatch, and set cluster.replicas_per_node: fill."
        yield Finding("note", "layout", "Each replica is allotted a whole node.", mend)


def _used_by(job: Job, role: Role, partitions: list[Partition]) -> Iterator[Partition]:
    named = resources.options_for(job, role).get("partition") or os.environ.get("SBATCH_PARTITION")
    for partition in partitions:
        if partition.name in str(named).split(",") if named else partition.is_default:
            yield partition


def _preemption(partition: Partition, config: dict[str, str], trains: bool) -> Finding:
    topic, mode = "preemption", partition.preemption
    subject = f"Jobs in partition {partition.name}"
    if mode == "OFF":
        return Finding("ok", topic, f"{subject} are not preempted.")
    if "SUSPEND" in mode or mode == "GANG":
        return Finding(
            "fault",
            topic,
            f"{subject} are suspended ({mode}). Frozen jobs pass for dead, and keep their GPUs.",
            "Use a partition that requeues or cancels, or raise cluster.silence_limit.",
        )
    notice = partition.grace + int(config["KillWait"].split()[0])
    text = f"{subject} get {notice} s of notice when they are preempted ({mode})."
    if trains and notice < _CHECKPOINT_SECONDS:
        mend = "If a checkpoint takes longer, steps are replayed: lower checkpoint.interval."
        return Finding("note", topic, text, mend)
    return Finding("ok", topic, text)
