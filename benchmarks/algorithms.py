"""The held-out reward on the arithmetic job before and after training, for each algorithm.

It prints a Markdown table, a row as each run ends, and fails if a reward rose by less than 0.2.

Usage: python benchmarks/algorithms.py [RUN ...] [--steps N] [--seed N]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from hpc_rl.spec.defaults import PRESETS
from hpc_rl.spec.load import SHIPPED_JOBS

LEAST_RISE = 0.2
BY_REWARD = [name for name in PRESETS if name not in ("distill", "sft")]
RUNS = {name: ["arithmetic.yaml", f"trainer.algorithm={name}"] for name in BY_REWARD} | {
    "lora": ["lora.yaml"],
    "staleness-4": ["arithmetic.yaml", "rollout.max_staleness=4"],
}


def train(name: str, steps: int, seed: int) -> tuple[float, float, int]:
    """The reward before and after, and the greatest staleness."""
    job, *settings = RUNS[name]
    with tempfile.TemporaryDirectory(prefix="hpc-rl-algorithms-") as folder:
        run = Path(folder, "run")
        settings += [f"run_dir={run}", f"trainer.steps={steps}", f"seed={seed}", "eval.samples=8"]
        command = Path(sys.executable).with_name("hpc-rl")
        subprocess.run(
            [command, "run", SHIPPED_JOBS / job, *settings], stdout=sys.stderr, check=True
        )
        before, *_, after = column(run / "eval.jsonl", "reward")
        return before, after, int(max(column(run / "metrics.jsonl", "staleness_max")))


def column(file: Path, key: str) -> list[float]:
    return [json.loads(line)[key] for line in file.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", help=f"among {', '.join(RUNS)}; by default all")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.runs) - set(RUNS):
        parser.error(f"there is no run {min(unknown)}. Choose among {', '.join(RUNS)}.")

    print("| run | greatest staleness | before | after | rise |\n|---|---|---|---|---|", flush=True)
    missed = []
    for name in options.runs or RUNS:
        before, after, staleness = train(name, options.steps, options.seed)
        rise = after - before
        print(f"| `{name}` | {staleness} | {before:.2f} | {after:.2f} | {rise:.2f} |", flush=True)
        if rise < LEAST_RISE:
            missed.append(name)
    if missed:
        sys.exit(f"The reward rose by less than {LEAST_RISE} in: {', '.join(missed)}")


if __name__ == "__main__":
    main()
