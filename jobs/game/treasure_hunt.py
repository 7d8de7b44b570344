"""An environment has Gymnasium's `reset` and `step`, with text as its observations and actions.

Each rollout gets a new object. Either method may be async.
"""

import random
import re

ROOMS = [
    *("attic", "barn", "cellar", "chapel", "garage", "garden", "hall", "kitchen"),
    *("library", "office", "porch", "shed", "stable", "studio", "tower", "vault"),
]


class TreasureHunt:
    """In each turn a coin lies behind one of two doors, and the player is told which."""

    def __init__(self, coins: int = 3) -> None:
        self.coins = coins

    def reset(self, *, seed: int, options: dict) -> tuple[str, dict]:
        # Not the global generator, which other rollouts share.
        self.random = random.Random(seed)
        self.turn = 0
        return self.next_doors(), {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict]:
        self.turn += 1
        named = set(re.findall("[a-z]+", action.lower())) & set(ROOMS)
        found = named == {self.target}
        observation = f"{'A coin!' if found else 'Nothing.'} {self.next_doors()}"
        return observation, found / self.coins, self.turn == self.coins, False, {}

    def next_doors(self) -> str:
        doors = self.random.sample(ROOMS, 2)
        self.target, empty = self.random.sample(doors, 2)
        clues = [f"The {self.target} has a coin.", f"The {empty} is empty."]
        return " ".join([*self.random.sample(clues, 2), "Which room do you enter?"])
