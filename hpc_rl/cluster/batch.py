"""What a Slurm job's script asks for and runs."""

import math
import shlex
from collections.abc import Collection
from typing import NamedTuple

from hpc_rl.cluster import resources, scripts
from hpc_rl.cluster.executor import Request
from hpc_rl.cluster.inside import JOB_VARIABLE
from hpc_rl.cluster.options import Options
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import Role, State

# The user's say on when the run starts. It doesn't bind the jobs that keep the run going.
_ONLY_AT_FIRST = ("hold", "begin", "dependency")
_SRUN = ("srun", "--unbuffered", "--export=ALL", "--kill-on-bad-exit=1", "--open-mode=append")


class Batch(NamedTuple):
    # Several in a heterogeneous job.
    components: list[Options]
    setup: list[str]
    command: str


def batch_for(run: RunDir, state: State, request: Request) -> Batch:
    job, options = state.job, _options(run, state, request)
    tasks = resources.trainer_ranks if request.role == "trainer" else resources.replica_nodes
    cores = f"SLURM_CPUS_ON_NODE * SLURM_JOB_NUM_NODES / {tasks(job)}"
    setup = [
        f"export OMP_NUM_THREADS=${{SLURM_CPUS_PER_TASK:-$(({cores}))}}",
        *scripts.preamble(state),
    ]
    if request.role == "rollout":
        return Batch([options], setup, f"exec {_array_step(run, state)}")
    if job.cluster.layout == "het":
        return _heterogeneous(run, state, options, setup)
    srun = _srun(run, state, "trainer", "%j")
    return Batch([options], setup, f"exec {srun} {scripts.command(run, state, 'trainer')}")


def _array_step(run: RunDir, state: State) -> str:
    spans = resources.replica_nodes(state.job) > 1
    # A replica's other nodes go when its first has.
    srun = _srun(run, state, "rollout", "%A_%a", *(["--wait=10"] if spans else []))
    alone = not spans and resources.replicas_per_node(state.job) == 1
    command = scripts.command(run, state, "rollout" if alone else "node")
    return f'{srun} {command} "$SLURM_ARRAY_TASK_ID"'


def _heterogeneous(run: RunDir, state: State, trainer: Options, setup: list[str]) -> Batch:
    """A step for each component. The job ends with the trainer's, and fails with the replicas'."""
    replicas = resources.options_for(state.job, "rollout")
    replicas = {name: value for name, value in replicas.items() if name not in _ONLY_AT_FIRST}
    # They end together, so they have one time limit.
    if limit := trainer.get("time") or replicas.get("time"):
        trainer["time"] = replicas["time"] = limit
    replicas["job-name"] = trainer["job-name"]
    cores = "${SLURM_JOB_CPUS_PER_NODE_HET_GROUP_1%%[^0-9]*} * SLURM_JOB_NUM_NODES_HET_GROUP_1"
    threads = f"OMP_NUM_THREADS=$(({cores} / {replicas['ntasks']})) "
    if "OMP_NUM_THREADS" in state.job.cluster.env:
        threads = ""
    # In the second component, %j is an id that nothing else goes by.
    job_id = f"${{{JOB_VARIABLE}}}"
    steps = [
        f"export {JOB_VARIABLE}=$SLURM_JOB_ID",
        f"{{ {threads}{_srun(run, state, 'rollout', job_id, '--het-group=1')} "
        f"{scripts.command(run, state, 'node')} 0 || kill $$; }} &",
        f"exec {_srun(run, state, 'trainer', job_id, '--het-group=0')} "
        f"{scripts.command(run, state, 'trainer')}",
    ]
    return Batch([trainer, replicas], setup, "\n".join(steps))


def _options(run: RunDir, state: State, request: Request) -> Options:
    options = resources.options_for(state.job, request.role)
    if not request.by_hand:
        options = {name: value for name, value in options.items() if name not in _ONLY_AT_FIRST}
    options["job-name"] = scripts.job_name(state, request.role)
    job_id = "%j" if request.role == "trainer" else "%A_%a"
    options["output"] = "/".join(_log_pattern(run, request.role, job_id, rank="0"))
    if request.role == "rollout":
        options["array"] = _ranges(request.indices)
    if request.delay:
        options["begin"] = f"now+{math.ceil(request.delay)}"
    waits = [
        str(options.get("dependency", "")),
        "?".join(f"after:{job_id}" for job_id in request.after_start),
        f"afterany:{request.after_end}" if request.after_end else "",
    ]
    if any(waits):
        # Slurm can't mix "or" with "and". The trainer already waits for what the user named.
        ours = "?" in waits[0] and waits[1]
        options["dependency"] = ours or ",".join(filter(None, waits))
    return options


def _srun(run: RunDir, state: State, role: Role, job_id: str, *flags: str) -> str:
    """`job_id` is for the logs' names: a pattern of Slurm's, or a variable of the script's."""
    options, words = resources.options_for(state.job, role), [*_SRUN, *flags]
    if "cpus-per-task" in options:  # Since 22.05 srun doesn't inherit it.
        words.append(f"--cpus-per-task={options['cpus-per-task']}")
    folder, name = _log_pattern(run, role, job_id, rank="%t")
    return f"{shlex.join(words)} --output={shlex.quote(folder)}/{name}"


def _log_pattern(run: RunDir, role: Role, job_id: str, rank: str) -> tuple[str, str]:
    path = scripts.log_file(run, role, job_id, rank)
    return str(path.parent).replace("%", "%%"), path.name


def _ranges(indices: Collection[int]) -> str:
    every = set(indices)
    firsts = sorted(index for index in every if index - 1 not in every)
    lasts = sorted(index for index in every if index + 1 not in every)
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))
