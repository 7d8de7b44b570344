"""The executor for an allocation that the user holds, as from salloc."""

import re

from hpc_rl.cluster import job_env, resources
from hpc_rl.cluster.executors import (
    JobRefused,
    JobRequest,
    JobStatus,
    RunOnOtherHost,
    SchedulerUnavailable,
)
from hpc_rl.cluster.executors.local import LocalExecutor, is_on_other_host
from hpc_rl.cluster.job_env import JOB_VARIABLE, in_a_job
from hpc_rl.cluster.slurm.commands import run_command
from hpc_rl.cluster.slurm.options import Options, gpu_total, int_option, task_count
from hpc_rl.cluster.slurm.script import srun_command, time_left_line
from hpc_rl.errors import BadInput
from hpc_rl.rundir.state import TRAINER, Ending, Slot, State, SubmitOrigin
from hpc_rl.spec.job import Job

# The options that say what a step takes of the allocation. The others are for the queue.
_SHAPE = (
    *("nodes", "ntasks", "ntasks-per-node", "nodelist", "exclude", "cpus-per-gpu", "gres"),
    *("gpus", "gpus-per-node", "gpus-per-task", "gpu-bind"),
)
# srun kills its tasks at once on TERM, but passes USR1 on, which also tells them to stop.
_AWAIT = """\
trap 'kill -USR1 $!' TERM
while kill -0 $! 2>/dev/null; do wait $!; done"""


class AllocationExecutor(LocalExecutor):
    """Runs each job as a local process that starts a step in the allocation with srun."""

    poll_seconds = 3.0

    def submit(self, state: State, request: JobRequest) -> dict[str, Slot]:
        if not _is_running(state.origin):
            reason = f"Allocation {state.origin.allocation} has ended. Resume in a new one."
            self._run.end(Ending("interrupted", reason))
            raise JobRefused(reason)
        return super().submit(state, request)

    def job_statuses(self, state: State) -> dict[str, JobStatus]:
        origin = state.origin
        if not is_on_other_host(state):
            return super().job_statuses(state)
        if state.jobs and (in_a_job() or _is_running(origin)):
            raise RunOnOtherHost(f"It runs in allocation {origin.allocation}, from {origin.host}.")
        return {job_id: JobStatus(slot, "stopped", "ENDED") for job_id, slot in state.jobs.items()}

    def _tasks(self, state: State, slot: Slot) -> int:
        return 1

    def _script(self, state: State, slot: Slot, delay: float) -> str:
        options, allocation = resources.options_for(state.job, slot.role), state.origin.allocation
        # Otherwise the first step would take all of a node's cores and memory.
        flags = [f"--jobid={allocation}", "--exact", "--mem=0"]
        cluster = [f"--clusters={name}" for name in [state.origin.slurm_cluster] if name]
        flags += cluster
        flags += ["--job-name=" + job_env.job_name(state, slot.role)]
        flags += [f"--{name}={options[name]}" for name in _SHAPE if name in options]
        if not gpu_total(options):
            flags.append("--gres=none")
        index = f" {slot.index}" if slot != TRAINER else ""
        lines = [
            "#!/bin/bash",
            f"# {slot}, in allocation {allocation}",
            *([f"sleep {delay:g}"] if delay else []),
            f"export {JOB_VARIABLE}=$SUBMITIT_LOCAL_JOB_ID SUBMITIT_EXECUTOR=slurm",
            time_left_line(allocation, *cluster),
            f"export OMP_NUM_THREADS={_cpus(options) // task_count(options) or 1}",
            *job_env.setup_lines(state),
            f"{srun_command(self._run, state, slot.role, *flags)}{index} &",
            _AWAIT,
        ]
        return "\n".join(lines) + "\n"


def check_allocation(job: Job, origin: SubmitOrigin) -> None:
    """Refuses a job that is larger than the allocation, since its steps would wait for ever."""
    if not origin.allocation:
        raise BadInput(
            "cluster.executor is allocation, but this shell is in none. Use salloc first, or add "
            "cluster.executor=slurm."
        )
    query = ("scontrol", "--details", "show", "job", origin.allocation)
    try:
        shown = run_command(*query, cluster=origin.slurm_cluster)
    except SchedulerUnavailable as error:
        raise BadInput(f"Allocation {origin.allocation} can't be inspected: {error}") from None
    slots = (TRAINER, *resources.rollout_slots(job), *resources.served_slots(job))
    steps = [resources.options_for(job, slot.role) for slot in slots]
    nodes, cpus = (int(re.findall(rf"Num{name}=(\d+)", shown)[0]) for name in ("Nodes", "CPUs"))
    gres = "".join(re.findall(r"^\s*JOB_GRES=(.*)", shown, re.MULTILINE))
    gpus = sum(map(int, re.findall(r"\bgpu:(?:[^:,\s]+:)?(\d+)", gres)))
    amounts = {
        "node(s)": (max(int_option(each, "nodes") for each in steps), nodes),
        "CPU(s)": (sum(map(_cpus, steps)), cpus),
        "GPU(s)": (sum(map(gpu_total, steps)), gpus),
    }
    for what, (needed, held) in amounts.items():
        if needed > held:
            raise BadInput(
                f"The job needs {needed} {what}, but allocation {origin.allocation} has {held}. "
                "Ask for a larger one, or lower rollout.backend or the sbatch options."
            )


def _is_running(origin: SubmitOrigin) -> bool:
    query = ("squeue", "--noheader", "-j", origin.allocation, "--format=%T")
    try:
        return "RUNNING" in run_command(*query, cluster=origin.slurm_cluster)
    except SchedulerUnavailable as error:
        if "Invalid job id" in str(error):
            return False
        raise


def _cpus(options: Options) -> int:
    if "cpus-per-gpu" in options and gpu_total(options):
        return int_option(options, "cpus-per-gpu") * gpu_total(options)
    return int_option(options, "cpus-per-task") * task_count(options)
