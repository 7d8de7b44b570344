"""Kill a run's processes on a seeded schedule, then check that it lost nothing.

A CartPole run on two ranks and a language run on one share the kills. Each has two replicas, but
with SGLang the language run has one, whose engine is a victim too.

Usage: python -m benchmarks.chaos FOLDER [--kills N] [--seed N] [--sglang PYTHON]
"""

import argparse
import random
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from tests.runs.trial import CARTPOLE, Trial, language, merged
from tests.tiny_llama import save_tiny_llama

PHASES = ("any time", "any time", "checkpoint", "publish", "replay")
OF_THE_TRAINER = ("trainer", "rank", "controller")
SETTINGS = {
    "trainer": {"steps": 10**6, "zero": 2},
    # A replica may be killed again before it has handed in a group.
    "rollout": {"backend": "torch:d2", "max_staleness": 2, "restarts": -1},
    "checkpoint": {"every": 7},
    "eval": {"every": 10},
    "callbacks": [f"{Path(__file__).with_name('ambush.py')}:Ambush"],
}


class Chaos:
    def __init__(self, trial, chance, victims):
        self.trial, self.chance, self.victims = trial, chance, victims
        self.kills = []

    def strike(self):
        """One kill, or two where the first is needed to bring about a replay."""
        phase = self.chance.choice(PHASES)
        armed, sprung = self.trial.folder / f"armed-{phase}", self.trial.folder / "sprung"
        time.sleep(self.chance.random())
        if phase != "any time":
            armed.touch()
            if phase == "replay":
                self.kill(self.chance.choice(OF_THE_TRAINER), "any time")
            # No replay comes if the kill followed a checkpoint.
            passed = self.trial.step + 10
            self.trial.until(lambda: sprung.exists() or self.trial.step > passed)
            armed.unlink(missing_ok=True)
        self.kill(self.chance.choice(self.victims), phase if sprung.exists() else "any time")
        sprung.unlink(missing_ok=True)
        self.until_it_trains()

    def until_it_trains(self):
        """For longer than the groups that were finished before could keep it going."""
        target = self.trial.step + 5
        self.trial.until(lambda: self.trial.step >= target, limit=600)

    def kill(self, kind, phase):
        victim = self.chance.choice(self.trial.until(lambda: self.candidates(kind)))
        victim.kill()
        self.kills.append((kind, phase))
        print(f"step {self.trial.step}: killed {kind}, {phase}", flush=True)

    def candidates(self, kind):
        match kind:
            case "trainer":  # The leader of its job, which takes all of the job along.
                return [rank.parent() for rank in self.trial.processes("trainer")[:1]]
            case "engine":
                return [each for each in self.trial.processes() if "sglang::" in each.info["name"]]
        return self.trial.processes({"rank": "trainer", "replica": "rollout"}.get(kind, kind))


def survive(folder, job, kills, chance, victims):
    with closing(Trial(folder, job)) as trial:
        chaos = Chaos(trial, chance, victims)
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
    parser.add_argument("--sglang", metavar="PYTHON")
    options = parser.parse_args()
    options.folder.mkdir(parents=True)

    victims = (*OF_THE_TRAINER, "replica")
    llama = merged(language(save_tiny_llama(options.folder / "model")), SETTINGS)
    llama = merged(llama, {"data": {"eval": "prompts.jsonl"}})
    if options.sglang:
        llama = merged(llama, {"rollout": {"backend": "sglang:d1", "python": options.sglang}})
    # Its tasks take 0.3 s, so that kills find some running.
    slow = {"id": "mine.py:uneven", "kwargs": {"slow_task": -1, "staleness": 0}}
    two_ranks = merged(SETTINGS, {"env": slow, "trainer": {"sbatch": {"ntasks-per-node": 2}}})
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
