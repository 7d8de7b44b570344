"""Estimates of the disk and GPU memory that a model needs, shown before it is downloaded."""

import os
import shutil
import subprocess
from collections.abc import Iterator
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
    """A run's needs in bytes. Those for GPUs count no activations and no cache."""

    disk: float
    rank: float
    replica: float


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


def describe_needs(job: Job) -> Iterator[str]:
    """A summary, then a warning for each shortfall. Nothing if the model's size is unknown."""
    if not (job.model and job.data and job.data.train):
        return
    parameters, to_download = _model_size(job.model)
    if not parameters:
        return  # Fetching the model will say what is wrong.
    needs = estimate_resources(job, parameters, job.trainer.steps or 0)
    disk, rank, replica = map(format_bytes, needs)
    yield (
        f"The run needs about {disk} of disk at its peak. Before activations, a trainer rank needs "
        f"{rank} of GPU memory, and a replica needs {replica} on each of its GPUs."
    )
    if short := _lack_of_disk(job.run_dir, needs.disk):
        yield (
            f"WARNING: The run needs about {disk} of disk, but {short}. Move run_dir, or lower "
            "checkpoint.keep, keep_best or export_every."
        )
    if memory := _gpu_memory(job):
        on_gpus = job.cluster.executor == "local" or mentions_gpus(options_for(job, "trainer"))
        if on_gpus and needs.rank > _USABLE * memory:
            yield (
                f"WARNING: A trainer rank needs {rank} before activations, but a GPU has "
                f"{format_bytes(memory)}. Use more ranks with a higher trainer.zero, or "
                "trainer.offload or trainer.lora."
            )
        if needs.replica > _USABLE * memory and not job.rollout.servers:
            yield (
                f"WARNING: A replica's weights take {replica} of each of its GPUs, which has "
                f"{format_bytes(memory)}. Raise the t of rollout.backend."
            )
    if to_download:
        from huggingface_hub.constants import HF_HUB_CACHE

        if short := _lack_of_disk(HF_HUB_CACHE, to_download):
            size = format_bytes(to_download)
            yield f"WARNING: The model is {size}, but {short}. Set cluster.cache to a larger disk."


def _model_size(model: str) -> tuple[int, int]:
    """Its parameters, 0 if that is unknown, and the bytes that are still to be downloaded."""
    from hpc_rl.lm.model.files import count_parameters

    if os.path.isabs(model):
        return count_parameters(Path(model)), 0
    from huggingface_hub import model_info, try_to_load_from_cache

    with suppress(Exception):  # Its HTTP client's errors come through as they are.
        config = try_to_load_from_cache(model, "config.json")
        if isinstance(config, str) and (count := count_parameters(Path(config).parent)):
            return count, 0
        info = model_info(model, files_metadata=True, timeout=10)
        files = [file for file in info.siblings or () if file.rfilename.endswith(".safetensors")]
        size = sum(file.size or 0 for file in files if "/" not in file.rfilename)
        return info.safetensors.total if info.safetensors else size // 2, size
    return 0, 0


def _lack_of_disk(path: str, needed: float) -> str:
    """Empty if the filesystem has room. Otherwise, how much it has."""
    nearest = next(each for each in (Path(path), *Path(path).parents) if os.path.exists(each))
    free = shutil.disk_usage(nearest).free
    return f"{nearest} has {format_bytes(free)} free" if needed > free else ""


def _gpu_memory(job: Job) -> int | None:
    if job.cluster.executor != "local":
        return job.cluster.gpu_memory
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    mebibytes = subprocess.run(query, capture_output=True, text=True).stdout.split()
    return min((int(each) * 2**20 for each in mebibytes if each.isdecimal()), default=None)
