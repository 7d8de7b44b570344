"""Which module plays each agent. It is decided once, at submission, so that all replicas agree."""

from contextlib import closing
from pathlib import Path
from typing import Literal

import msgspec

from hpc_rl.control.policies.spaces import Spaces
from hpc_rl.control.rollout.environment import Agent, as_bad_input, make_environment
from hpc_rl.errors import BadInput, did_you_mean
from hpc_rl.spec import imports
from hpc_rl.spec.job import Job

_FILE = "cast.json"


class PolicyMapping(msgspec.Struct, frozen=True, kw_only=True):
    """Each agent's module, and each module's spaces. It is stored among the run's inputs."""

    format: Literal[1] = 1
    # Each agent's module, in the environment's order of agents.
    modules: list[str]
    # By module, in the job's order.
    spaces: dict[str, Spaces]

    def save(self, folder: Path) -> None:
        (folder / _FILE).write_bytes(msgspec.json.encode(self))


def read_mapping(folder: Path) -> PolicyMapping:
    return msgspec.json.decode((folder / _FILE).read_bytes(), type=PolicyMapping)


def resolve_mapping(job: Job) -> PolicyMapping:
    """Make and reset the environment, and map its agents to modules. Raises BadInput."""
    spaces = _agent_spaces(job)
    modules = _module_of_each(job, list(spaces))
    first_agents: dict[str, Agent] = {}
    for agent, name in zip(spaces, modules, strict=True):
        if spaces[first := first_agents.setdefault(name, agent)] != spaces[agent]:
            raise BadInput(
                f"The module {name} can't play both {first} ({spaces[first]}) and {agent} "
                f"({spaces[agent]}), since their spaces differ. Give each its own under modules."
            )
    if idle := [name for name in job.modules if name not in first_agents]:
        raise BadInput(
            f"env.policy_mapping sends no agent to {', '.join(idle)}. "
            "Change the mapping, or remove that from modules."
        )
    return PolicyMapping(
        modules=modules, spaces={name: spaces[first_agents[name]] for name in job.modules}
    )


def _agent_spaces(job: Job) -> dict[Agent, Spaces]:
    assert job.env
    problem = f"Can't start the environment {job.env.id}. Check env.id and env.kwargs."
    with as_bad_input(problem), closing(make_environment(job.env)) as environment:
        spaces = {agent: environment.spaces(agent) for agent in environment.agents}
        turns = environment.reset(job.seed)
        with as_bad_input(f"The first observation of {job.env.id} does not fit its space."):
            for turn in turns:
                spaces[turn.agent].encode(turn.observation)
    return spaces


def _module_of_each(job: Job, agents: list[Agent]) -> list[str]:
    assert job.env
    names = list(job.modules)
    if job.env.policy_mapping:
        return [_call_mapping(job.env.policy_mapping, agent, names) for agent in agents]
    if len(names) not in (1, len(agents)):
        raise BadInput(
            f"modules names {', '.join(names)}, but {job.env.id} has {len(agents)} agent(s). "
            "Name one module for all, or one for each, or add env.policy_mapping."
        )
    return names * (len(agents) // len(names))


def _call_mapping(mapping: str, agent: Agent, names: list[str]) -> str:
    function = imports.load(mapping)
    if not callable(function):
        raise BadInput(
            f"env.policy_mapping {mapping} is not a function of an agent's id. Name one."
        )
    with as_bad_input(f"env.policy_mapping {mapping} failed on the agent {agent!r}."):
        name = function(agent)
    if not isinstance(name, str) or name not in names:
        raise BadInput(
            f"env.policy_mapping sends the agent {agent!r} to {name!r}, which is not a module of "
            f"the job.{did_you_mean(str(name), names)} "
            f"Add it under modules, or return {' or '.join(names)}."
        )
    return name
