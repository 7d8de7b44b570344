"""What the arithmetic alone would take, at this machine's measured rates."""

import json
import time
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.speed.bench import Bench
from hpc_rl.lm.data.rows import TRAIN_FILE, RowFile
from hpc_rl.lm.model.files import count_parameters
from hpc_rl.rundir.layout import RunDir

# AdamW reads a weight, its gradient and two moments, and writes all but the gradient.
_ADAM_BYTES = 7 * 4


class Rates(NamedTuple):
    flops: float
    # Read and written by a copy that is too large for any cache.
    bytes: float


@cache
def rates(bench: Bench) -> Rates:
    import torch

    device, dtype = "cuda" if bench.gpu else "cpu", getattr(torch, bench.precision)
    side = 8192 if bench.gpu else 2048
    square = torch.rand(side, side, dtype=dtype, device=device)
    product, source = torch.empty_like(square), torch.ones(2**27, device=device)
    target = torch.ones_like(source)

    def best(work) -> float:
        times = []
        for _ in range(6):
            began = time.perf_counter()
            # Reading an element waits for a GPU.
            work().view(-1)[0].item()
            times.append(time.perf_counter() - began)
        return min(times)

    return Rates(
        2 * side**3 / best(lambda: torch.mm(square, square, out=product)),
        2 * source.nbytes / best(lambda: target.copy_(source)),
    )


def language_floor(bench: Bench, folder: Path, metrics: list[dict]) -> float:
    """The seconds of a step in which each prompt is computed once, and nothing is skipped.

    A token costs 2 operations a weight to generate and 6 to train, and only a response's tokens
    pass the output layer. Attention and everything that is not a matrix product are left out.
    """
    state, machine = RunDir(folder).state.read(), rates(bench)
    model, rows = Path(state.inputs.model), RowFile(Path(state.inputs.folder, TRAIN_FILE))
    config, weights = json.loads((model / "config.json").read_text()), count_parameters(model)
    inner = weights - config["vocab_size"] * config["hidden_size"]
    prompt = fmean(len(rows[number].tokens) for number in range(state.inputs.train_items))
    prompts, responses = prompt * state.job.trainer.batch_size, fmean(m["tokens"] for m in metrics)
    operations = 8 * (prompts * inner + responses * weights)
    return operations / machine.flops + _ADAM_BYTES * weights / machine.bytes


def cartpole_floor(bench: Bench, env_steps: float) -> float:
    """Stepping the environment on one core, and the matrix products of two 64 x 64 networks."""
    import gymnasium

    environment, steps = gymnasium.make("CartPole-v1"), 20_000
    environment.reset(seed=0)
    began = time.perf_counter()
    for number in range(steps):
        if any(environment.step(number % 2)[2:4]):
            environment.reset()
    stepping = (time.perf_counter() - began) / steps
    weights, passes = 2 * (4 * 64 + 64 * 64) + 3 * 64, 8
    return env_steps * (
        stepping + (6 * passes + 4) * weights / rates(replace(bench, gpu=False)).flops
    )
