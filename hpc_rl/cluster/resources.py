"""What each job asks for and where each replica goes, as pure functions of the job file."""

from typing import NamedTuple

from hpc_rl.cluster import resources
from hpc_rl.cluster.slurm.options import (
    Options,
    effective,
    given_options,
    gpu_total,
    gpus_per_node,
    gpus_per_task,
    int_option,
    mentions_gpus,
    node_count,
    task_count,
    with_site_gpu_option,
)
from hpc_rl.cluster.slurm.shapes import trainer_tasks
from hpc_rl.errors import BadInput
from hpc_rl.rundir.state import TRAINER, Role, Slot, State, SubmitOrigin
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.backend import parse_backend
from hpc_rl.spec.sections.cluster import JobLayout


def replica_count(job: Job) -> int:
    """Those that only evaluate come first, so that `scale` leaves their indices alone."""
    return job.eval.replicas + parse_backend(job.rollout.backend).replicas


def layout_of(job: Job) -> JobLayout:
    """Only sbatch makes heterogeneous jobs."""
    is_unqueued = job.cluster.executor in ("local", "allocation")
    return "array" if is_unqueued and job.cluster.layout == "het" else job.cluster.layout


def replica_nodes(job: Job) -> int:
    """How many nodes one replica spans."""
    return 1 if job.cluster.executor == "local" else int_option(job.rollout.sbatch, "nodes")


def replicas_per_node(job: Job) -> int:
    """How many replicas share the process that Slurm starts on a node."""
    wanted = job.cluster.replicas_per_node
    if job.cluster.executor == "local" or replica_nodes(job) > 1:
        return 1
    if wanted == "fill":
        return max(1, gpus_asked(job) // parse_backend(job.rollout.backend).tp)
    return wanted


def rollout_nodes(job: Job) -> int:
    """How many nodes the replicas take in all, if Slurm puts no two of their tasks on one."""
    if job.cluster.executor == "local":
        return 1
    if job.cluster.layout == "colocated":
        ranks = replica_count(job) * parse_backend(job.rollout.backend).tp
        return -(-ranks // ranks_per_node(job))
    return -(-replica_count(job) // replicas_per_node(job)) * replica_nodes(job)


def rollout_slots(job: Job) -> list[Slot]:
    """The jobs that hold replicas and no trainer."""
    if layout_of(job) != "array":
        return []
    return [slot_at(job, first) for first in range(0, replica_count(job), replicas_per_node(job))]


def slot_at(job: Job, first_replica: int) -> Slot:
    return Slot("rollout", first_replica, replicas_per_node(job))


def options_for(job: Job, role: Role) -> Options:
    """The user's sbatch options for a role, and the least that its shape needs besides."""
    if role == "trainer":
        given = with_site_gpu_option(effective(given_options(job, role)), job.cluster)
        return with_site_gpu_option(
            effective(given | trainer_tasks(given, job.cluster)), job.cluster
        )
    given = _replica_options(job)
    shape = (_component_shape if layout_of(job) == "het" else _task_shape)(job, given)
    return with_site_gpu_option(effective(given | shape), job.cluster)


def slurm_cluster(job: Job, origin: SubmitOrigin) -> str:
    """Where all of a run's Slurm commands go. Empty for the default cluster."""
    return next(iter(clusters_named(job)), origin.slurm_cluster)


def clusters_named(job: Job) -> list[str]:
    named = (given_options(job, role).get("clusters") for role in ("trainer", "rollout"))
    return list(dict.fromkeys(str(name) for name in named if name))


def trainer_ranks(job: Job) -> int:
    return task_count(options_for(job, "trainer"))


def ranks_per_node(job: Job) -> int:
    nodes = 1 if job.cluster.executor == "local" else node_count(options_for(job, "trainer"))
    return -(-trainer_ranks(job) // nodes)


def gpus_asked(job: Job) -> int:
    """On each of the replicas' nodes, by the user's own options."""
    given = given_options(job, "rollout")
    return gpus_per_task(given) or gpus_per_node(given, replica_nodes(job))


def gpus_needed(job: Job) -> int:
    """On each of the replicas' nodes."""
    return parse_backend(job.rollout.backend).tp * replicas_per_node(job) // replica_nodes(job)


def _replica_options(job: Job) -> Options:
    """A replica is one task however many GPUs it has, so it gets the CPUs of all their tasks."""
    given = given_options(job, "rollout")
    if given.get("ntasks-per-gpu") and given.get("cpus-per-task"):
        cpus = int_option(given, "ntasks-per-gpu") * int_option(given, "cpus-per-task")
        given |= {"cpus-per-gpu": str(cpus), "cpus-per-task": False}
    return given | {"ntasks-per-gpu": False}


def _task_shape(job: Job, given: Options) -> Options:
    """Of one task of the array."""
    shape = _one_process_a_node(replica_nodes(job))
    if job.family == "lm" and not mentions_gpus(given):
        shape["gpus-per-node"] = str(gpus_needed(job))
    return shape


def _component_shape(job: Job, given: Options) -> Options:
    """Of all the replicas at once. They share nodes, unless the options count by the node."""
    tasks = rollout_nodes(job)
    by_the_node = (
        gpus_per_node(given, 1) or "exclusive" in effective(given) or job.cluster.gpu_option
    )
    if by_the_node or replica_nodes(job) * replicas_per_node(job) > 1:
        shape = _task_shape(job, given) | _one_process_a_node(tasks)
        if total := given.get("gpus"):
            kind, colon, _ = str(total).rpartition(":")
            shape["gpus"] = f"{kind}{colon}{gpus_asked(job) * tasks}"
        return shape
    shape = {"nodes": False, "ntasks": str(tasks), "ntasks-per-node": False}
    if job.family == "lm" and not mentions_gpus(given):
        shape["gpus-per-task"] = str(gpus_needed(job))
    return shape


def _one_process_a_node(nodes: int) -> Options:
    return {"nodes": str(nodes), "ntasks": str(nodes), "ntasks-per-node": nodes > 1 and "1"}


class LocalShare(NamedTuple):
    """What each process of a local job gets of the machine."""

    threads: int
    gpus: list[str]


def local_share(job: Job, slot: Slot, machine: SubmitOrigin) -> LocalShare:
    """Ranks take the first GPUs and replicas the next, going round again if there are too few."""
    ranks, backend = trainer_ranks(job), parse_backend(job.rollout.backend)
    alike = ranks if slot.role == "trainer" else replica_count(job)
    # In synchronous training the two halves take turns.
    together = job.rollout.max_staleness and (job.cluster.layout, job.family) != ("colocated", "lm")
    at_once = ranks + replica_count(job) if together else alike
    threads = max(1, machine.cores // at_once)
    options = options_for(job, slot.role)
    wants_gpus = mentions_gpus(options) or (job.family == "lm" and slot.role == "trainer")
    if not (machine.gpus and wants_gpus):
        return LocalShare(threads, [])
    first, count = (
        (0, ranks) if slot.role == "trainer" else (ranks + slot.index * backend.tp, backend.tp)
    )
    if count > len(machine.gpus):
        raise BadInput(
            f"The job gives {slot} {count} GPUs, but this machine has {len(machine.gpus)}. Lower "
            "trainer.sbatch.nodes, gpus-per-node or the t of rollout.backend, or use `submit`."
        )
    return LocalShare(
        threads, [machine.gpus[n % len(machine.gpus)] for n in range(first, first + count)]
    )


def shares_gpus(job: Job, origin: SubmitOrigin) -> bool:
    """Whether a trainer rank and a replica, or two replicas, would be on one GPU."""
    colocated = job.cluster.layout == "colocated"
    if job.cluster.executor != "local":
        return colocated and mentions_gpus(options_for(job, "trainer"))
    slots = [TRAINER, *rollout_slots(job)]
    gpus = [gpu for slot in slots for gpu in local_share(job, slot, origin).gpus]
    return bool(gpus) if colocated else len(set(gpus)) < len(gpus)


# MERGED: How many GPUs a run's halves hold, for its accounts.


class GpuCounts(NamedTuple):
    trainer: int
    # Each one's share of its job's. None of its own where it takes turns on the trainer's.
    replica: float
    shared: bool = False


def gpu_counts(state: State) -> GpuCounts:
    job, origin = state.job, state.origin
    if job.cluster.executor == "local":
        slots = (TRAINER, resources.slot_at(job, 0))
        trainer, each = (len(resources.local_share(job, slot, origin).gpus) for slot in slots)
        together = min(len(origin.gpus), trainer + each * resources.replica_count(job))
        if resources.shares_gpus(job, origin):
            return GpuCounts(
                trainer if job.cluster.layout == "colocated" else together, 0, shared=True
            )
        return GpuCounts(trainer, each)
    trainer = gpu_total(resources.options_for(job, "trainer"))
    if job.cluster.layout == "colocated":
        return GpuCounts(trainer, 0, shared=True)
    is_het = resources.layout_of(job) == "het"
    in_one_job = resources.replica_count(job) if is_het else resources.replicas_per_node(job)
    return GpuCounts(trainer, gpu_total(resources.options_for(job, "rollout")) / in_one_job)


# MERGED: Sizes, for reading.

_UNITS = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6))


def format_bytes(size: float) -> str:
    unit, scale = next((each for each in _UNITS if size >= each[1]), _UNITS[-1])
    return f"{size / scale:.3g} {unit}"
