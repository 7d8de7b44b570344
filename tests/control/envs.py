"""A user's file: environments whose every step is known beforehand, and mappings."""

import os
import threading

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from pettingzoo import AECEnv, ParallelEnv

from hpc_rl.control.envs import MultiCartPole

# An environment that hangs sets the first, and waits for the second.
hanging, released = threading.Event(), threading.Event()


class Counter(gymnasium.Env):
    """It observes how many steps its episode has had, and pays that many."""

    observation_space = Box(0, np.inf, (1,))
    action_space = Discrete(2, start=5)

    def __init__(self, length=5, end="terminated"):
        self.length, self.end = length, end
        # As many simulators do, it writes each observation over the last.
        self.buffer = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        assert action in self.action_space
        self.count += 1
        end = self.end if self.count == self.length else None
        if end == "raise":
            raise KeyError("the simulator fell over")
        if end == "hang":
            hanging.set()
            released.wait()
        reward = np.nan if end == "nan" else self.count
        return self.observe(), reward, end == "terminated", end == "truncated", {}

    def observe(self):
        self.buffer[0] = self.count
        return self.buffer


class Steering(Counter):
    observation_space = Discrete(6, start=10)
    action_space = Box(-0.1, 0.1, (2,))

    def observe(self):
        return 10 + self.count


class Thruster(Counter):
    """It pays what the action is."""

    action_space = Box(0, 2e6, (1,))

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action[0]), *rest


class Nested(Counter):
    observation_space = Dict(
        {
            "camera": Box(0, 255, (5, 7, 3), np.uint8),
            "more": Tuple([MultiDiscrete([2, 3]), MultiBinary(2)]),
            "speed": Box(0, 9, (2, 1)),
        }
    )
    action_space = MultiDiscrete([[2, 3, 4]], start=[[0, 10, -2]])

    def observe(self):
        camera = np.zeros((5, 7, 3), np.uint8)
        camera[4, 6, 1] = 50 * self.count
        return {"speed": [[self.count], [7]], "camera": camera, "more": ([1, 2], [0, 1])}


class Film(Counter):
    """Two stacked colour frames, and a mask for each of two choices."""

    observation_space = Dict(
        {
            "a_count": Box(0, 9, (1,)),
            "action_mask": Tuple([MultiBinary(2), MultiBinary(3)]),
            "frames": Box(0, 255, (2, 5, 7, 3), np.uint8),
        }
    )
    action_space = MultiDiscrete([2, 3])

    def observe(self):
        frames = np.zeros((2, 5, 7, 3), np.uint8)
        frames[1, 4, 6, 1] = 255
        return {"a_count": [self.count], "action_mask": ([0, 1], [1, 0, 0]), "frames": frames}


class Switches(Counter):
    action_space = MultiBinary(3)


class Worded(Counter):
    observation_space = Text(5)


class Typing(Counter):
    action_space = Text(5)


class Misshapen(Counter):
    observation_space = Box(0, 1, (2,))


class Lamp(Counter):
    """One step, which pays for naming the half of the picture that is lit."""

    observation_space = Box(0, 255, (12, 12), np.uint8)
    action_space = Discrete(2)

    def observe(self):
        self.lit = self.np_random.integers(2)
        picture = np.zeros((12, 12), np.uint8)
        picture[self.np_random.integers(12), 6 * self.lit : 6 * self.lit + 6] = 255
        return picture

    def step(self, action):
        return self.observation_space.low, float(action == self.lit), True, False, {}


class Relay(ParallelEnv):
    """Agents observe the time, and agent n earns n + 1 a step.

    0 is terminated at time 2. 1 joins at 1, and leaves unannounced at 3. 2 is truncated at 4.
    """

    possible_agents = (0, 1, 2)

    def __init__(self, widths=(1, 1, 1)):
        self.widths = widths

    def observation_space(self, agent):
        return Box(0, 9, (self.widths[agent],))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, [0, 2]
        return self.observe(self.agents), {}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        self.agents = {1: [0, 2, 1], 2: [2, 1], 3: [2], 4: []}[self.time]
        seen = self.observe(self.agents or [2])
        rewards = {agent: agent + 1 for agent in actions}
        return seen, rewards, {0: self.time == 2}, {2: self.time == 4}, {}

    def observe(self, agents):
        return {agent: np.full(self.widths[agent], self.time) for agent in agents}


class Duel(AECEnv):
    """Two take turns to pick a number that is left. The fifth pick wins, at the other's cost."""

    possible_agents = ("first", "second")

    def __init__(self, solo=False):
        # Whether, after the opening, the second makes every pick.
        self.solo = solo

    def observation_space(self, agent):
        return Dict({"action_mask": Box(0, 1, (5,), np.int8), "a_count": Box(0, 5, (1,))})

    def action_space(self, agent):
        return Discrete(5)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = list(self.possible_agents), "first"
        self.left = np.ones(5, np.int8)
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations, self.infos = (
            dict.fromkeys(self.agents, 0) for _ in range(5)
        )

    def observe(self, agent):
        return {"action_mask": self.left, "a_count": [5 - self.left.sum()]}

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        assert self.left[action]
        self.left[action] = 0
        if not self.left.any():
            self.rewards = {"first": 1, "second": -1}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
        self.agent_selection = self.agents[self.solo or self.agent_selection == "first"]


class Crashing(MultiCartPole):
    def step(self, actions):
        if "mended" not in os.listdir():
            raise KeyError("the simulator fell over")
        return super().step(actions)


def nothing():
    return None


def by_index(agent):
    return f"policy_{str(agent)[-1]}"


def odd_or_even(agent):
    return ["even", "odd"][agent % 2]


def held(actor):
    """To be called on a replica: the tensors with which each module acts."""
    tensors = {}
    for name, policy in actor._served[0].items():
        layers = policy._outputs._layers
        tensors[name] = [each.T.tolist() for layer in layers for each in layer]
        tensors[name].append(policy._outputs._mean.tolist())
    return tensors


class Lucky(Counter):
    """Only every second episode of a copy is a success, which its last step says."""

    episodes = 0

    def step(self, action):
        *outcome, _ = super().step(action)
        self.episodes += self.count == self.length
        return *outcome, {"is_success": np.bool_(self.count == self.length and self.episodes % 2)}
