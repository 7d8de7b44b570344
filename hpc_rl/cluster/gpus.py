"""How many GPUs a run's halves hold, for its accounts."""

from typing import NamedTuple

from hpc_rl.cluster import resources
from hpc_rl.cluster.options import gpu_total
from hpc_rl.rundir.state import TRAINER, State


class Gpus(NamedTuple):
    trainer: int
    # Each one's share of its job's. None of its own where it takes turns on the trainer's.
    replica: float
    shared: bool = False


def gpus_of(state: State) -> Gpus:
    job, origin = state.job, state.origin
    if job.cluster.executor == "local":
        slots = (TRAINER, resources.slot_at(job, 0))
        trainer, each = (len(resources.local_share(job, slot, origin).gpus) for slot in slots)
        together = min(len(origin.gpus), trainer + each * resources.replica_count(job))
        if resources.shares_gpus(job, origin):
            return Gpus(trainer if job.cluster.layout == "colocated" else together, 0, shared=True)
        return Gpus(trainer, each)
    trainer = gpu_total(resources.options_for(job, "trainer"))
    if job.cluster.layout == "colocated":
        return Gpus(trainer, 0, shared=True)
    is_het = resources.layout_of(job) == "het"
    in_one_job = resources.replica_count(job) if is_het else resources.replicas_per_node(job)
    return Gpus(trainer, gpu_total(resources.options_for(job, "rollout")) / in_one_job)
