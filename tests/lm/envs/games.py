"""A user's environments."""

import sqlite3

CLOSED = []


class Count:
    """It asks for 1, 2 and 3 in turn."""

    def __init__(self, fault=None):
        self.fault, self.turn = fault, 0
        self.database = sqlite3.connect(":memory:")

    def reset(self, *, seed=None, options=None):
        if self.fault == "bare":
            return "Say 1."
        return f"Seed {seed}, after {options['sample'].prompt} Say 1.", {}

    def step(self, action):
        self.turn += 1
        if self.turn == 2 and self.fault:
            return {"old": ("", 0, True, {}), "nan": ("", float("nan"), True, False, {})}[
                self.fault
            ]
        earned = 10**self.turn * (action == str(self.turn))
        return f"Say {self.turn + 1}.", earned, self.turn == 3, False, {}

    def close(self):
        # It raises in any thread but the one that made it.
        self.database.close()
        CLOSED.append(self.turn)


class Async(Count):
    async def reset(self, *, seed=None, options=None):
        return None, {}

    async def step(self, action):
        return super().step(action)


class NoSeed:
    def reset(self):
        return "", {}
