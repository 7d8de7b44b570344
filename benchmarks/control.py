"""Trains the shipped control jobs with several seeds, and draws their rewards by environment steps.

It prints a Markdown table, a row as each job ends, and fails if a run misses its goal.

Usage: python benchmarks/control.py [JOB ...] [--seeds N] [--curves FILE.svg]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from threading import Event
from typing import NamedTuple

import numpy as np
from curves import Curve, Panel, svg_of

from hpc_rl import Policy, load_job
from hpc_rl.control.rollout.policy_mapping import resolve_mapping
from hpc_rl.control.rollout.runner import EnvRunner
from hpc_rl.spec.load import SHIPPED_JOBS

# What every module's reward must reach. That of simple-spread is a fifth better than chance.
GOALS = {"cartpole": 450, "pendulum": -250, "multi-cartpole": 400, "simple-spread": -21}
RANDOM_EPISODES = 200


class Outcome(NamedTuple):
    # One for each module.
    curves: list[Curve]
    evaluated: float


def train(job: Path, seed: int) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="hpc-rl-control-") as folder:
        run, command = Path(folder, "run"), Path(sys.executable).with_name("hpc-rl")
        settings = [f"run_dir={run}", f"seed={seed}"]
        subprocess.run([command, "run", job, *settings], stdout=sys.stderr, check=True)
        steps, evaluations = (lines(run / f"{name}.jsonl") for name in ("metrics", "eval"))
    keys = [key for key in steps[-1] if key.endswith("/reward")] or ["reward"]
    curves = [
        Curve(seed, [(step["env_steps"], step[key]) for step in steps if step[key] is not None])
        for key in keys
    ]
    return Outcome(curves, evaluations[-1]["reward"])


class RandomPolicy:
    """An untrained policy that samples its actions, though an evaluation takes the likeliest."""

    def __init__(self, spaces) -> None:
        self.spaces = spaces
        self._policy, self._random = Policy.untrained(spaces), np.random.default_rng(0)

    def choose(self, observations, _):
        return self._policy.choose(observations, self._random)


def random_reward(file: Path) -> float:
    job = load_job(file)
    mapping = resolve_mapping(job)
    runner = EnvRunner(job, mapping)
    policies = {name: RandomPolicy(spaces) for name, spaces in mapping.spaces.items()}
    return fmean(runner.episode(policies, each, Event()).reward for each in range(RANDOM_EPISODES))


def lines(file: Path) -> list[dict[str, float]]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"among {', '.join(GOALS)}; by default all")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--curves", type=Path)
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(GOALS):
        parser.error(f"there is no job {min(unknown)}. Choose among {', '.join(GOALS)}.")

    print("| job | random | goal | environment steps | reward | evaluated |\n" + "|---" * 6 + "|")
    panels, missed = [], []
    for name in options.jobs or GOALS:
        job = SHIPPED_JOBS / f"{name}.yaml"
        chance, outcomes = random_reward(job), [train(job, seed) for seed in range(options.seeds)]
        # Of each run, the weakest module's last point.
        ends = [min(curve.points[-1] for curve in each.curves) for each in outcomes]
        cells = [
            f"`{name}` | {chance:.1f} | {GOALS[name]}",
            ", ".join(f"{steps / 1000:.0f}k" for steps, _ in ends),
            ", ".join(f"{reward:.1f}" for _, reward in ends),
            ", ".join(f"{each.evaluated:.1f}" for each in outcomes),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        curves = [curve for each in outcomes for curve in each.curves]
        panels.append(Panel(name, curves, {"random": chance, "goal": GOALS[name]}))
        if any(reward < GOALS[name] for _, reward in ends):
            missed.append(name)
    if options.curves:
        options.curves.write_text(svg_of(panels, "environment steps"))
    if missed:
        sys.exit(f"A run missed its goal in: {', '.join(missed)}")


if __name__ == "__main__":
    main()
