"""A real OpenEnv server, which takes one session at a time. Only its own interpreter imports it."""

import os

from openenv.core.env_server import Action, Environment, Observation, State, create_app


class Guess(Action):
    number: int


class Hint(Observation):
    text: str


class Guessing(Environment):
    def reset(self, seed=None, episode_id=None, secret=7, **_):
        self.secret, self.turns = secret, 0
        return Hint(text=f"Guess. Seed {seed}, server {os.getpid()}.")

    def step(self, action, timeout_s=None, **_):
        self.turns += 1
        if action.number == 13:
            raise ValueError("unlucky")
        if action.number == 14:
            return Hint(text=None)
        is_right = action.number == self.secret
        return Hint(text="Higher.", reward=1 if is_right else -0.25, done=is_right)

    @property
    def state(self):
        return State()


app = create_app(Guessing, Guess, Hint)
