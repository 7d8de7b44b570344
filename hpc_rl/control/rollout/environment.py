"""One interface to Gymnasium's environments and to both kinds of PettingZoo's."""

import contextlib
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple, cast

import gymnasium

from hpc_rl.control.policies.spaces import Spaces, spaces_of
from hpc_rl.errors import BadInput, did_you_mean, user_traceback
from hpc_rl.rollout.actor import ContractError
from hpc_rl.spec import imports
from hpc_rl.spec.sections.control import EnvSettings

Agent = Hashable

# Gymnasium's own `module:Name-v0` does not match, because of its hyphen.
_IMPORT_STRING = re.compile(r".+[:.][^\W\d]\w*")
_ONLY_AGENT = "agent_0"


class AgentTurn(NamedTuple):
    """What the environment reports to one agent. Unless the agent has ended, it must then act."""

    agent: Agent
    # Not read after a termination.
    observation: Any
    # The reward since it last acted.
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    info: Any = None


class Environment(ABC):
    """An environment as agents that take turns. An episode ends when none is left to act."""

    # The calls of `step` in which every agent acts once.
    steps_per_round = 1

    def __init__(self, inner: Any, agents: list[Agent]) -> None:
        self.agents = agents
        self._inner = inner

    def spaces(self, agent: Agent) -> Spaces:
        return spaces_of(self._inner.observation_space(agent), self._inner.action_space(agent))

    @abstractmethod
    def reset(self, seed: int | None) -> list[AgentTurn]: ...

    @abstractmethod
    def step(self, actions: Mapping[Agent, Any]) -> list[AgentTurn]: ...

    def close(self) -> None:
        self._inner.close()


class _SingleAgentEnv(Environment):
    def spaces(self, agent: Agent) -> Spaces:
        return spaces_of(self._inner.observation_space, self._inner.action_space)

    def reset(self, seed: int | None) -> list[AgentTurn]:
        observation, _ = self._inner.reset(seed=seed)
        return [AgentTurn(_ONLY_AGENT, observation)]

    def step(self, actions: Mapping[Agent, Any]) -> list[AgentTurn]:
        observation, reward, terminated, truncated, info = self._inner.step(actions[_ONLY_AGENT])
        return [AgentTurn(_ONLY_AGENT, observation, reward, terminated, truncated, info)]


class _ParallelEnv(Environment):
    def reset(self, seed: int | None) -> list[AgentTurn]:
        observations, _ = self._inner.reset(seed=seed)
        return [AgentTurn(agent, observations[agent]) for agent in self._inner.agents]

    def step(self, actions: Mapping[Agent, Any]) -> list[AgentTurn]:
        observations, rewards, terminations, truncations, infos = self._inner.step(dict(actions))
        live, turns = dict.fromkeys(self._inner.agents), []
        for agent in dict.fromkeys([*actions, *live]):
            truncated = truncations.get(agent, False)
            # An agent may leave unannounced, and with no last observation to look ahead from.
            gone = agent not in observations if truncated else agent not in live
            terminated = terminations.get(agent, False) or gone
            if agent in actions or not (terminated or truncated):
                seen = None if terminated else observations[agent]
                reward, info = rewards.get(agent, 0), (infos or {}).get(agent)
                turns.append(AgentTurn(agent, seen, reward, terminated, truncated, info))
        return turns


class _TurnBasedEnv(Environment):
    def __init__(self, inner: Any, agents: list[Agent]) -> None:
        super().__init__(inner, agents)
        self.steps_per_round = len(agents)

    def reset(self, seed: int | None) -> list[AgentTurn]:
        self._inner.reset(seed=seed)
        return self._until_one_acts()

    def step(self, actions: Mapping[Agent, Any]) -> list[AgentTurn]:
        (action,) = actions.values()
        self._inner.step(action)
        return self._until_one_acts()

    def _until_one_acts(self) -> list[AgentTurn]:
        turns = []
        while self._inner.agents:
            turns.append(turn := AgentTurn(self._inner.agent_selection, *self._inner.last()))
            if not (turn.terminated or turn.truncated):
                break
            # The next step may write over the observation.
            turns[-1] = turn._replace(observation=deepcopy(turn.observation))
            self._inner.step(None)
        return turns


def make_environment(settings: EnvSettings) -> Environment:
    name = _registered_name(settings.id)
    if name is not None:
        made = _from_registry(name, settings)
    elif callable(factory := imports.load(settings.id)):
        made = factory(**settings.kwargs)
    else:
        raise _no_factory(settings, factory)
    if isinstance(made, gymnasium.Env):
        return _SingleAgentEnv(made, [_ONLY_AGENT])
    from pettingzoo import AECEnv, ParallelEnv

    if not isinstance(made, AECEnv | ParallelEnv):
        raise _no_factory(settings, made)
    if not getattr(made, "possible_agents", None):
        raise BadInput(f"env.id {settings.id} has no possible_agents. List all its agents there.")
    kind = _ParallelEnv if isinstance(made, ParallelEnv) else _TurnBasedEnv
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


def _no_factory(settings: EnvSettings, found: object) -> BadInput:
    example = f", as in {settings.id}:parallel_env" * hasattr(found, "parallel_env")
    return BadInput(
        f"env.id {settings.id} gives a {type(found).__name__}. Name a function or a class that "
        f"returns an environment of Gymnasium or PettingZoo{example}."
    )


def _from_registry(name: str, settings: EnvSettings) -> object:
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


@contextmanager
def as_bad_input(problem: str) -> Iterator[None]:
    """Turn an exception of the user's code into BadInput: `problem`, then the user's traceback."""
    try:
        yield
    except BadInput:
        raise
    except ContractError as error:
        raise BadInput(str(error)) from None
    except (Exception, SystemExit) as error:
        ours = (str(Path(__file__).parents[2]), contextlib.__file__)
        raise BadInput(f"{problem}\n{user_traceback(error, ours, chain=False)}") from None
