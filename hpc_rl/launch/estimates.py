"""Estimates of the disk and GPU memory that a model needs, shown before it is downloaded."""

import json
import math
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hpc_rl.cluster.job_env import visible_gpus
from hpc_rl.cluster.resources import (
    format_bytes,
    options_for,
    possible_trainer_sizes,
    replica_count,
    trainer_ranks,
)
from hpc_rl.cluster.slurm.options import int_option, mentions_gpus
from hpc_rl.errors import BadInput
from hpc_rl.lm.model import memory
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.backend import parse_backend


def describe_needs(job: Job) -> Iterator[str]:
    """A summary, and a warning for each shortfall. Nothing if the model's size is unknown.

    Raises BadInput if the trainer can't fit its GPUs.
    """
    if not (job.model and job.data and (job.data.train or job.is_trained)):
        return
    model, context, to_download = _model_size(job.model)
    if not model.parameters:
        return  # Fetching the model will say what is wrong.
    yield from _describe_disk(job, model.parameters, to_download)
    if replica_count(job):
        yield from _describe_replica(job, model.parameters)
    yield from _describe_rank(job, model, _longest_sample(job, context))


def least_trainer_ranks(job: Job) -> int:
    """Of a range of nodes, the fewest ranks whose GPUs hold the model. 0 if that is unknown."""
    if not (job.model and job.data and possible_trainer_sizes(job)):
        return 0
    model, context, _ = _model_size(job.model)
    return _ranks_that_fit(job, model, _longest_sample(job, context))


def _ranks_that_fit(job: Job, model: memory.ModelSize, longest: int) -> int:
    """Or else the most that the job may have."""
    options, gpu = options_for(job, "trainer"), _gpu_memory(job)
    is_known = job.cluster.executor == "slurm" and mentions_gpus(options) and model.parameters
    if not (is_known and (sizes := possible_trainer_sizes(job))):
        return 0
    counts = [nodes * int_option(options, "ntasks-per-node") for nodes in sizes]
    plans = {ranks: memory.plan_memory(job.trainer, model, ranks, longest, gpu) for ranks in counts}
    return next((n for n, plan in plans.items() if plan.total <= memory.USABLE * gpu), counts[-1])


def _longest_sample(job: Job, context: float) -> int:
    assert job.data
    # Other workflows may spread their budget over many samples.
    turns = job.rollout.max_rollout_tokens if job.rollout.workflow in ("tools", "env") else None
    response = turns or job.rollout.sampling.max_new_tokens
    return int(min((job.data.max_prompt_tokens or 0) + response, context))


def disk_needed(job: Job, parameters: int) -> float:
    trainer, saving = job.trainer, job.checkpoint
    optimizer = memory.trained_networks(trainer) * parameters * memory.OPTIMIZER_BYTES
    weights = parameters * memory.weight_bytes(trainer)
    # While the next checkpoint or version is written, the earlier ones are still there.
    versions = 1 if trainer.lora else job.rollout.max_staleness + 3
    steps = trainer.steps or 0
    exports = saving.keep_best + (steps // saving.export_every if saving.export_every else 0)
    # LoRA's exports are in float32.
    each_copy = 4 * parameters if trainer.lora else weights
    return optimizer * (saving.keep + 1) + each_copy * (versions + exports) + saving.keep_rollouts


def _describe_disk(job: Job, parameters: int, to_download: int) -> Iterator[str]:
    needed = disk_needed(job, parameters)
    yield f"The run needs about {format_bytes(needed)} of disk at its peak."
    if short := _lack_of_disk(job.run_dir, needed):
        yield (
            f"WARNING: That is too much: {short}. Move run_dir, or lower checkpoint.keep, "
            "keep_best or export_every."
        )
    if to_download:
        from huggingface_hub.constants import HF_HUB_CACHE

        if short := _lack_of_disk(HF_HUB_CACHE, to_download):
            size = format_bytes(to_download)
            yield f"WARNING: The model is {size}, but {short}. Set cluster.cache to a larger disk."


def _describe_replica(job: Job, parameters: int) -> Iterator[str]:
    size = parameters * memory.weight_bytes(job.trainer) / parse_backend(job.rollout.backend).tp
    yield f"A replica's weights take {format_bytes(size)} on each of its GPUs."
    if size > memory.USABLE * (gpu := _gpu_memory(job)) and not job.rollout.servers:
        yield f"WARNING: A GPU has only {format_bytes(gpu)}. Raise the t of rollout.backend."


def _describe_rank(job: Job, model: memory.ModelSize, longest: int) -> Iterator[str]:
    on_gpus = job.cluster.executor == "local" or mentions_gpus(options_for(job, "trainer"))
    gpu = _gpu_memory(job) if on_gpus else math.inf
    ranks = _ranks_that_fit(job, model, longest) or trainer_ranks(job)
    plan = memory.plan_memory(job.trainer, model, ranks, longest, gpu)
    activations = (
        f"{format_bytes(plan.activations)} for the activations of {plan.row_tokens:,} tokens, "
        f"{'with' if plan.checkpointing else 'without'} activation checkpointing"
    )
    of_gpu = "" if math.isinf(gpu) else f" of its {format_bytes(gpu)}"
    needs = (
        f"On a GPU, a trainer rank needs about {format_bytes(plan.total)}{of_gpu}: "
        f"{format_bytes(plan.state)} for weights, gradients and the optimizer, and "
        f"{activations if model.layers else 'more for activations'}."
    )
    if plan.total <= memory.USABLE * gpu:
        is_unknown = on_gpus and math.isinf(gpu) and job.cluster.executor != "local"
        yield f"{needs} Set cluster.gpu_memory to have that checked." if is_unknown else needs
        return
    changes = memory.changes_that_fit(job.trainer, model, ranks, longest, gpu)
    settings = " ".join(f"trainer.{key}={str(value).lower()}" for key, value in changes.items())
    fix = f"It would fit with {settings}." if changes else "Use more GPUs, or shorter samples."
    if plan.total > gpu:
        raise BadInput(f"The trainer does not fit. {needs} {fix}")
    yield f"WARNING: The trainer may not fit. {needs} {fix}"


def _model_size(model: str) -> tuple[memory.ModelSize, float, int]:
    """Its size, its context length, and the bytes that are still to be downloaded."""
    from hpc_rl.lm.model.files import count_parameters

    if os.path.isabs(model):
        return *_read_config(Path(model), count_parameters(Path(model))), 0
    from huggingface_hub import hf_hub_download, model_info, try_to_load_from_cache

    with suppress(Exception):  # Its HTTP client's errors come through as they are.
        config = try_to_load_from_cache(model, "config.json")
        if isinstance(config, str) and (count := count_parameters(Path(config).parent)):
            return *_read_config(Path(config).parent, count), 0
        info = model_info(model, files_metadata=True, timeout=10)
        files = [file for file in info.siblings or () if file.rfilename.endswith(".safetensors")]
        size = sum(file.size or 0 for file in files if "/" not in file.rfilename)
        count = info.safetensors.total if info.safetensors else size // 2
        return *_read_config(Path(hf_hub_download(model, "config.json")).parent, count), size
    return memory.ModelSize(0), math.inf, 0


def _read_config(folder: Path, parameters: int) -> tuple[memory.ModelSize, float]:
    """Reading the model later says what is wrong with a bad config."""
    with suppress(OSError, ValueError, AttributeError, TypeError):
        config = json.loads((folder / "config.json").read_bytes())
        context = float(config.get("max_position_embeddings") or math.inf)
        return memory.ModelSize.of(config, parameters), context
    return memory.ModelSize(parameters), math.inf


def _lack_of_disk(path: str, needed: float) -> str:
    """Empty if the filesystem has room. Otherwise, how much it has."""
    nearest = next(each for each in (Path(path), *Path(path).parents) if os.path.exists(each))
    free = shutil.disk_usage(nearest).free
    return f"{nearest} has {format_bytes(free)} free" if needed > free else ""


def _gpu_memory(job: Job) -> float:
    """Infinite if it is unknown, or there is no GPU."""
    if job.cluster.executor != "local":
        return job.cluster.gpu_memory or math.inf
    if not ((gpus := visible_gpus()) and shutil.which("nvidia-smi")):
        return math.inf
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    listed = subprocess.run([*query, f"--id={','.join(gpus)}"], capture_output=True, text=True)
    return min((int(n) * 2**20 for n in listed.stdout.split() if n.isdecimal()), default=math.inf)
