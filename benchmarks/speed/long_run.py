"""A run of 100,000 steps against one of 10,000: the controller's memory, a resume and `status`.

A real controller writes the records, for a simulated replica and trainer, so that no import of
torch hides a difference.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.speed.bench import HPC_RL, Bench
from benchmarks.speed.fleet import Instant
from benchmarks.speed.rows import Row, Series, share
from benchmarks.speed.simulated import new_run, replicas, trainer_of
from hpc_rl.launch import lifecycle
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import Ending

SHORT, LONG = 10_000, 100_000
_SETTINGS = ["trainer.batch_size=1", "rollout.max_staleness=4", "checkpoint.keep_rollouts=1MB"]
# Memory that would grow by less over ten times the steps is flat.
_FLAT = 1.1


def long_run(bench: Bench) -> Iterator[Row]:
    folders = {steps: bench.new_folder(f"run-of-{steps}") for steps in (LONG, SHORT)}
    memory = {steps: [_write(folder, steps)] for steps, folder in folders.items()}
    resumes, statuses, peaks = ({steps: [] for steps in folders} for _ in range(3))
    for _ in range(2 * bench.repeats):
        for steps, folder in folders.items():
            statuses[steps].append(bench.seconds(folder, HPC_RL, "status", "run"))
            seconds, peak = _resume(folder, steps)
            resumes[steps].append(seconds)
            peaks[steps].append(peak)
    for work, found, unit, most in (
        ("100,000 steps: the controller's memory", memory, "MB", _FLAT),
        ("its memory in a resume", peaks, "MB", _FLAT),
        ("a resume, until the trainer may go on", resumes, "s", 2),
        ("`status`", statuses, "s", 2),
    ):
        short = Series(found[SHORT], unit, "10,000 steps")
        yield share(work, Series(found[LONG], unit), short, at_most=most)


def _write(folder: Path, steps: int) -> float:
    """Returns the controller's peak memory. It is killed at the end."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        run = new_run(Path(scratch), *_SETTINGS)
        with trainer_of(run) as trainer, replicas(trainer, 1, partial(Instant, 64)):
            for _ in range(steps):
                trainer.train()
            peak = trainer.peak_mb
        _interrupt(run)
        # Written in memory, where a sync is free, and resumed on the disk.
        shutil.copytree(run.path, folder / "run")
    os.sync()
    return peak


def _resume(folder: Path, steps: int) -> tuple[float, float]:
    began = time.perf_counter()
    run = new_run(folder, *_SETTINGS)
    with trainer_of(run) as trainer:
        found = time.perf_counter() - began, trainer.peak_mb
        assert trainer.step == steps
    _interrupt(run)
    return found


def _interrupt(run: RunDir) -> None:
    lifecycle.stop(run, Ending("interrupted", "The benchmark has stopped it."))
