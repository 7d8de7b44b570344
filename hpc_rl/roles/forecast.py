"""Whether a language job will fit, said before its model is downloaded."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hpc_rl.cluster.appetite import Room, amount, appetite, shortfalls, summary
from hpc_rl.spec.job import Job


class Forecast(NamedTuple):
    summary: str
    warnings: list[str]


class _Size(NamedTuple):
    parameters: int
    to_download: int = 0


def forecast(job: Job) -> Forecast | None:
    """None where the model's size can't be learnt. Fetching it will say why."""
    size = _size_of(job.model) if job.model and job.data and job.data.train else None
    if not (size and size.parameters):
        return None
    needs = appetite(job, size.parameters, job.trainer.steps or 0)
    warnings = shortfalls(job, needs, Room(*_free_at(job.run_dir), _gpu_memory(job)))
    if size.to_download:
        from huggingface_hub.constants import HF_HUB_CACHE

        cache, free = _free_at(HF_HUB_CACHE)
        if size.to_download > free:
            warnings.append(
                f"The model is {amount(size.to_download)}, but {cache} has {amount(free)} free. "
                "Set cluster.cache to a larger disk."
            )
    return Forecast(summary(needs), warnings)


def _size_of(model: str) -> _Size | None:
    from hpc_rl.lm.model.files import count_parameters

    if os.path.isabs(model):
        return _Size(count_parameters(Path(model)))
    from huggingface_hub import model_info, try_to_load_from_cache

    with suppress(Exception):  # Its HTTP client's errors come through as they are.
        config = try_to_load_from_cache(model, "config.json")
        if isinstance(config, str) and (count := count_parameters(Path(config).parent)):
            return _Size(count)
        info = model_info(model, files_metadata=True, timeout=10)
        files = [file for file in info.siblings or () if file.rfilename.endswith(".safetensors")]
        size = sum(file.size or 0 for file in files if "/" not in file.rfilename)
        return _Size(info.safetensors.total if info.safetensors else size // 2, size)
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
