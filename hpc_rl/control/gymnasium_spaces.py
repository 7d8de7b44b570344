"""Gymnasium's spaces as ours, which a saved module can hold."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple
from msgspec.structs import replace

from hpc_rl.control.spaces import (
    NARROW_RANGE,
    NO_BOUND,
    Amounts,
    Choices,
    Image,
    Numbers,
    OneHot,
    Spaces,
)
from hpc_rl.errors import BadInput

# The least height and width at which an array that does not hold bytes is taken for an image.
_LEAST_SIDE = 16


def spaces_of(observation_space: Space[Any], action_space: Space[Any]) -> Spaces:
    parts = list(_parts(observation_space, []))
    vector = [part for part in parts if not isinstance(part, Image)]
    actions = _actions(action_space)
    # A Tuple has several, one for each choice.
    masks = [number for number, part in enumerate(vector) if _is_mask(part.path)]
    if masks and isinstance(actions, Choices):
        flags = [part for number in masks if isinstance(part := vector[number], Numbers)]
        if len(flags) < len(masks) or sum(part.size for part in flags) != actions.outputs:
            raise BadInput(
                f"The observation's action_mask does not fit the actions {action_space}. "
                f"Make it a Box of {actions.outputs} zeros and ones, or rename it."
            )
        vector[masks[0] : masks[-1] + 1] = [replace(part, binary=True) for part in flags]
        actions = replace(actions, mask_at=sum(part.size for part in vector[: masks[0]]))
    return Spaces(vector, [part for part in parts if isinstance(part, Image)], actions)


def _is_mask(path: list[str | int]) -> bool:
    return path[:1] == ["action_mask"]


def _parts(space: Space[Any], path: list[str | int]) -> Iterator[Numbers | OneHot | Image]:
    match space:
        case Dict() if space.spaces and all(isinstance(key, str | int) for key in space.spaces):
            for key, inner in space.spaces.items():
                yield from _parts(inner, [*path, key])
        case Tuple() if space.spaces:
            for position, inner in enumerate(space.spaces):
                yield from _parts(inner, [*path, position])
        case Discrete() | MultiDiscrete():
            yield OneHot(path, *_sizes_and_starts(space))
        case MultiBinary():
            yield Numbers(path, math.prod(space.shape), binary=True)
        case Box():
            whole = np.dtype(space.dtype).kind != "f"
            binary = whole and bool((space.low >= 0).all() and (space.high <= 1).all())
            image = None if _is_mask(path) else _image(space, path)
            yield image or Numbers(path, math.prod(space.shape), binary)
        case _:
            raise BadInput(
                f"The environment observes {space}, but only Box, Discrete, MultiDiscrete and "
                "MultiBinary can be trained on, alone or in a Dict or Tuple. "
                "Name a factory that wraps it in gymnasium.wrappers.TransformObservation."
            )


def _image(space: Box, path: list[str | int]) -> Image | None:
    holds_bytes = space.dtype == "uint8" and bool((space.high == 255).all())
    dtype = "uint8" if holds_bytes else "float32"
    match space.shape:
        case (height, width) if holds_bytes:
            return Image(path, (1, height, width), False, dtype)
        # Stacked frames are more channels.
        case (*frames, first, middle, last) if len(frames) <= 1:
            channels_last = last < first
            sides, channels = ((first, middle), last) if channels_last else ((middle, last), first)
            if holds_bytes or min(sides) >= _LEAST_SIDE:
                return Image(path, (math.prod(frames) * channels, *sides), channels_last, dtype)
    return None


def _actions(space: Space[Any]) -> Choices | Amounts:
    shape, dtype = list(space.shape or ()), np.dtype(space.dtype)
    match space:
        case Discrete() | MultiDiscrete():
            return Choices(shape, dtype.name, *_sizes_and_starts(space))
        case MultiBinary():
            return Choices(shape, dtype.name, [2] * math.prod(shape), [0] * math.prod(shape))
        case Box() if dtype.kind == "f":
            return _amounts(space)
    raise BadInput(
        f"The environment acts in {space}, but only Discrete, MultiDiscrete, MultiBinary and a Box "
        "of floats can be trained. Name a factory that wraps it in "
        "gymnasium.wrappers.TransformAction."
    )


def _amounts(space: Box) -> Amounts:
    dtype = np.dtype(space.dtype)
    bounds = np.array([space.low.ravel(), space.high.ravel()], float)
    # People write a float type's limit for infinity, and float32's also in a Box of float64.
    is_open = np.isin(abs(bounds), [math.inf, NO_BOUND, float(np.finfo(dtype.name).max)])
    pairs = np.where(is_open, np.copysign(math.inf, bounds), bounds).T.tolist()
    scales = [_scale(*pair) for pair in pairs]
    most = NO_BOUND if (abs(bounds[~is_open]) < NO_BOUND).all() else float(np.finfo(float).max)
    low, high = bounds.clip(-most, most).tolist()
    # Scales that follow from the bounds are not stored.
    implied = [
        _scale(*pair) if pair[1] - pair[0] < NARROW_RANGE else (0, 1)
        for pair in zip(low, high, strict=True)
    ]
    return Amounts(list(space.shape), dtype.name, low, high, None if scales == implied else scales)


def _scale(low: float, high: float) -> tuple[float, float]:
    """The value that a network's 0 stands for, and how much its 1 adds."""
    match [bound for bound in (low, high) if math.isfinite(bound)]:
        case [_, _]:
            return low / 2 + high / 2, high / 2 - low / 2
        case [bound]:
            return min(max(0.0, low), high), max(1.0, abs(bound))
    return 0.0, 1.0


def _sizes_and_starts(space: "Discrete[Any] | MultiDiscrete") -> tuple[list[int], list[int]]:
    sizes = space.n if isinstance(space, Discrete) else space.nvec
    return np.ravel(sizes).tolist(), np.ravel(space.start).tolist()
