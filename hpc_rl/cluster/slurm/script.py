"""A Slurm job's script: its options, its set-up lines and the srun line that starts a role."""

import math
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from hpc_rl.cluster import job_env, resources
from hpc_rl.cluster.executors import JobRequest
from hpc_rl.cluster.job_env import JOB_VARIABLE, TIME_VARIABLE
from hpc_rl.cluster.slurm import options as sbatch
from hpc_rl.cluster.slurm.options import Options
from hpc_rl.cluster.slurm.queue import run_comment
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import Role, State
from hpc_rl.spec.job import Job

_SRUN = ("srun", "--unbuffered", "--export=ALL", "--kill-on-bad-exit=1", "--open-mode=append")
_ON_RANK_NODES = ' --distribution=arbitrary --nodelist="$rank_nodes"'
# Slurm sets these to the first component's, and srun would take them for the second's too.
_UNSET_FIRST_COMPONENT = "unset SLURM_MEM_PER_{CPU,GPU,NODE} SLURM_{CPUS,TRES}_PER_TASK"
# The replicas' step is also cancelled when the trainer's has ended, which is no failure.
_FAIL = """{ kill -0 $$ 2>&- && echo "The replicas failed: see their logs." >&2 && kill $$; }"""
# sbatch gives a later component these options of the first, unless it has its own.
_CARRIED_OVER = ("exclude", "reservation")


class BatchScript(NamedTuple):
    """The parts of a script for sbatch."""

    # Several in a heterogeneous job.
    components: list[Options]
    setup: list[str]
    command: str


def batch_script(
    run: RunDir, state: State, request: JobRequest, program: Sequence[str] | None = None
) -> BatchScript:
    """`program` is Python's arguments, to run once a node in place of the trainer."""
    job, options = resources.job_of(state.job, request.role), _job_options(run, state, request)
    if program:
        # A trainer would have a task for each GPU of a whole node.
        options["ntasks-per-node"] = "1"
    reports_failure = not (program or job.cluster.is_confined)
    is_trainer = request.role == "trainer"
    job_id = "$SLURM_JOB_ID" if is_trainer else "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
    tasks = resources.trainer_ranks(job) if is_trainer else resources.replica_nodes(job)
    cores = f"SLURM_CPUS_ON_NODE * SLURM_JOB_NUM_NODES / {tasks}"
    threads, size_lines = f"${{SLURM_CPUS_PER_TASK:-$(({cores}))}}", []
    if is_trainer and (sizes := _trainer_sizes(state, request)):
        each = sbatch.int_option(options, "ntasks-per-node")
        threads = str(options.get("cpus-per-task") or f"$((SLURM_CPUS_ON_NODE / {each}))")
        options, size_lines = sbatch.for_any_size(options, sizes), _size_lines(sizes, each)
    setup = [
        f"export {JOB_VARIABLE}={job_id}",
        *([time_left_line(job_id)] if is_trainer and job.cluster.is_confined else []),
        f"export OMP_NUM_THREADS={threads}",
        *size_lines,
        *(_setup_failure_traps(run, state) if reports_failure else []),
        *job_env.setup_lines(state),
        *(_rank_nodes_lines(job) if is_trainer else []),
    ]
    if not is_trainer:
        command = f'exec {srun_command(run, state, request.role)} "$SLURM_ARRAY_TASK_ID"'
    elif resources.layout_of(job) == "het":
        return _heterogeneous(run, state, request, options, setup)
    else:
        command = _trainer_lines(state, srun_command(run, state, "trainer", program=program))
    return BatchScript([options], setup, command)


def _trainer_sizes(state: State, request: JobRequest) -> list[int]:
    """In the other layouts, the replicas' places rest on the fewest nodes."""
    if resources.layout_of(state.job) != "array":
        return []
    sizes = resources.trainer_sizes(state.job, state.inputs.least_trainer_ranks)
    return [nodes for nodes in sizes if nodes >= request.least_nodes] or sizes[-1:]


def _size_lines(sizes: list[int], ranks_per_node: int) -> list[str]:
    """They tell srun how many ranks to start, on the nodes that the job has got."""
    tasks = [
        f"export SLURM_NTASKS_PER_NODE={ranks_per_node}",
        f"export SLURM_{{NTASKS,NPROCS}}=$((SLURM_JOB_NUM_NODES * {ranks_per_node}))",
    ]
    if sizes == list(range(sizes[0], sizes[-1] + 1)):
        return tasks
    # Before 23.02 Slurm takes no list of sizes. So a job of another size gives some nodes back.
    listed = " ".join(map(str, sizes))
    return [
        f'for size in {listed}; do [ $size -gt "$SLURM_JOB_NUM_NODES" ] || nodes=$size; done',
        # scontrol writes scripts into its working directory.
        '[ "$nodes" = "$SLURM_JOB_NUM_NODES" ] || (scratch=$(mktemp -d) && cd "$scratch" && '
        'scontrol update JobId="$SLURM_JOB_ID" NumNodes="$nodes"; rm -rf "$scratch") || true',
        "unset SLURM_{JOB_,}NODELIST SLURM_{TASKS,JOB_CPUS}_PER_NODE",
        "export SLURM_{JOB_NUM_,N}NODES=$nodes",
        *tasks,
    ]


def _setup_failure_traps(run: RunDir, state: State) -> list[str]:
    """If the set-up lines end the script, no other job may be running to replace this one."""
    command = shlex.join([state.origin.python, *job_env.role_arguments(run, "setup-failed")])
    # The exec after the set-up lines clears both traps. TERM comes from Slurm, and is no failure.
    return [f"trap {shlex.quote(command)} EXIT", "trap 'trap - EXIT; exit 143' TERM"]


def _heterogeneous(
    run: RunDir, state: State, request: JobRequest, trainer: Options, setup: list[str]
) -> BatchScript:
    """A step for each component. The job ends with the trainer's, and fails with the replicas'."""
    replicas = _component_options(run, state, JobRequest("rollout", avoid=request.avoid))
    replicas["job-name"] = trainer["job-name"]
    replicas |= {name: "" for name in _CARRIED_OVER if name in trainer and name not in replicas}
    # They end together, so they have one time limit.
    if limit := trainer.get("time") or replicas.get("time"):
        trainer["time"] = replicas["time"] = limit
    cores = "${SLURM_JOB_CPUS_PER_NODE_HET_GROUP_1%%[^0-9]*} * SLURM_JOB_NUM_NODES_HET_GROUP_1"
    threads = f"OMP_NUM_THREADS=$(({cores} / {replicas['ntasks']})) "
    if "OMP_NUM_THREADS" in state.job.cluster.env:
        threads = ""
    steps = [
        _UNSET_FIRST_COMPONENT,
        f"{{ {threads}{srun_command(run, state, 'rollout', '--het-group=1')} 0 || {_FAIL}; }} &",
        _trainer_lines(state, srun_command(run, state, "trainer", "--het-group=0")),
    ]
    return BatchScript([trainer, replicas], setup, "\n".join(steps))


def _trainer_lines(state: State, trainer: str) -> str:
    """Only the trainer that completes the run exits with 0. It may be unable to cancel spares."""
    if not state.job.cluster.is_confined:
        return f"exec {trainer}"
    names = map(shlex.quote, job_env.roles_by_job_name(state))
    cancels = (f'scancel --quiet --user="$UID" --state=PENDING --name={name}' for name in names)
    return "\n".join([f"{trainer} || exit", *cancels, "exit 0"])


def _component_options(run: RunDir, state: State, request: JobRequest) -> Options:
    role, options = request.role, resources.options_for(state.job, request.role)
    if not request.by_hand:
        options = {name: v for name, v in options.items() if name not in sbatch.START_CONDITIONS}
    if cluster := sbatch.slurm_cluster(state.job, state.origin):
        options["clusters"] = cluster
    if request.avoid:
        excluded = [sbatch.hosts_of(options, "exclude"), *request.avoid]
        options["exclude"] = ",".join(filter(None, excluded))
    options["job-name"] = job_env.job_name(state, role)
    if "comment" not in state.job.cluster.drop_options:
        options["comment"] = run_comment(run.path, str(options.get("comment", "")))
    return options


def _job_options(run: RunDir, state: State, request: JobRequest) -> Options:
    options = _component_options(run, state, request)
    job_id = "%j" if request.role == "trainer" else "%A_%a"
    options["output"] = "/".join(_log_pattern(run, request.role, job_id, rank="0"))
    if request.role != "trainer":
        options["array"] = _ranges(request.indices)
    if request.least_nodes:
        # After a preemption it would wait for as many nodes again. Its successor takes any size.
        options |= {"no-requeue": True}
        options.pop("requeue", None)
    if request.delay:
        options["begin"] = f"now+{math.ceil(request.delay)}"
    # An array task waits for its own predecessor to succeed, or else for that whole array to end.
    ends = ["afterany"] if request.role == "trainer" else ["aftercorr", "afterany"]
    waits = [
        str(options.get("dependency", "")),
        "?".join(f"after:{job_id}" for job_id in request.after_start),
        "?".join(f"{end}:{request.after_end}" for end in ends if request.after_end),
    ]
    if any(waits):
        # Slurm can't mix "or" with "and". The trainer already waits for what the user named.
        ours = "?" in waits[0] and waits[1]
        options["dependency"] = ours or ",".join(filter(None, waits))
    return options


def _ranges(indices: Collection[int]) -> str:
    every = set(indices)
    firsts = sorted(index for index in every if index - 1 not in every)
    lasts = sorted(index for index in every if index + 1 not in every)
    return ",".join(f"{a}-{b}" if a < b else str(a) for a, b in zip(firsts, lasts, strict=True))


def srun_command(
    run: RunDir, state: State, role: Role, *flags: str, program: Sequence[str] | None = None
) -> str:
    """A shell command. But for the trainer's, it takes the index of its first replica after it."""
    job, srun = state.job, [*_SRUN, *flags]
    options = resources.options_for(job, role)
    if "cpus-per-task" in options:  # Since 22.05 srun doesn't inherit it.
        srun.append(f"--cpus-per-task={options['cpus-per-task']}")
    spans_nodes = resources.layout_of(job) == "array" and resources.replica_nodes(job) > 1
    if role == "rollout" and spans_nodes:
        srun.append("--wait=15")  # End a replica's other nodes once its first has ended.
    name = "node" if role == "rollout" and _is_supervised(job) else role
    command = [*_python_command(run, state, role), *(program or job_env.role_arguments(run, name))]
    folder, file = _log_pattern(run, role, f"${{{JOB_VARIABLE}}}", "%t")
    placed = _ON_RANK_NODES if role == "trainer" and _is_spread_by_slurm(job) else ""
    output = f"--output={shlex.quote(folder)}/{file}"
    return f"{shlex.join(srun)}{placed} {output} {shlex.join(command)}"


def _rank_nodes_lines(job: Job) -> list[str]:
    """Lines for a trainer's script, if Slurm chooses how many of its GPUs each node has.

    gpus-per-task puts a task beside each GPU, but hides the node's others, which NCCL needs. So a
    first step finds out where the tasks go, and the ranks are sent there with no binding.
    """
    lines = [
        "rank_nodes=$(srun --export=ALL printenv SLURMD_NODENAME | sort | paste -sd,)",
        "unset SLURM_{{GPUS,TRES}_PER_TASK,{GPU,TRES}_BIND}{,_{HET,PACK}_GROUP_0}",
    ]
    return lines if _is_spread_by_slurm(job) else []


def time_left_line(job_id: str, *flags: str) -> str:
    """A line that exports the job's time left, for processes that may not see squeue."""
    left = f"$({shlex.join(['squeue', *flags])} --noheader --jobs={job_id} --format=%L | tail -n 1)"
    return f'export {TIME_VARIABLE}="$(date +%s) {left}"'


def _log_pattern(run: RunDir, role: Role, job_id: str, rank: str) -> tuple[str, str]:
    """The folder and the name of a log, as Slurm's --output takes them."""
    path = job_env.log_file(run, role, job_id, rank)
    return str(path.parent).replace("%", "%%"), path.name


def _is_spread_by_slurm(job: Job) -> bool:
    """Whether the trainer's tasks were tied to GPUs by us, and not by the user."""
    is_tied = "gpus-per-task" in resources.options_for(job, "trainer")
    return is_tied and not sbatch.binds_trainer_gpus(job) and job.cluster.executor != "allocation"


def _is_supervised(job: Job) -> bool:
    """Whether a supervisor forks the job's replicas. If not, a dead replica gets a new job."""
    several = resources.replica_nodes(job) * resources.replicas_per_node(job) > 1
    return several or resources.layout_of(job) == "het" or job.cluster.is_confined


def _python_command(run: RunDir, state: State, role: Role) -> list[str]:
    """The interpreter, preceded by whatever starts it in the site's container."""
    if not (container := state.job.cluster.container):
        return [state.origin.python]
    image = (role != "trainer" and container.rollout_image) or container.image
    workdir, mounts = state.origin.workdir, [*_mounted_folders(run, state), *container.mounts]
    if container.runtime == "pyxis":
        pairs = ",".join(mount if ":" in mount else f"{mount}:{mount}" for mount in mounts)
        plugin = {"image": image, "mounts": pairs, "workdir": workdir}
        flags = [f"--container-{name}={value}" for name, value in plugin.items()]
        return [*flags, *container.args, container.python]
    gpus = ["--nv"] if sbatch.mentions_gpus(resources.options_for(state.job, role)) else []
    binds = [f"--bind={mount}" for mount in mounts]
    runtime = [container.runtime, "exec", *gpus, f"--pwd={workdir}", *binds, *container.args]
    return [*runtime, image, container.python]


def _mounted_folders(run: RunDir, state: State) -> list[str]:
    """The folders that the run reads or writes, except any that lies inside another."""
    folders = {run.path, Path(state.origin.workdir), *(Path(file).parent for file in state.copies)}
    folders |= set(map(Path, [*state.job.sandbox.mounts, *filter(None, [state.job.sandbox.image])]))
    inputs = [state.inputs, *state.inputs.served.values()]
    for model in (Path(each.model) for each in inputs if each.model):
        # The files of a snapshot in the hub's cache are links to ../../blobs.
        folders.add(model.parent.parent if model.parent.name == "snapshots" else model)
    return sorted(str(folder) for folder in folders if folders.isdisjoint(folder.parents))
