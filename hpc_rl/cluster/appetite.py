"""How much disk and GPU memory a language job will need, by its model's number of parameters."""

from typing import NamedTuple

from hpc_rl.cluster.options import mentions_gpus
from hpc_rl.cluster.resources import options_for, trainer_ranks
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.backend import parse_backend

# Bytes a parameter: a float32 master weight and Adam's two moments.
_OPTIMIZER = 12
# What is left of a GPU is for activations and the cache of keys and values.
_USABLE = 0.9
_UNITS = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6))


class Appetite(NamedTuple):
    """In bytes. The GPUs' figures are floors: they count no activations and no cache."""

    disk: float
    rank: float
    replica: float


class Room(NamedTuple):
    folder: str
    free: int
    gpu: int | None


def appetite(job: Job, parameters: int, steps: int) -> Appetite:
    trainer, saving, ranks = job.trainer, job.checkpoint, trainer_ranks(job)
    weights = parameters * (4 if trainer.precision == "float32" else 2)
    networks = 2 if trainer.advantage == "gae" else 1
    # An adapter is too small to count.
    trained = 0 if trainer.lora else networks
    optimizer = trained * parameters * _OPTIMIZER
    # While the next checkpoint or version is written, the earlier ones are still there.
    versions = 1 if trainer.lora else job.rollout.max_staleness + 3
    exports = saving.keep_best + (steps // saving.export_every if saving.export_every else 0)
    disk = optimizer * (saving.keep + 1) + weights * (versions + exports) + saving.keep_rollouts

    def held(size: float, from_stage: int, offloaded: bool) -> float:
        return 0 if offloaded else size / ranks if trainer.zero >= from_stage else size

    reference = weights if trainer.kl_weight and not trainer.lora else 0
    rank = (
        held(networks * weights + reference, 3, trainer.offload == "all")
        + held(trained * weights, 2, trainer.offload != "none" and trainer.zero >= 2)
        + held(optimizer, 1, trainer.offload != "none")
    )
    return Appetite(disk, rank, weights / parse_backend(job.rollout.backend).tp)


def summary(needs: Appetite) -> str:
    return (
        f"The run needs about {amount(needs.disk)} of disk at its peak. On GPUs, a rank needs "
        f"{amount(needs.rank)} and each of a replica's {amount(needs.replica)}, before activations."
    )


def shortfalls(job: Job, needs: Appetite, room: Room) -> list[str]:
    found = []
    if needs.disk > room.free:
        found.append(
            f"The run needs about {amount(needs.disk)} of disk, but {room.folder} has "
            f"{amount(room.free)} free. Move run_dir, or lower checkpoint.keep, keep_best or "
            "export_every."
        )
    if not room.gpu:
        return found
    on_gpus = job.cluster.executor == "local" or mentions_gpus(options_for(job, "trainer"))
    if on_gpus and needs.rank > _USABLE * room.gpu:
        found.append(
            f"A trainer rank needs {amount(needs.rank)} before activations, but a GPU has "
            f"{amount(room.gpu)}. Use more ranks with a higher trainer.zero, or trainer.offload "
            "or trainer.lora."
        )
    if needs.replica > _USABLE * room.gpu and not job.rollout.servers:
        found.append(
            f"A replica's weights take {amount(needs.replica)} of each of its GPUs, which has "
            f"{amount(room.gpu)}. Raise the t of rollout.backend."
        )
    return found


def amount(size: float) -> str:
    unit, scale = next((each for each in _UNITS if size >= each[1]), _UNITS[-1])
    return f"{size / scale:.3g} {unit}"
