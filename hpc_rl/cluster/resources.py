"""How many nodes, ranks and GPUs a run takes, and where each replica goes. All pure functions."""

import math
from typing import NamedTuple

from hpc_rl.cluster.slurm import options as sbatch
from hpc_rl.errors import BadInput
from hpc_rl.rundir.state import TRAINER, Role, Slot, State, SubmitOrigin, served_name, served_role
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.backend import parse_backend
from hpc_rl.spec.sections.cluster import JobLayout
from hpc_rl.spec.served import served_job

_UNITS = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6))


class Colocation(NamedTuple):
    """The layout in which trainer ranks fork the replicas onto the trainer's own GPUs."""

    replicas: int
    tp: int
    ranks: int
    ranks_per_node: int

    @property
    def nodes(self) -> int:
        """How many of the trainer's nodes have a replica."""
        return -(-self.replicas * self.tp // self.ranks_per_node)

    @property
    def replicas_per_node(self) -> int:
        return min(self.replicas, self.ranks_per_node // self.tp)

    def replica_of(self, rank: int) -> int | None:
        """The replica that this rank forks, whenever the run has that many."""
        return None if rank % self.tp else rank // self.tp

    def gpus_of(self, local_rank: int, visible: list[str]) -> list[str]:
        """The GPUs of that rank and the next ones. A rank that Slurm has bound sees only one."""
        return [visible[(local_rank + n) % len(visible)] for n in range(self.tp)] if visible else []


def colocation_of(job: Job) -> Colocation | None:
    if not _is_colocated(job):
        return None
    nodes = 1 if job.cluster.executor == "local" else sbatch.node_count(options_for(job, "trainer"))
    ranks, tp = trainer_ranks(job), parse_backend(job.rollout.backend).tp
    return Colocation(replica_count(job), tp, ranks, -(-ranks // nodes))


def takes_turns(job: Job) -> bool:
    """Whether the engines and the trainer use the same GPUs, one after the other."""
    return _is_colocated(job) and job.needs_gpus


def _is_colocated(job: Job) -> bool:
    return job.cluster.layout == "colocated"


def replica_count(job: Job) -> int:
    """With those that only evaluate. They come first, so `scale` leaves their indices alone."""
    generators = 0 if job.trainer.is_supervised else parse_backend(job.rollout.backend).replicas
    return job.eval.replicas + generators


def layout_of(job: Job) -> JobLayout:
    """The layout in effect: only sbatch makes heterogeneous jobs."""
    is_unqueued = job.cluster.executor in ("local", "allocation")
    is_whole = job.cluster.layout == "het" and (is_unqueued or not replica_count(job))
    return "array" if is_whole else job.cluster.layout


def replica_nodes(job: Job) -> int:
    """How many nodes one replica spans."""
    return 1 if job.cluster.executor == "local" else sbatch.given_replica_nodes(job)


def replicas_per_node(job: Job) -> int:
    """How many replicas share the process that Slurm starts on a node."""
    wanted = job.cluster.replicas_per_node
    if job.cluster.executor == "local" or replica_nodes(job) > 1:
        return 1
    if wanted == "fill":
        return max(1, sbatch.gpus_asked(job, nodes=1) // parse_backend(job.rollout.backend).tp)
    return wanted


def rollout_nodes(job: Job) -> int:
    """How many nodes the replicas take in all, if Slurm puts no two of their tasks on one."""
    if job.cluster.executor == "local":
        return 1
    if colocation := colocation_of(job):
        return colocation.nodes
    return -(-replica_count(job) // replicas_per_node(job)) * replica_nodes(job)


def rollout_slots(job: Job) -> list[Slot]:
    """The jobs that hold replicas and no trainer."""
    if layout_of(job) != "array":
        return []
    return [slot_at(job, first) for first in range(0, replica_count(job), replicas_per_node(job))]


def served_slots(job: Job) -> list[Slot]:
    return [
        Slot(served_role(name), index)
        for name, served in job.serve.items()
        for index in range(parse_backend(served.backend).replicas)
    ]


def slot_at(job: Job, first_replica: int, role: Role = "rollout") -> Slot:
    if role == "trainer":
        return TRAINER
    return Slot(role, first_replica, replicas_per_node(job) if role == "rollout" else 1)


def job_of(job: Job, role: Role) -> Job:
    """The job whose `rollout` section describes that role's replicas."""
    return served_job(job, name) if (name := served_name(role)) else job


def options_for(job: Job, role: Role) -> sbatch.Options:
    """The user's sbatch options for a role, with those that its shape needs besides."""
    if role == "trainer":
        options, sizes = _given_trainer_options(job), trainer_sizes(job)
        return options | {"nodes": sbatch.node_range(sizes)} if sizes else options
    job = job_of(job, role)
    het_tasks = rollout_nodes(job) if layout_of(job) == "het" else None
    nodes, packed = replica_nodes(job), replicas_per_node(job)
    return sbatch.replica_options(job, nodes, packed, gpus_needed(job), het_tasks)


def possible_trainer_sizes(job: Job) -> list[int]:
    """Of a range of nodes, those that suit the parallelism. Empty if the ranks are fixed."""
    options, trainer = _given_trainer_options(job), job.trainer
    if not (given := sbatch.flexible_nodes(options)):
        return []
    each = sbatch.int_option(options, "ntasks-per-node")
    multiple = math.lcm(trainer.sequence_parallel, trainer.expert_parallel)
    if not (sizes := [nodes for nodes in given if nodes * each % multiple == 0]):
        raise BadInput(
            f"The trainer's nodes are {options['nodes']}, with {each} rank(s) each, but its "
            f"sequence_parallel and expert_parallel need a multiple of {multiple} ranks. Widen it."
        )
    return sizes


def trainer_sizes(job: Job, least_ranks: int = 0) -> list[int]:
    """Those that also have enough ranks for the model, and a group for each rank."""
    sizes = possible_trainer_sizes(job)
    each = sbatch.int_option(_given_trainer_options(job), "ntasks-per-node")
    sizes = [nodes for nodes in sizes if nodes * each >= least_ranks] or sizes[-1:]
    most_ranks = job.trainer.batch_size * job.trainer.sequence_parallel
    return [nodes for nodes in sizes if nodes * each <= most_ranks] or sizes[:1]


def _given_trainer_options(job: Job) -> sbatch.Options:
    # Colocated replicas and the steps of an allocation need to know which ranks share a node.
    return sbatch.trainer_options(job, _is_colocated(job) or job.cluster.executor == "allocation")


def trainer_ranks(job: Job) -> int:
    """With a range of nodes, the fewest."""
    return sbatch.task_count(options_for(job, "trainer"))


def gpus_needed(job: Job) -> int:
    """The GPUs that the replicas use on each of their nodes."""
    return parse_backend(job.rollout.backend).tp * replicas_per_node(job) // replica_nodes(job)


class LocalShare(NamedTuple):
    """What each process of a local job gets of the machine."""

    threads: int
    gpus: list[str]


def local_share(job: Job, slot: Slot, machine: SubmitOrigin) -> LocalShare:
    """Ranks take the first GPUs, then replicas, then served models, going round if too few."""
    ranks, backend = trainer_ranks(job), parse_backend(job.rollout.backend)
    alike = ranks if slot.role == "trainer" else max(1, replica_count(job))
    # In synchronous training the trainer and the replicas never work at the same time.
    together = job.rollout.max_staleness and not takes_turns(job)
    at_once = ranks + replica_count(job) if together else alike
    threads = max(1, machine.cores // at_once)
    options = options_for(job, slot.role)
    wants_gpus = sbatch.mentions_gpus(options) or (job.needs_gpus and slot.role == "trainer")
    if not (machine.gpus and wants_gpus):
        return LocalShare(threads, [])
    first = 0 if slot == TRAINER else ranks + slot.index * backend.tp
    count = ranks if slot == TRAINER else backend.tp
    if served_name(slot.role):
        served = served_slots(job)
        sizes = [parse_backend(job_of(job, each.role).rollout.backend).tp for each in served]
        *earlier, count = sizes[: served.index(slot) + 1]
        first = ranks + replica_count(job) * backend.tp + sum(earlier)
    if count > len(machine.gpus):
        raise BadInput(
            f"The job gives {slot} {count} GPUs, but this machine has {len(machine.gpus)}. Lower "
            "trainer.sbatch.nodes, gpus-per-node or the t of rollout.backend, or use `submit`."
        )
    gpus = [machine.gpus[n % len(machine.gpus)] for n in range(first, first + count)]
    return LocalShare(threads, gpus)


def shares_gpus(job: Job, origin: SubmitOrigin) -> bool:
    """Whether a trainer rank and a replica, or two replicas, would be on one GPU."""
    colocated = _is_colocated(job)
    if job.cluster.executor != "local":
        return colocated and sbatch.mentions_gpus(options_for(job, "trainer"))
    slots = [TRAINER, *rollout_slots(job)]
    gpus = [gpu for slot in slots for gpu in local_share(job, slot, origin).gpus]
    return bool(gpus) if colocated else len(set(gpus)) < len(gpus)


class GpuCounts(NamedTuple):
    """How many GPUs the trainer and each replica hold, for counting GPU-hours."""

    trainer: int
    # A replica's share of its job's GPUs. 0 where it uses the trainer's.
    replica: float
    shared: bool = False


def gpu_counts(state: State, ranks: int | None = None) -> GpuCounts:
    """`ranks` are those that the trainer really has, which a range of nodes leaves open."""
    job, origin = state.job, state.origin
    if job.cluster.executor == "local":
        trainer, each = (len(local_share(job, s, origin).gpus) for s in (TRAINER, slot_at(job, 0)))
        if not shares_gpus(job, origin):
            return GpuCounts(trainer, each)
        together = min(len(origin.gpus), trainer + each * replica_count(job))
        return GpuCounts(trainer if _is_colocated(job) else together, 0, shared=True)
    trainer = sbatch.gpu_total(options_for(job, "trainer"))
    trainer = ranks if trainer and ranks and possible_trainer_sizes(job) else trainer
    if _is_colocated(job):
        return GpuCounts(trainer, 0, shared=True)
    in_one_job = replica_count(job) if layout_of(job) == "het" else replicas_per_node(job)
    return GpuCounts(trainer, sbatch.gpu_total(options_for(job, "rollout")) / in_one_job)


def unshared_gpus(job: Job, served: Slot, machine: SubmitOrigin) -> set[str]:
    """In a local run, the GPUs of a served model's replica that no earlier slot has."""
    slots = [TRAINER, *rollout_slots(job), *served_slots(job)]
    *earlier, own = (local_share(job, s, machine).gpus for s in slots[: slots.index(served) + 1])
    return set(own).difference(*earlier)


def served_gpus(state: State, role: Role) -> int:
    """How many GPUs one replica of a served model holds."""
    if state.job.cluster.executor == "local":
        return len(unshared_gpus(state.job, Slot(role), state.origin))
    return sbatch.gpu_total(options_for(state.job, role))


def format_bytes(size: float) -> str:
    unit, scale = next((each for each in _UNITS if size >= each[1]), _UNITS[-1])
    return f"{size / scale:.3g} {unit}"
