"""What a Slurm job's script asks for and runs."""

import math
import shlex
from collections.abc import Collection, Sequence
from typing import NamedTuple

from hpc_rl.cluster import resources, scripts
from hpc_rl.cluster.comments import comment_naming
from hpc_rl.cluster.executor import Request
from hpc_rl.cluster.inside import JOB_VARIABLE
from hpc_rl.cluster.options import ONLY_AT_FIRST, Options, hosts_of
from hpc_rl.cluster.steps import log_pattern, note_rank_nodes, note_time_left, step
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import State

# Slurm sets these to the first component's, and srun would take them for the second's too.
_FORGET_THE_FIRST = "unset SLURM_MEM_PER_{CPU,GPU,NODE} SLURM_{CPUS,TRES}_PER_TASK"
# Their step is also cancelled when the trainer's has ended, which is no failure.
_FAIL = """{ kill -0 $$ 2>&- && echo "The replicas failed: see their logs." >&2 && kill $$; }"""
# sbatch gives a later component these options of the first, unless it has its own.
_CARRIED_OVER = ("exclude", "reservation")


class Batch(NamedTuple):
    # Several in a heterogeneous job.
    components: list[Options]
    setup: list[str]
    command: str


def batch_for(
    run: RunDir, state: State, request: Request, program: Sequence[str] | None = None
) -> Batch:
    """`program` is Python's arguments, for a trainer job that is to run something else."""
    job, options = state.job, _options(run, state, request)
    heals = not (program or job.cluster.is_confined)
    is_trainer = request.role == "trainer"
    job_id = "$SLURM_JOB_ID" if is_trainer else "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
    tasks = resources.trainer_ranks(job) if is_trainer else resources.replica_nodes(job)
    cores = f"SLURM_CPUS_ON_NODE * SLURM_JOB_NUM_NODES / {tasks}"
    setup = [
        f"export {JOB_VARIABLE}={job_id}",
        *([note_time_left(job_id)] if is_trainer and job.cluster.is_confined else []),
        f"export OMP_NUM_THREADS=${{SLURM_CPUS_PER_TASK:-$(({cores}))}}",
        *(_report_failure(run, state) if heals else []),
        *scripts.preamble(state),
        *(note_rank_nodes(job) if is_trainer else []),
    ]
    if not is_trainer:
        return Batch([options], setup, f'exec {step(run, state, "rollout")} "$SLURM_ARRAY_TASK_ID"')
    if job.cluster.layout == "het":
        return _heterogeneous(run, state, request, options, setup)
    return Batch([options], setup, _last(state, step(run, state, "trainer", program=program)))


def _report_failure(run: RunDir, state: State) -> list[str]:
    """If the set-up lines end the script, no other job may be running to replace this one."""
    command = shlex.join([state.origin.python, *scripts.program(run, "setup-failed")])
    # The exec that follows the set-up lines clears both. TERM is Slurm's doing, and no failure.
    return [f"trap {shlex.quote(command)} EXIT", "trap 'trap - EXIT; exit 143' TERM"]


def _heterogeneous(
    run: RunDir, state: State, request: Request, trainer: Options, setup: list[str]
) -> Batch:
    """A step for each component. The job ends with the trainer's, and fails with the replicas'."""
    replicas = _named(run, state, Request("rollout", avoid=request.avoid))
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
        _FORGET_THE_FIRST,
        f"{{ {threads}{step(run, state, 'rollout', '--het-group=1')} 0 || {_FAIL}; }} &",
        _last(state, step(run, state, "trainer", "--het-group=0")),
    ]
    return Batch([trainer, replicas], setup, "\n".join(steps))


def _last(state: State, trainer: str) -> str:
    """Only the trainer that completes the run exits with 0. It may be unable to cancel spares."""
    if not state.job.cluster.is_confined:
        return f"exec {trainer}"
    names = (shlex.quote(scripts.job_name(state, role)) for role in ("trainer", "rollout"))
    cancels = (f'scancel --quiet --user="$UID" --state=PENDING --name={name}' for name in names)
    return "\n".join([f"{trainer} || exit", *cancels, "exit 0"])


def _named(run: RunDir, state: State, request: Request) -> Options:
    role, options = request.role, resources.options_for(state.job, request.role)
    if not request.by_hand:
        options = {name: value for name, value in options.items() if name not in ONLY_AT_FIRST}
    if cluster := resources.slurm_cluster(state.job, state.origin):
        options["clusters"] = cluster
    if request.avoid:
        options["exclude"] = ",".join(filter(None, [hosts_of(options, "exclude"), *request.avoid]))
    options["job-name"] = scripts.job_name(state, role)
    if "comment" not in state.job.cluster.drop_options:
        options["comment"] = comment_naming(run.path, str(options.get("comment", "")))
    return options


def _options(run: RunDir, state: State, request: Request) -> Options:
    options = _named(run, state, request)
    job_id = "%j" if request.role == "trainer" else "%A_%a"
    options["output"] = "/".join(log_pattern(run, request.role, job_id, rank="0"))
    if request.role == "rollout":
        options["array"] = _ranges(request.indices)
    if request.delay:
        options["begin"] = f"now+{math.ceil(request.delay)}"
    # A task follows its own forerunner if that has ended well, and otherwise the whole array.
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
