"""`hpc-rl doctor`: checks Slurm's configuration, then tries each role's options in a short job."""

import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec.structs import replace

from hpc_rl.cluster import job_env, resources
from hpc_rl.cluster.executors import LIVE_PHASES, JobRefused, JobRequest, SchedulerUnavailable
from hpc_rl.cluster.executors.local import current_origin
from hpc_rl.cluster.slurm import sbatch, site
from hpc_rl.cluster.slurm.executor import SlurmExecutor
from hpc_rl.cluster.slurm.options import probe_options, slurm_cluster
from hpc_rl.cluster.slurm.script import BatchScript, batch_script
from hpc_rl.doctor import probe
from hpc_rl.doctor.probe import Finding
from hpc_rl.fs.atomic import listing
from hpc_rl.launch.lifecycle import unsubmitted_state
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import TRAINER, Role, State
from hpc_rl.spec.job import Job

# What a checkpoint of a few billion parameters takes on a parallel filesystem.
_CHECKPOINT_SECONDS = 60


def examine(job: Job, show: Callable[[str], None]) -> Iterator[Finding]:
    try:
        config = site.read_config(slurm_cluster(job, current_origin()))
    except SchedulerUnavailable as error:
        fix = "Run this on a login node. Without Slurm, `hpc-rl run` trains on this machine."
        yield Finding("fault", "Slurm", f"It does not answer: {error}", fix)
        return
    yield Finding("ok", "Slurm", f"Release {config.version} answers.")
    yield from _check_config(job, config)
    with ExitStack() as cleanup:
        probe_jobs = []
        for roles in _probe_roles(job):
            try:
                probe_jobs.append(ProbeJob(job, roles, cleanup))
            except OSError as error:
                text = f"{Path(job.run_dir).parent} can't be written: {error.strerror}."
                yield Finding("fault", "filesystem", text, "Set run_dir or cluster.runs.")
                return
            except SchedulerUnavailable as error:
                yield Finding("fault", "Slurm", f"It does not answer: {error}", "Try again later.")
                return
            except JobRefused as error:
                fix = f"Fix {roles[0]}.sbatch or cluster.sbatch. See `hpc-rl init site`."
                text = f"Slurm refuses the {roles[0]} job: {error}"
                yield Finding("fault", "submission", text, fix)
        reported: set[Finding] = set()
        for probe_job in probe_jobs:
            for finding in probe_job.findings(show):
                if finding not in reported:
                    reported.add(finding)
                    yield finding


class ProbeJob:
    """One short job that runs `probe`, in a temporary folder beside where the run would be."""

    def __init__(self, job: Job, roles: list[Role], cleanup: ExitStack) -> None:
        self._who = " and the ".join(roles)
        parent = Path(job.run_dir).parent
        parent.mkdir(parents=True, exist_ok=True)
        self._run = run = RunDir(tempfile.mkdtemp(prefix=".doctor-", dir=parent))
        cleanup.callback(shutil.rmtree, run.path, ignore_errors=True)
        run.make_folders()
        program = ["-uPm", probe.__name__, str(run.path), *roles]

        def prepare(nodes: int) -> tuple[int, State, BatchScript]:
            small = replace(_as_probe(job, roles[0], nodes), run_dir=str(run.path))
            state = unsubmitted_state(small)
            batch = batch_script(run, state, JobRequest("trainer"), program)
            # Some sites would queue a job that can never start.
            sbatch.forecast_start(batch)
            return nodes, state, batch

        try:
            self._nodes, state, batch = prepare(2)
        except JobRefused:
            self._nodes, state, batch = prepare(1)
        run.state.create(state)
        self._job_id = sbatch.submit(batch)
        self._state = replace(state, jobs={self._job_id: TRAINER})
        self._slurm = SlurmExecutor(run)
        cleanup.callback(self._cancel)

    def findings(self, show: Callable[[str], None]) -> Iterator[Finding]:
        ending = self._wait(show)
        if self._nodes == 1:
            text = f"The {self._who} can have only one node, so no network was tested."
            yield Finding("note", "network", text)
        reports = [probe.report_of(self._run, rank) for rank in range(self._nodes)]
        yield from (finding for report in reports for finding in report.findings)
        if not all(report.complete for report in reports):
            yield self._unfinished(ending)

    def _wait(self, show: Callable[[str], None]) -> str:
        """Returns how the job has ended."""
        pause, shown = 1.0, ""
        while True:
            with suppress(SchedulerUnavailable):
                seen = self._slurm.job_statuses(self._state)[self._job_id]
                if seen.phase not in LIVE_PHASES:
                    return seen.state
                if shown != (shown := f"{seen.state.lower()} {seen.reason}".strip()):
                    show(f"Job {self._job_id}, with the options of the {self._who}: {shown}")
            time.sleep(pause)
            pause = min(1.3 * pause, self._slurm.poll_seconds)

    def _unfinished(self, ending: str) -> Finding:
        logs, subject = self._run.logs("trainer"), f"The job of the {self._who} ended as {ending}"
        if not (names := listing(logs)):
            fix = "Set run_dir or cluster.runs to a filesystem that the compute nodes share."
            return Finding("fault", "filesystem", f"{subject}, and wrote nothing in {logs}.", fix)
        tails = dict.fromkeys(job_env.log_tail(logs / name).strip() for name in names)
        return Finding(
            "fault",
            "interpreter",
            "\n".join([f"{subject} before its checks did. Its log ends:", *filter(None, tails)]),
            "The nodes must be able to run this Python with hpc-rl. Install it on a shared "
            "filesystem, or fix cluster.setup or cluster.container.",
        )

    def _cancel(self) -> None:
        with suppress(SchedulerUnavailable):
            self._slurm.cancel([self._job_id])


def _probe_roles(job: Job) -> list[list[Role]]:
    """One job tries both roles if they run together, or have the same options."""
    is_alike = _as_probe(job, "trainer", 1) == _as_probe(job, "rollout", 1)
    if resources.colocation_of(job) or is_alike:
        return [["trainer", "rollout"]]
    return [["trainer"], ["rollout"]]


def _as_probe(job: Job, role: Role, nodes: int) -> Job:
    """A job whose trainer has the role's options and image, but is small."""
    if container := job.cluster.container:
        image = (role == "rollout" and container.rollout_image) or container.image
        container = replace(container, image=image, rollout_image=None)
    cluster = replace(job.cluster, executor="slurm", layout="array", sbatch={}, container=container)
    trainer = replace(job.trainer, sbatch=probe_options(job, role, nodes))
    return replace(job, name="doctor", cluster=cluster, trainer=trainer)


def _check_config(job: Job, config: site.SlurmConfig) -> Iterator[Finding]:
    trainer = config.partitions_for(resources.options_for(job, "trainer"))
    replicas = []
    if not resources.colocation_of(job):
        replicas = config.partitions_for(resources.options_for(job, "rollout"))
    for partition in dict.fromkeys([*trainer, *replicas]):
        yield _check_preemption(partition, config.kill_wait, trains=partition in trainer)
    if job.cluster.layout == "het" and not config.starts_het_jobs:
        text = f"The scheduler is {config.scheduler}, which starts no heterogeneous job."
        yield Finding("fault", "layout", text, "Set cluster.layout: array.")
    slots, most = resources.rollout_slots(job), config.max_array_size
    if slots and slots[-1].index >= most:
        text = f"MaxArraySize is {most}, and the replicas' array would reach {slots[-1].index}."
        yield Finding("fault", "layout", text, "Use fewer replicas, or cluster.layout: het.")
    wasteful = any(each.whole_nodes for each in replicas)
    if wasteful and resources.replica_nodes(job) == job.cluster.replicas_per_node == 1:
        fix = "Ask for a node's GPUs in rollout.sbatch, and set cluster.replicas_per_node: fill."
        yield Finding("note", "layout", "Each replica is allotted a whole node.", fix)


def _check_preemption(partition: site.Partition, kill_wait: int, trains: bool) -> Finding:
    topic, mode = "preemption", partition.preemption
    subject = f"Jobs in partition {partition.name}"
    if not partition.preempts:
        return Finding("ok", topic, f"{subject} are not preempted.")
    if partition.suspends:
        text = f"{subject} are suspended ({mode}). They then look dead, but keep their GPUs."
        fix = "Use a partition that requeues or cancels, or raise cluster.silence_limit."
        return Finding("fault", topic, text, fix)
    notice = partition.grace + kill_wait
    text = f"{subject} get {notice} s of notice when they are preempted ({mode})."
    if trains and notice < _CHECKPOINT_SECONDS:
        fix = "If a checkpoint takes longer, steps are replayed: lower checkpoint.interval."
        return Finding("note", topic, text, fix)
    return Finding("ok", topic, text)
