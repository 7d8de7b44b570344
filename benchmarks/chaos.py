"""Kill a run's processes on a seeded schedule, then check that it lost nothing.

A CartPole run on two ranks and a language run on one share the kills. Each has two replicas, but
with SGLang the language run has one, whose engine is a victim too.

With --slurm, one language run that sizes itself meets a cluster's faults too. That needs root.

Usage: python -m benchmarks.chaos FOLDER [--kills N] [--seed N] [--sglang PYTHON | --slurm]
"""

import argparse
import random
from collections import Counter
from contextlib import closing
from pathlib import Path

from benchmarks import slurm_chaos
from benchmarks.killing import OF_THE_TRAINER, SETTINGS, SLOW_ENV, Killer
from tests.runs.trial import CARTPOLE, Trial, language, merged
from tests.tiny_llama import save_tiny_llama


def survive(folder, job, kills, chance, victims):
    with closing(Trial(folder, job)) as trial:
        chaos = Killer(trial, chance, victims)
        trial.cli("submit", "job.yaml", "cluster.executor=local")
        chaos.until_it_trains()
        while len(chaos.kills) < kills:
            chaos.strike()
        steps = trial.step + 50
        trial.cli("resume", "run", f"trainer.steps={steps}")
        trial.cli("wait", "run")
        audit = trial.assert_completed(steps)
        replays = trial.events("republished")
        assert all(event["identical"] for event in replays)
        summary = f"{folder.name}: {audit}; {len(replays)} republished versions were identical"
    return chaos.kills, summary


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--sglang", metavar="PYTHON")
    mode.add_argument("--slurm", action="store_true")
    options = parser.parse_args()
    options.folder.mkdir(parents=True)
    if options.slurm:
        slurm_chaos.survive(options.folder, options.kills, random.Random(options.seed))
        return

    victims = (*OF_THE_TRAINER, "replica")
    llama = merged(language(save_tiny_llama(options.folder / "model")), SETTINGS)
    llama = merged(llama, {"data": {"eval": "prompts.jsonl"}})
    if options.sglang:
        llama = merged(llama, {"rollout": {"backend": "sglang:d1", "python": options.sglang}})
    two_ranks = merged(SETTINGS, {"env": SLOW_ENV, "trainer": {"sbatch": {"ntasks-per-node": 2}}})
    plans = [
        ("control", merged(CARTPOLE, two_ranks), 0.7, (*victims, "replica")),
        ("language", llama, 0.3, (*victims, "engine") if options.sglang else victims),
    ]
    chance = random.Random(options.seed)
    results = [
        survive(options.folder / name, job, share * options.kills, chance, kinds)
        for name, job, share, kinds in plans
    ]
    kills = [kill for each, _ in results for kill in each]
    print(*(summary for _, summary in results), sep="\n")
    print(f"{len(kills)} kills, by victim {dict(Counter(kind for kind, _ in kills))}")
    print(f"by phase {dict(Counter(phase for _, phase in kills))}")
    own = Counter(phase for kind, phase in kills if kind in OF_THE_TRAINER)
    print(f"of those, in the trainer's own job {dict(own)}")


if __name__ == "__main__":
    main()
