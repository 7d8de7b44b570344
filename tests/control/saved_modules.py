"""A job with three modules, and saved sets for it to start from."""

import gymnasium

from hpc_rl import ActorCritic, ModuleSet
from tests.control.rig import MULTI_CARTPOLE
from tests.runs.trial import CARTPOLE, merged

SHAPES = {"policy_0": {"hidden": [32]}, "policy_1": {"hidden": [64]}, "policy_2": {"hidden": [96]}}
THREE_AGENTS = merged(
    CARTPOLE, {"env": {"id": MULTI_CARTPOLE, "kwargs": {"agents": 3}}, "modules": SHAPES}
)


def saved_set(folder):
    """No two are alike, even in their statistics."""
    pole = gymnasium.make("CartPole-v1")
    modules = ModuleSet()
    for name, shape in SHAPES.items():
        modules[name] = ActorCritic.build(pole.observation_space, pole.action_space, **shape)
        modules[name].seen.mean.normal_(std=0.01)
    modules.save(folder)
    return modules


def tensors_of(module):
    return {name: each.tolist() for name, each in module.state_dict().items()}
