"""What both chaos runs share: their settings, and kills that land in a chosen phase."""

import time
from pathlib import Path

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
# Its tasks take 0.3 s, so that kills find some running.
SLOW_ENV = {"id": "mine.py:uneven", "kwargs": {"slow_task": -1, "staleness": 0}}


class Killer:
    """Kills one of a run's processes at a time, and waits for the run to go on."""

    def __init__(self, trial, chance, victims):
        self.trial, self.chance, self.victims = trial, chance, victims
        self.kills = []

    def strike(self, victim=None):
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
        victim = victim or self.chance.choice(self.victims)
        self.kill(victim, phase if sprung.exists() else "any time")
        sprung.unlink(missing_ok=True)
        self.until_it_trains()

    def until_it_trains(self):
        """For longer than the groups that were finished before could keep it going."""
        target = self.trial.step + 5
        self.trial.until(lambda: self.trial.step >= target, limit=600)

    def kill(self, kind, phase):
        victim = self.chance.choice(self.trial.until(lambda: self.candidates(kind)))
        victim.kill()
        self.record(kind, phase)

    def record(self, kind, how):
        self.kills.append((kind, how))
        print(f"{len(self.kills)}. step {self.trial.step}: {kind}, {how}", flush=True)

    def candidates(self, kind):
        match kind:
            case "trainer":  # The leader of its job, which takes all of the job along.
                return [rank.parent() for rank in self.trial.processes("trainer")[:1]]
            case "engine":
                return [each for each in self.trial.processes() if "sglang::" in each.info["name"]]
        return self.trial.processes({"rank": "trainer", "replica": "rollout"}.get(kind, kind))
