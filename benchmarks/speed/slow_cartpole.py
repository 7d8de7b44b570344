"""CartPole, as slow as a real simulator. It sleeps, as if each replica had a core of its own."""

import time

import gymnasium


class _Slow(gymnasium.Wrapper):
    def step(self, action):
        time.sleep(0.002)
        return super().step(action)


def slow_cartpole():
    return _Slow(gymnasium.make("CartPole-v1"))
