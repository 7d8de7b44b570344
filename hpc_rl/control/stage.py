"""One copy of an environment, played episode after episode, and what its agents did there."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hpc_rl.control.cast import Cast
from hpc_rl.control.environment import Agent, Environment, Turn
from hpc_rl.control.fragment import WILD_TIMES, Episode, Trails
from hpc_rl.control.spaces import Array, Observation, Spaces, stacked
from hpc_rl.rollout.actor import ContractError


@dataclass(slots=True)
class Trail:
    module: str
    # One more than it has steps.
    observations: list[Observation]
    # The version that chose its first move, if that was in an earlier fragment.
    carried: int | None = None
    # The action, its log-probability, the reward and the discounted sum so far.
    steps: list[tuple[Array, float, float, float]] = field(default_factory=list)
    terminated: bool = False


@dataclass(slots=True)
class Seat:
    """One agent's place."""

    agent: Agent
    module: str
    spaces: Spaces
    observation: Observation = ()
    # What it is about to do, as the environment takes it.
    command: Any = None
    # Its last action and that one's log-probability, until it learns what came of it.
    move: tuple[Array, float] | None = None
    # The version that chose that move, once a fragment has ended with it open.
    carried: int | None = None
    trail: Trail | None = None
    discounted: float = 0.0
    # The size of its rewards of late. It at most doubles in a step, so a burst stays wild.
    usual: float = 1.0


class Stage:
    def __init__(
        self, environment: Environment, cast: Cast, trained: Collection[str], gamma: float
    ) -> None:
        self.environment = environment
        # Those that are to act now.
        self.waiting: list[Seat] = []
        self._seats = {
            agent: Seat(agent, module, cast.spaces[module])
            for agent, module in zip(environment.agents, cast.modules, strict=True)
        }
        self._trained = trained
        self._gamma = gamma
        self._returns: dict[Agent, float] = defaultdict(float)
        self._trails: list[Trail] = []

    def reset(self, seed: int | None = None) -> None:
        self._returns.clear()
        for member in self._seats.values():
            member.move, member.carried, member.trail, member.discounted = None, None, None, 0.0
        self._hear(self.environment.reset(seed))
        if not self.waiting:
            raise ContractError("The environment has no agent after a reset. Give it at least one.")

    def step(self) -> None:
        """Once each waiting seat has its command. If none waits afterwards, the episode is over."""
        self._hear(self.environment.step({member.agent: member.command for member in self.waiting}))

    def episode(self) -> Episode:
        """The one that is being played, so far."""
        returns = defaultdict(list)
        for agent, total in self._returns.items():
            returns[self._seats[agent].module].append(total)
        counted = [name for name in returns if name in self._trained] or returns
        reward = _mean([total for name in counted for total in returns[name]])
        return Episode(reward, {name: _mean(totals) for name, totals in returns.items()})

    def in_suspense(self) -> bool:
        """Whether a move that is to be trained on awaits its outcome, as it does between turns."""
        return any(
            member.move and member.module in self._trained for member in self._seats.values()
        )

    def cut(self, version: int) -> list[Trail]:
        """Hand over the trails. The episode goes on, in new ones, which open moves will begin."""
        trails, self._trails = self._trails, []
        for member in self._seats.values():
            member.trail = None
            if member.move and member.carried is None:
                member.carried = version
        return trails

    def _hear(self, turns: list[Turn]) -> None:
        self.waiting = []
        for agent, observation, reward, terminated, truncated in turns:
            member, reward = self._seats[agent], float(reward)
            self._returns[agent] += reward
            member.discounted = self._gamma * member.discounted + reward
            before = member.observation
            if not terminated:
                member.observation = member.spaces.encode(observation)
            if member.move and member.module in self._trained:
                if not member.trail:
                    member.trail = Trail(member.module, [before], member.carried)
                    self._trails.append(member.trail)
                member.trail.observations.append(member.observation)
                member.trail.steps.append((*member.move, reward, member.discounted))
                member.trail.terminated = bool(terminated)
            member.move = member.carried = None
            if abs(reward) > WILD_TIMES * member.usual:
                # The trainer skips this fragment, so the next ones must hold no trace of it.
                member.discounted = 0.0
            member.usual = max(1.0, min(abs(reward), 2 * member.usual))
            if terminated or truncated:
                member.trail, member.discounted = None, 0.0
            else:
                self.waiting.append(member)


def joined(trails: Sequence[Trail]) -> Trails:
    actions, *numbers = zip(*(step for trail in trails for step in trail.steps), strict=True)
    logprobs, rewards, discounted = np.array(numbers, np.float32)
    return Trails(
        lengths=np.array([len(trail.steps) for trail in trails]),
        terminated=np.array([trail.terminated for trail in trails]),
        observations=list(stacked([each for trail in trails for each in trail.observations])),
        actions=np.array(actions),
        logprobs=logprobs,
        rewards=rewards,
        discounted=discounted,
        carried={n: trail.carried for n, trail in enumerate(trails) if trail.carried is not None},
    )


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)
