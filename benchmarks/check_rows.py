"""How long `hpc-rl check` takes on many rows, and in how much memory, beside an earlier commit.

It fails unless the most rows are checked at least twice as fast as at that commit, in memory that
does not grow with their number.

Usage: python -m benchmarks.check_rows [--against COMMIT] [--rows N ...] [--repeats N]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
from huggingface_hub import snapshot_download

CHECKOUT = Path(__file__).parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEAST_RATIO = 2
# Of the peak memory, from the fewest rows to the most.
MOST_GROWTH = 1.2
NAMES = ["Amara", "Bo", "Carlos", "Dana", "Emeka", "Farah", "Giulia", "Hiro"]
GOODS = ["apples", "stamps", "marbles", "tickets", "pencils", "bricks", "lemons"]


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def write_job(folder: Path, count: int, model: str) -> Path:
    """Its rows are word problems of about the length of GSM8K's, and nearly all differ."""
    draw, rows = random.Random(0), folder / f"{count}.jsonl"
    with rows.open("w") as file:
        for _ in range(count):
            (one, other), goods = draw.sample(NAMES, 2), draw.choice(GOODS)
            first, daily, days, given = (draw.randrange(2, most) for most in (9000, 90, 30, 5))
            prompt = (
                f"{one} starts the month with {first} {goods}. On each of the next {days} days, "
                f"{other} comes by after work and brings {daily} more. At the end, {one} gives "
                f"{given} of them to a neighbour and keeps the rest in a box. "
                f"How many {goods} are in the box?"
            )
            print(
                json.dumps({"prompt": prompt, "answer": str(first + daily * days - given)}),
                file=file,
            )
    job = {
        "model": model,
        "data": {"train": str(rows)},
        "rollout": {"reward": "gsm8k"},
        "trainer": {"steps": 1},
        "cluster": {"executor": "local"},
    }
    (job_file := rows.with_suffix(".yaml")).write_text(json.dumps(job))
    return job_file


def unpack(commit: str, folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", commit], cwd=CHECKOUT, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"This needs a clone that has the commit {commit}.")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def check(code: Path, job: Path, count: int) -> Cost:
    """With the package in `code`. The memory is the peak of the sum over the process tree."""
    command = [sys.executable, "-P", "-c", "from hpc_rl.cli.main import main; main()", "check", job]
    # The path is passed on to the processes that the command starts, and hides an installed copy.
    environment = os.environ | {"PYTHONPATH": str(code), "HPC_RL_SITE": ""}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryFile("w+") as log:
        began, peak = time.perf_counter(), 0
        process = psutil.Popen(command, env=environment, stdout=log, stderr=log)
        while process.poll() is None:
            peak = max(peak, resident(process))
            time.sleep(0.1)
        seconds = time.perf_counter() - began
        log.seek(0)
        if f"data.train: {count:,} prompts" not in (said := log.read()) or process.returncode:
            sys.exit(f"The code in {code} did not check {count:,} rows:\n{said}")
    return Cost(seconds, peak / 1e6)


def resident(root: psutil.Process) -> int:
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            total += process.memory_info().rss
    return total


def compare(codes: list[Path], job: Path, count: int, repeats: int) -> list[Cost]:
    """The median cost of each. They take turns, so that a busy minute slows all alike."""
    rounds = [[check(code, job, count) for code in codes] for _ in range(repeats)]
    return [Cost(*map(median, zip(*costs, strict=True))) for costs in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.check_rows", description=__doc__)
    parser.add_argument("--against", metavar="COMMIT", default="494b922")
    parser.add_argument("--rows", metavar="N", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--repeats", metavar="N", type=int, default=1)
    options = parser.parse_args()
    if min(*options.rows, options.repeats) < 1:
        parser.error("--rows and --repeats must be at least 1.")
    wanted = ["*.json", "*.safetensors", "*.txt"]
    model = snapshot_download(MODEL, allow_patterns=wanted, ignore_patterns=["*/*"])

    with tempfile.TemporaryDirectory(prefix="hpc-rl-bench-") as scratch:
        folder, peaks = Path(scratch), []
        codes = [CHECKOUT, unpack(options.against, folder / "earlier")]
        # Not counted: it compiles the code, and reads the libraries from disk.
        compare(codes, write_job(folder, 10, model), 10, repeats=1)
        print(f"On {len(os.sched_getaffinity(0))} cores, with the tokenizer of {MODEL}.\n")
        print(f"| rows | now | at {options.against} | ratio | memory now | at {options.against} |")
        print("|---|---|---|---|---|---|", flush=True)
        for count in sorted(options.rows):
            now, earlier = compare(codes, write_job(folder, count, model), count, options.repeats)
            ratio = earlier.seconds / now.seconds
            peaks.append(now.megabytes)
            print(
                f"| {count:,} | {now.seconds:.1f} s | {earlier.seconds:.1f} s | {ratio:.2f} "
                f"| {now.megabytes:.0f} MB | {earlier.megabytes:.0f} MB |",
                flush=True,
            )
    if ratio < LEAST_RATIO or peaks[-1] > MOST_GROWTH * peaks[0]:
        sys.exit(
            f"Missed: the ratio is {ratio:.2f}, and must be at least {LEAST_RATIO}. Memory grew "
            f"{peaks[-1] / peaks[0]:.2f} times, and may grow {MOST_GROWTH} times."
        )


if __name__ == "__main__":
    main()
