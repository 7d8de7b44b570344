"""Gymnasium environments, as a policy sees them: float32 vectors in, plain actions out."""

import math
import re
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from hpc_rl.control.description import Spaces
from hpc_rl.errors import BadInput
from hpc_rl.spec import imports
from hpc_rl.spec.control import Env
from hpc_rl.spec.suggest import did_you_mean

Environment = gymnasium.Env[Any, Any]

# Gymnasium's own `module:Name-v0` does not match, because of its hyphen.
_IMPORT_STRING = re.compile(r".+[:.][^\W\d]\w*")


def make_environment(settings: Env) -> Environment:
    if not _IMPORT_STRING.fullmatch(settings.id):
        return _make_registered(settings)
    factory = imports.load(settings.id)
    made = factory(**settings.kwargs) if callable(factory) else factory
    if not (callable(factory) and isinstance(made, gymnasium.Env)):
        raise BadInput(
            f"env.id {settings.id} gives a {type(made).__name__}. "
            "Name a function or a class that returns a gymnasium.Env."
        )
    return made


def spaces_of(environment: Environment) -> Spaces:
    match environment.observation_space:
        case Discrete(n=count):
            observations = int(count)
        case Box(shape=shape) if len(shape) <= 1:
            observations = math.prod(shape)
        case other:
            raise BadInput(
                f"env.id observes {other}, but only a Discrete or a flat Box can be trained on. "
                "Name a factory that wraps it in gymnasium.wrappers.FlattenObservation."
            )
    match environment.action_space:
        case Discrete(n=count):
            return Spaces(observations, int(count), continuous=False)
        case Box(shape=shape, dtype=dtype) if np.dtype(dtype).kind == "f":
            return Spaces(observations, math.prod(shape), continuous=True)
        case other:
            raise BadInput(
                f"env.id acts in {other}, but only a Discrete or a Box of floats can be trained. "
                "Name a factory that wraps it in gymnasium.wrappers.TransformAction."
            )


def to_vectors(space: gymnasium.Space[Any], observations: np.ndarray) -> np.ndarray:
    """A batch of observations, with shape [environments, length]."""
    if isinstance(space, Discrete):
        return np.asarray(observations[:, None] - space.start == np.arange(space.n), np.float32)
    return observations.astype(np.float32).reshape(len(observations), -1)


def into_space(space: gymnasium.Space[Any], actions: np.ndarray) -> np.ndarray:
    """A batch of a policy's actions, as the environments take them."""
    if isinstance(space, Discrete):
        return np.asarray(actions + space.start)
    assert isinstance(space, Box)
    return actions.reshape(-1, *space.shape).clip(space.low, space.high).astype(space.dtype)


def _make_registered(settings: Env) -> Environment:
    try:
        return gymnasium.make(settings.id, **settings.kwargs)
    except gymnasium.error.UnregisteredEnv:
        raise BadInput(
            f'env.id "{settings.id}" is not a Gymnasium environment.'
            + did_you_mean(settings.id, list(gymnasium.registry))
            + " One of your own is named by its factory, as in envs.py:make."
        ) from None
