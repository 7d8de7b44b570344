"""Measures hpc-rl beside its peers, on all cores of a machine that should be doing nothing else.

It prints a Markdown table, a row as each is measured, and fails if a target is missed.
"""

import argparse
import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path

import psutil

from benchmarks.speed.bench import Bench
from benchmarks.speed.cartpole import cartpole, why_ray_cant_run
from benchmarks.speed.commands import commands
from benchmarks.speed.fleet import large_groups, small_groups
from benchmarks.speed.floors import rates
from benchmarks.speed.kills import kills
from benchmarks.speed.language import arithmetic, gsm8k
from benchmarks.speed.long_run import long_run
from benchmarks.speed.long_tail import long_tail
from benchmarks.speed.rows import HEADING

_ALL = [arithmetic, gsm8k, cartpole, long_tail, small_groups, large_groups, long_run, kills]
PARTS = {part.__name__.replace("_", "-"): part for part in [*_ALL, commands]}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"among {', '.join(PARTS)}; by default all")
    parser.add_argument("--gpu", action="store_true", help="train language models on one GPU")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--gsm8k", type=Path, help="its problems as JSON Lines, if not downloaded")
    parser.add_argument("--folder", type=Path, help="keep the runs here, and measure this disk")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}. Choose among {', '.join(PARTS)}.")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1.")
    if options.gsm8k and not options.gsm8k.is_file():
        parser.error(f"--gsm8k {options.gsm8k} is not a file.")
    if options.gpu and not _gpu_name():
        parser.error("--gpu was given, but torch finds no CUDA device here.")
    if "cartpole" in (options.parts or PARTS) and (reason := why_ray_cant_run()):
        parser.error(
            f"cartpole needs a network namespace for Ray, and iproute2: {reason}. "
            "Use a machine that allows one, or name the other parts."
        )

    folder = (options.folder or Path(tempfile.mkdtemp(prefix="hpc-rl-bench-"))).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    bench, missed = Bench(folder, options.repeats, options.gpu, options.gsm8k), []
    print(f"{_machine(bench)}\n\n{HEADING}", flush=True)
    for name in options.parts or PARTS:
        for row in PARTS[name](bench):
            print(row, flush=True)
            missed += [row.work] * row.is_missed
    if not options.folder:
        shutil.rmtree(folder)
    if missed:
        sys.exit(f"Missed: {'; '.join(missed)}")


def _machine(bench: Bench) -> str:
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 1e9
    gpu, measured = f", one {_gpu_name()}" if bench.gpu else "", rates(bench)
    return (
        f"{cores} {platform.machine()} cores, {memory:.0f} GB{gpu}. In {bench.precision}, a matrix "
        f"product runs at {measured.flops / 1e9:,.0f} GFLOP/s, and a copy moves "
        f"{measured.bytes / 1e9:,.0f} GB/s."
    )


def _gpu_name() -> str | None:
    import torch

    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


if __name__ == "__main__":
    main()
