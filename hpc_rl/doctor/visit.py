"""The doctor's short jobs: one with each role's options, or one for both where they are alike."""

import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec.structs import replace

from hpc_rl.cluster import sbatch, scripts
from hpc_rl.cluster.batch import Batch, batch_for
from hpc_rl.cluster.executor import LIVE, Refused, Request, SchedulerSilent
from hpc_rl.cluster.local import here
from hpc_rl.cluster.options import Options, given_options, gpus_per_node, in_force, mentions_gpus
from hpc_rl.cluster.resources import clusters_named, slurm_cluster
from hpc_rl.cluster.slurm import Slurm
from hpc_rl.doctor import probe, settings, survey
from hpc_rl.doctor.findings import Finding
from hpc_rl.fs.atomic import listing
from hpc_rl.roles.preview import unsubmitted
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
        config = survey.configuration(cluster := slurm_cluster(job, here()))
        partitions = survey.partitions(cluster, config)
    except SchedulerSilent as error:
        mend = "Run this on a login node. Without Slurm, `hpc-rl run` trains on this machine."
        yield Finding("fault", "Slurm", f"It does not answer: {error}", mend)
        return
    yield Finding("ok", "Slurm", f"Release {config['SLURM_VERSION']} answers.")
    yield from settings.judge(job, config, partitions)
    with ExitStack() as tidying:
        visits = []
        for roles, small in _small_jobs(job):
            try:
                visits.append(Visit(small, roles, tidying))
            except OSError as error:
                text = f"{Path(job.run_dir).parent} can't be written: {error.strerror}."
                yield Finding("fault", "filesystem", text, "Set run_dir or cluster.runs.")
                return
            except SchedulerSilent as error:
                yield Finding("fault", "Slurm", f"It does not answer: {error}", "Try again later.")
                return
            except Refused as error:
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


class Visit:
    """One job, in a folder beside where the run would be."""

    def __init__(self, job: Job, roles: list[Role], tidying: ExitStack) -> None:
        self._who = " and the ".join(roles)
        parent = Path(job.run_dir).parent
        parent.mkdir(parents=True, exist_ok=True)
        self._run = run = RunDir(tempfile.mkdtemp(prefix=".doctor-", dir=parent))
        tidying.callback(shutil.rmtree, run.path, ignore_errors=True)
        run.make_folders()
        program = ["-uPm", probe.__name__, str(run.path), *roles]

        def tried_on(nodes: int) -> tuple[int, State, Batch]:
            trainer = replace(job.trainer, sbatch=job.trainer.sbatch | {"nodes": str(nodes)})
            state = unsubmitted(replace(job, run_dir=str(run.path), trainer=trainer))
            batch = batch_for(run, state, Request("trainer"), program)
            # A trainer would have a task for each GPU of a whole node.
            batch.components[0]["ntasks-per-node"] = "1"
            # Some sites would queue a job that can never start.
            sbatch.try_only(batch)
            return nodes, state, batch

        try:
            self._nodes, state, batch = tried_on(2)
        except Refused:
            self._nodes, state, batch = tried_on(1)
        run.state.create(state)
        self._job_id = sbatch.submit(batch)
        self._state = replace(state, jobs={self._job_id: TRAINER})
        self._slurm = Slurm(run)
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
            with suppress(SchedulerSilent):
                seen = self._slurm.survey(self._state)[self._job_id]
                if seen.phase not in LIVE:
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
        with suppress(SchedulerSilent):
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
    if implied or in_force(given).get("gpus"):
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
