"""Gymnasium's environments and both kinds of PettingZoo's, as one kind: agents that take turns."""

import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple, cast

import gymnasium

from hpc_rl.control.gymnasium_spaces import spaces_of
from hpc_rl.control.spaces import Spaces
from hpc_rl.errors import BadInput
from hpc_rl.spec import imports
from hpc_rl.spec.control import Env
from hpc_rl.spec.suggest import did_you_mean

Agent = Hashable

# Gymnasium's own `module:Name-v0` does not match, because of its hyphen.
_IMPORT_STRING = re.compile(r".+[:.][^\W\d]\w*")
_ONLY_AGENT = "agent_0"


class Turn(NamedTuple):
    """What an agent is told. Unless it has ended, it is then to act."""

    agent: Agent
    # Not read after a termination.
    observation: Any
    # Since it last acted.
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False


class Environment(ABC):
    """An episode is over when no agent is left to act."""

    # The calls of `step` in which every agent acts once.
    steps_a_round = 1

    def __init__(self, inner: Any, agents: list[Agent]) -> None:
        self.agents = agents
        self._inner = inner

    def spaces(self, agent: Agent) -> Spaces:
        return spaces_of(self._inner.observation_space(agent), self._inner.action_space(agent))

    @abstractmethod
    def reset(self, seed: int | None) -> list[Turn]: ...

    @abstractmethod
    def step(self, actions: Mapping[Agent, Any]) -> list[Turn]: ...

    def close(self) -> None:
        self._inner.close()


class _Single(Environment):
    def spaces(self, agent: Agent) -> Spaces:
        return spaces_of(self._inner.observation_space, self._inner.action_space)

    def reset(self, seed: int | None) -> list[Turn]:
        observation, _ = self._inner.reset(seed=seed)
        return [Turn(_ONLY_AGENT, observation)]

    def step(self, actions: Mapping[Agent, Any]) -> list[Turn]:
        observation, reward, terminated, truncated, _ = self._inner.step(actions[_ONLY_AGENT])
        return [Turn(_ONLY_AGENT, observation, reward, terminated, truncated)]


class _Parallel(Environment):
    def reset(self, seed: int | None) -> list[Turn]:
        observations, _ = self._inner.reset(seed=seed)
        return [Turn(agent, observations[agent]) for agent in self._inner.agents]

    def step(self, actions: Mapping[Agent, Any]) -> list[Turn]:
        observations, rewards, terminations, truncations, _ = self._inner.step(dict(actions))
        live, turns = dict.fromkeys(self._inner.agents), []
        for agent in dict.fromkeys([*actions, *live]):
            truncated = truncations.get(agent, False)
            # An agent may leave unannounced, and with no last observation to look ahead from.
            gone = agent not in observations if truncated else agent not in live
            terminated = terminations.get(agent, False) or gone
            if agent in actions or not (terminated or truncated):
                seen = None if terminated else observations[agent]
                turns.append(Turn(agent, seen, rewards.get(agent, 0), terminated, truncated))
        return turns


class _TurnBased(Environment):
    def __init__(self, inner: Any, agents: list[Agent]) -> None:
        super().__init__(inner, agents)
        self.steps_a_round = len(agents)

    def reset(self, seed: int | None) -> list[Turn]:
        self._inner.reset(seed=seed)
        return self._until_one_acts()

    def step(self, actions: Mapping[Agent, Any]) -> list[Turn]:
        (action,) = actions.values()
        self._inner.step(action)
        return self._until_one_acts()

    def _until_one_acts(self) -> list[Turn]:
        turns = []
        while self._inner.agents:
            turns.append(turn := Turn(self._inner.agent_selection, *self._inner.last()[:4]))
            if not (turn.terminated or turn.truncated):
                break
            # The next step may write over the observation.
            turns[-1] = turn._replace(observation=deepcopy(turn.observation))
            self._inner.step(None)
        return turns


def make_environment(settings: Env) -> Environment:
    name = _registered_name(settings.id)
    made = _from_factory(settings) if name is None else _from_registry(name, settings)
    if isinstance(made, gymnasium.Env):
        return _Single(made, [_ONLY_AGENT])
    from pettingzoo import AECEnv, ParallelEnv

    if not isinstance(made, AECEnv | ParallelEnv):
        raise _no_factory(settings, made)
    if not getattr(made, "possible_agents", None):
        raise BadInput(f"env.id {settings.id} has no possible_agents. List all its agents there.")
    kind = _Parallel if isinstance(made, ParallelEnv) else _TurnBased
    return kind(made, list(made.possible_agents))


def _registered_name(env_id: str) -> str | None:
    """None for a factory. In `module:Name-v0`, the module is imported, and registers the name."""
    source, _, name = env_id.rpartition(":")
    is_import_string = _IMPORT_STRING.fullmatch(env_id)
    if not source:
        return None if is_import_string else name
    defined = cast(dict[str, object], imports.load(f"{source}:__dict__"))
    # Gymnasium takes an id without its version for the newest.
    is_registered = any(spec.name == name for spec in gymnasium.registry.values())
    return None if is_import_string and (name in defined or not is_registered) else name


def _from_factory(settings: Env) -> object:
    factory = imports.load(settings.id)
    if not callable(factory):
        raise _no_factory(settings, factory)
    return factory(**settings.kwargs)


def _no_factory(settings: Env, found: object) -> BadInput:
    example = f", as in {settings.id}:parallel_env" * hasattr(found, "parallel_env")
    return BadInput(
        f"env.id {settings.id} gives a {type(found).__name__}. Name a function or a class that "
        f"returns an environment of Gymnasium or PettingZoo{example}."
    )


def _from_registry(name: str, settings: Env) -> object:
    with suppress(gymnasium.error.UnregisteredEnv):
        return gymnasium.make(name, **settings.kwargs)
    import pettingzoo

    if name in pettingzoo.parallel_registry:
        return pettingzoo.make("parallel", name, **settings.kwargs)
    if name in pettingzoo.aec_registry:
        return pettingzoo.make("aec", name, **settings.kwargs)
    raise BadInput(
        f'env.id "{settings.id}" is not an environment of Gymnasium or PettingZoo.'
        + did_you_mean(name, [*gymnasium.registry, *pettingzoo.aec_registry])
        + " One of your own is named by its factory, as in envs.py:make."
    )
