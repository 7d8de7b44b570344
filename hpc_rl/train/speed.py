"""The metrics of the trainer's speed and memory."""

import re
import resource
import sys
from typing import NamedTuple

import torch

from hpc_rl.stats import MetricValues
from hpc_rl.train.ranks import Mesh

# The makers' figures for dense bfloat16, in TFLOP/s. The first pattern that matches applies.
_PEAK_TFLOPS = {
    # A slice of a GPU has its name, but not its speed.
    "MIG": None,
    "H[12]00 NVL": 835,
    "H100 PCIe": 756,
    "H100|G?H200": 989,
    "B200": 2250,
    "A[18]00": 312,
    "L40S": 362,
    "A10": 125,
    "MI300X": 1307,
}


class Work(NamedTuple):
    """What one data-parallel rank computes in a step, without padding and recomputation."""

    tokens: int
    flops: float


def speed_metrics(
    work: Work | None, seconds: float, mesh: Mesh, dtype: torch.dtype
) -> MetricValues:
    """A collective. On a GPU, `peak_memory` is the peak since the last call."""
    device = mesh.world.device
    memory, seconds = mesh.world.max([_take_peak_memory(device), seconds])
    if work is None:
        return {"peak_memory": int(memory)}
    tokens, flops = mesh.data.sum(work)
    is_rated = device.type == "cuda" and dtype == torch.bfloat16
    peak = peak_flops(torch.cuda.get_device_name(device)) if is_rated else None
    return {
        "tokens_per_s": tokens / seconds,
        "mfu": peak and flops / seconds / (peak * mesh.world.size),
        "peak_memory": int(memory),
    }


def peak_flops(gpu_name: str) -> float | None:
    found = (
        tflops for name, tflops in _PEAK_TFLOPS.items() if re.search(rf"\b({name})\b", gpu_name)
    )
    return (tflops := next(found, None)) and tflops * 1e12


def _take_peak_memory(device: torch.device) -> int:
    if device.type != "cuda":
        unit = 1 if sys.platform == "darwin" else 1024
        return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak
