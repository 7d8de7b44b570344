"""Whether a language job will fit, said before its model is downloaded."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hpc_rl.cluster.resources import format_bytes, options_for, trainer_ranks
from hpc_rl.cluster.slurm.options import mentions_gpus
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.backend import parse_backend

# Bytes a parameter: a float32 master weight and Adam's two moments.
_OPTIMIZER = 12
# What is left of a GPU is for activations and the cache of keys and values.
_USABLE = 0.9


class ResourceEstimate(NamedTuple):
    """In bytes. The GPUs' figures are floors: they count no activations and no cache."""

    disk: float
    rank: float
    replica: float


class Capacity(NamedTuple):
    folder: str
    free: int
    gpu: int | None


def estimate_resources(job: Job, parameters: int, steps: int) -> ResourceEstimate:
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
    return ResourceEstimate(disk, rank, weights / parse_backend(job.rollout.backend).tp)


def summary(needs: ResourceEstimate) -> str:
    return (
        f"The run needs about {format_bytes(needs.disk)} of disk at its peak. On GPUs, a rank needs "
        f"{format_bytes(needs.rank)} and each of a replica's {format_bytes(needs.replica)}, before activations."
    )


def shortfalls(job: Job, needs: ResourceEstimate, room: Capacity) -> list[str]:
    found = []
    if needs.disk > room.free:
        found.append(
            f"The run needs about {format_bytes(needs.disk)} of disk, but {room.folder} has "
            f"{format_bytes(room.free)} free. Move run_dir, or lower checkpoint.keep, keep_best or "
            "export_every."
        )
    if not room.gpu:
        return found
    on_gpus = job.cluster.executor == "local" or mentions_gpus(options_for(job, "trainer"))
    if on_gpus and needs.rank > _USABLE * room.gpu:
        found.append(
            f"A trainer rank needs {format_bytes(needs.rank)} before activations, but a GPU has "
            f"{format_bytes(room.gpu)}. Use more ranks with a higher trainer.zero, or trainer.offload "
            "or trainer.lora."
        )
    if needs.replica > _USABLE * room.gpu and not job.rollout.servers:
        found.append(
            f"A replica's weights take {format_bytes(needs.replica)} of each of its GPUs, which has "
            f"{format_bytes(room.gpu)}. Raise the t of rollout.backend."
        )
    return found


class Forecast(NamedTuple):
    summary: str
    warnings: list[str]


class _ModelSize(NamedTuple):
    parameters: int
    to_download: int = 0


def forecast(job: Job) -> Forecast | None:
    """None where the model's size can't be learnt. Fetching it will say why."""
    size = _size_of(job.model) if job.model and job.data and job.data.train else None
    if not (size and size.parameters):
        return None
    needs = estimate_resources(job, size.parameters, job.trainer.steps or 0)
    warnings = shortfalls(job, needs, Capacity(*_free_at(job.run_dir), _gpu_memory(job)))
    if size.to_download:
        from huggingface_hub.constants import HF_HUB_CACHE

        cache, free = _free_at(HF_HUB_CACHE)
        if size.to_download > free:
            warnings.append(
                f"The model is {format_bytes(size.to_download)}, but {cache} has {format_bytes(free)} free. "
                "Set cluster.cache to a larger disk."
            )
    return Forecast(summary(needs), warnings)


def _size_of(model: str) -> _ModelSize | None:
    from hpc_rl.lm.model.files import count_parameters

    if os.path.isabs(model):
        return _ModelSize(count_parameters(Path(model)))
    from huggingface_hub import model_info, try_to_load_from_cache

    with suppress(Exception):  # Its HTTP client's errors come through as they are.
        config = try_to_load_from_cache(model, "config.json")
        if isinstance(config, str) and (count := count_parameters(Path(config).parent)):
            return _ModelSize(count)
        info = model_info(model, files_metadata=True, timeout=10)
        files = [file for file in info.siblings or () if file.rfilename.endswith(".safetensors")]
        size = sum(file.size or 0 for file in files if "/" not in file.rfilename)
        return _ModelSize(info.safetensors.total if info.safetensors else size // 2, size)
    return None


def _free_at(path: str) -> tuple[str, int]:
    """The nearest folder that exists, and the bytes that its filesystem has left."""
    nearest = next(each for each in (Path(path), *Path(path).parents) if os.path.exists(each))
    return str(nearest), shutil.disk_usage(nearest).free


def _gpu_memory(job: Job) -> int | None:
    if job.cluster.executor != "local":
        return job.cluster.gpu_memory
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    mebibytes = subprocess.run(query, capture_output=True, text=True).stdout.split()
    return min((int(each) * 2**20 for each in mebibytes if each.isdecimal()), default=None)
