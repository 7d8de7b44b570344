"""The srun line that starts a role's processes, in a container if the site has one."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from hpc_rl.cluster import resources, scripts
from hpc_rl.cluster.inside import JOB_VARIABLE, TIME_VARIABLE
from hpc_rl.cluster.options import given_options, in_force, mentions_gpus
from hpc_rl.cluster.trainer_tasks import binds_gpus
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import Role, State
from hpc_rl.spec.job import Job

_SRUN = ("srun", "--unbuffered", "--export=ALL", "--kill-on-bad-exit=1", "--open-mode=append")
_ON_THOSE_NODES = ' --distribution=arbitrary --nodelist="$rank_nodes"'


def step(
    run: RunDir, state: State, role: Role, *flags: str, program: Sequence[str] | None = None
) -> str:
    """A shell command. The rollout role's takes the index of its first replica after it."""
    job, srun = state.job, [*_SRUN, *flags]
    options = resources.options_for(job, role)
    if "cpus-per-task" in options:  # Since 22.05 srun doesn't inherit it.
        srun.append(f"--cpus-per-task={options['cpus-per-task']}")
    if (
        role == "rollout"
        and resources.layout_of(job) == "array"
        and resources.replica_nodes(job) > 1
    ):
        srun.append("--wait=15")  # A replica's other nodes go when its first has.
    name = "node" if role == "rollout" and _is_supervised(job) else role
    command = [*_python(run, state, role), *(program or scripts.program(run, name))]
    folder, file = log_pattern(run, role, f"${{{JOB_VARIABLE}}}", "%t")
    placed = _ON_THOSE_NODES if role == "trainer" and _is_spread_by_slurm(job) else ""
    output = f"--output={shlex.quote(folder)}/{file}"
    return f"{shlex.join(srun)}{placed} {output} {shlex.join(command)}"


def note_rank_nodes(job: Job) -> list[str]:
    """Lines for a trainer's script, if Slurm chooses how many of its GPUs each node has.

    gpus-per-task puts a task beside each GPU, but hides the node's others, which NCCL needs. So a
    first step finds out where the tasks go, and the ranks are sent there with no binding.
    """
    lines = [
        "rank_nodes=$(srun --export=ALL printenv SLURMD_NODENAME | sort | paste -sd,)",
        "unset SLURM_{{GPUS,TRES}_PER_TASK,{GPU,TRES}_BIND}{,_{HET,PACK}_GROUP_0}",
    ]
    return lines if _is_spread_by_slurm(job) else []


def note_time_left(job_id: str, *flags: str) -> str:
    """A line for a script whose processes may not be able to ask."""
    left = f"$({shlex.join(['squeue', *flags])} --noheader --jobs={job_id} --format=%L | tail -n 1)"
    return f'export {TIME_VARIABLE}="$(date +%s) {left}"'


def log_pattern(run: RunDir, role: Role, job_id: str, rank: str) -> tuple[str, str]:
    """The folder and the name."""
    path = scripts.log_file(run, role, job_id, rank)
    return str(path.parent).replace("%", "%%"), path.name


def _is_spread_by_slurm(job: Job) -> bool:
    """Whether the trainer's tasks were tied to GPUs by us, and not by the user."""
    is_tied = "gpus-per-task" in resources.options_for(job, "trainer")
    is_ours = not binds_gpus(in_force(given_options(job, "trainer")))
    return is_tied and is_ours and job.cluster.executor != "allocation"


def _is_supervised(job: Job) -> bool:
    """Otherwise a job is one replica's process, and another job takes its place if it dies."""
    several = resources.replica_nodes(job) * resources.replicas_per_node(job) > 1
    return several or resources.layout_of(job) == "het" or job.cluster.is_confined


def _python(run: RunDir, state: State, role: Role) -> list[str]:
    """With whatever must come between srun's own options and the interpreter."""
    if not (container := state.job.cluster.container):
        return [state.origin.python]
    image = (role == "rollout" and container.rollout_image) or container.image
    workdir, mounts = state.origin.workdir, [*_folders(run, state), *container.mounts]
    if container.runtime == "pyxis":
        pairs = ",".join(mount if ":" in mount else f"{mount}:{mount}" for mount in mounts)
        plugin = {"image": image, "mounts": pairs, "workdir": workdir}
        flags = [f"--container-{name}={value}" for name, value in plugin.items()]
        return [*flags, *container.args, container.python]
    gpus = ["--nv"] if mentions_gpus(resources.options_for(state.job, role)) else []
    binds = [f"--bind={mount}" for mount in mounts]
    runtime = [container.runtime, "exec", *gpus, f"--pwd={workdir}", *binds, *container.args]
    return [*runtime, image, container.python]


def _folders(run: RunDir, state: State) -> list[str]:
    """Those that the run reads or writes, less any that lies inside another."""
    folders = {run.path, Path(state.origin.workdir), *(Path(file).parent for file in state.copies)}
    if state.inputs.model:
        # The files of a snapshot in the hub's cache are links to ../../blobs.
        model = Path(state.inputs.model)
        folders.add(model.parent.parent if model.parent.name == "snapshots" else model)
    return sorted(str(folder) for folder in folders if folders.isdisjoint(folder.parents))
