"""The executor for Slurm's queue. It imports `sbatch`, and so submitit, only when it submits."""

import re
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime, timedelta

from hpc_rl.cluster import job_env
from hpc_rl.cluster.executors import JobRefused, JobRequest, JobStatus, SchedulerUnavailable
from hpc_rl.cluster.resources import options_for, slot_at
from hpc_rl.cluster.slurm.commands import restart_count, run_command
from hpc_rl.cluster.slurm.options import hosts_of
from hpc_rl.cluster.slurm.queue import forgotten_jobs, queued_jobs, run_on_cluster
from hpc_rl.cluster.slurm.script import batch_script
from hpc_rl.fs.atomic import is_listed
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import OTHER_TRAINER, TRAINER, Role, Slot, State


class SlurmExecutor:
    """Submits, lists and cancels a run's batch jobs."""

    queues = True
    poll_seconds = 15.0

    def __init__(self, run: RunDir) -> None:
        self._run = run

    def script(self, state: State, request: JobRequest) -> str:
        from hpc_rl.cluster.slurm.sbatch import render

        return render(batch_script(self._run, state, request))

    def submit(self, state: State, request: JobRequest) -> dict[str, Slot]:
        from hpc_rl.cluster.slurm.sbatch import submit

        request = request._replace(avoid=self._avoidable_nodes(state, request.role))
        job_id = submit(batch_script(self._run, state, request))
        if request.role == "trainer":
            return {job_id: OTHER_TRAINER if request.least_nodes else TRAINER}
        return {f"{job_id}_{n}": slot_at(state.job, n, request.role) for n in request.indices}

    def forecast_start(self, state: State, request: JobRequest) -> str:
        """What Slurm says of when the job would start. Raises as `submit` does, but queues none."""
        from hpc_rl.cluster.slurm.sbatch import forecast_start

        return forecast_start(batch_script(self._run, state, request))

    def job_statuses(self, state: State) -> dict[str, JobStatus]:
        """squeue knows an ended job for a few minutes. Then sacct may, if the site has it."""
        seen = queued_jobs(self._run, state)
        return seen | forgotten_jobs(self._run, state, [j for j in state.jobs if j not in seen])

    def cancel(self, ids: Collection[str]) -> None:
        state = self._run.state.read()
        if "mail-type" in options_for(state.job, "trainer"):
            self._suppress_mail(state, ids)
        run_on_cluster(state, "scancel", "--quiet", *ids)

    def avoid_bad_nodes(self, state: State, jobs: dict[str, JobStatus]) -> None:
        ids = [job_id for job_id, status in jobs.items() if status.state == "PENDING"]
        for role in dict.fromkeys(state.jobs[job_id].role for job_id in ids):
            request = JobRequest(role, avoid=self._avoidable_nodes(state, role))
            components = batch_script(self._run, state, request).components
            for number, options in enumerate(components):
                part = f"+{number}" if len(components) > 1 else ""
                listed = ",".join(f"{job}{part}" for job in ids if state.jobs[job].role == role)
                excluded = f"ExcNodeList={hosts_of(options, 'exclude')}"
                # It is refused for a job that has just started.
                with suppress(SchedulerUnavailable):
                    run_on_cluster(state, "scontrol", "update", f"JobId={listed}", excluded)

    def is_being_cancelled(self, job_id: str) -> bool:
        """A cancel and a preemption send the same signals, but show differently in squeue."""
        fields = self._fields(job_id, "State:40,Reason:40,PreemptTime:40,RestartCnt:40", limit=5)
        components = {tuple(line.split()) for line in fields.splitlines()}
        return components == {("COMPLETING", "None", "N/A", restart_count())}

    def has_restarted(self, job_id: str, launch: str) -> bool:
        restarts = self._fields(job_id, "RestartCnt")
        return launch not in (f"{job_id}.{count}" for count in restarts.split())

    def _fields(self, job_id: str, fields: str, limit: float = 60) -> str:
        query = ("squeue", "--noheader", "--jobs", job_id, "--Format", fields)
        return run_on_cluster(self._run.state.read(), *query, limit=limit)

    def _avoidable_nodes(self, state: State, role: Role) -> tuple[str, ...]:
        """The bad nodes that the role's job can do without, the latest first.

        Slurm decides, since it knows the user's nodelist, the partition and which nodes are down.
        """

        def can_run(avoid: tuple[str, ...]) -> bool:
            try:
                forecast = self.forecast_start(state, JobRequest(role, avoid=avoid))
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
        jobs = queued_jobs(self._run, state).values()
        held = [job.nodes for job in jobs if job.phase == "running"]
        return bool(held) and not _hosts(found[2]).isdisjoint(_hosts(",".join(held)))

    def _suppress_mail(self, state: State, ids: Collection[str]) -> None:
        """Nobody wants a mail about a successor that was never needed."""
        for job_id in filter(str.isdecimal, ids):
            if not is_listed(job_env.log_file(self._run, "trainer", job_id)):
                with suppress(SchedulerUnavailable):
                    run_on_cluster(state, "scontrol", "update", f"JobId={job_id}", "MailType=NONE")


def _hosts(hostlist: str) -> set[str]:
    return set(run_command("scontrol", "show", "hostnames", hostlist).split())
