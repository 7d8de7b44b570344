"""The built-in environments."""

from typing import Any

import gymnasium
import numpy as np
from pettingzoo import ParallelEnv

from hpc_rl.errors import BadInput

ByAgent = dict[str, Any]


class MultiCartPole(ParallelEnv):  # type: ignore[misc]
    """Several CartPoles. Each agent balances its own pole, and leaves when that falls."""

    metadata = {"name": "multi_cartpole"}

    def __init__(self, agents: int, **kwargs: Any) -> None:
        self.possible_agents = [f"agent_{number}" for number in range(agents)]
        self.agents: list[str] = []
        self._poles = {
            agent: gymnasium.make("CartPole-v1", **kwargs) for agent in self.possible_agents
        }

    def observation_space(self, agent: str) -> gymnasium.Space[Any]:
        return self._poles[agent].observation_space

    def action_space(self, agent: str) -> gymnasium.Space[Any]:
        return self._poles[agent].action_space

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[ByAgent, ByAgent]:
        self.agents = list(self.possible_agents)
        count = len(self.agents)
        seeds = [None] * count
        if seed is not None:
            seeds = np.random.SeedSequence(seed).generate_state(count).tolist()
        starts = {
            agent: self._poles[agent].reset(seed=each)
            for agent, each in zip(self.agents, seeds, strict=True)
        }
        observations, infos = _by_column(starts)
        return observations, infos

    def step(self, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        steps = {agent: self._poles[agent].step(actions[agent]) for agent in self.agents}
        observations, rewards, terminated, truncated, infos = _by_column(steps)
        self.agents = [agent for agent in steps if not (terminated[agent] or truncated[agent])]
        return observations, rewards, terminated, truncated, infos

    def close(self) -> None:
        for pole in self._poles.values():
            pole.close()


def multi_cartpole(agents: int = 2, **kwargs: Any) -> MultiCartPole:
    """Its agents are agent_0, agent_1 and so on. `kwargs` go to each CartPole-v1."""
    if not isinstance(agents, int) or agents < 1:
        raise BadInput(f"env.kwargs.agents is {agents!r}. Give a whole number above 0.")
    return MultiCartPole(agents, **kwargs)


def _by_column(rows: ByAgent) -> list[ByAgent]:
    return [dict(zip(rows, column, strict=True)) for column in zip(*rows.values(), strict=True)]
