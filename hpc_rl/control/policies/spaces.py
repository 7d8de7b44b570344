"""Observation and action spaces as plain data, which a saved module can hold.

They turn observations into a network's arrays and its outputs into actions. `spaces_of` builds them
from Gymnasium's.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from hpc_rl.errors import BadInput

Array = NDArray[Any]
# A float32 vector, which may be empty, and then each image with its channels first.
Observation = Sequence[Array]

# See `ContinuousActions.scales`.
NARROW_RANGE = 1e6
# It stands for no bound, since JSON has no infinity.
NO_BOUND = float(np.finfo(np.float32).max)
# The least height and width at which an array that does not hold bytes is taken for an image.
_MIN_IMAGE_SIDE = 16


class _ObservationPart(Struct, frozen=True, tag_field="kind"):
    # The keys and positions that lead to it through dicts and tuples.
    path: list[str | int]

    def _select(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key]
        return observation


class FlatPart(_ObservationPart, frozen=True, tag="numbers"):
    """A part of an observation that is flattened into the vector."""

    size: int
    binary: bool

    def encode(self, observation: Any) -> Array:
        return np.array(self._select(observation), np.float32).reshape(self.size)


class OneHotPart(_ObservationPart, frozen=True, tag="one_hot"):
    """A discrete part of an observation, which is one-hot encoded into the vector."""

    sizes: list[int]
    starts: list[int]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def binary(self) -> bool:
        return True

    def encode(self, observation: Any) -> Array:
        values, vector = np.ravel(self._select(observation)), np.zeros(self.size, np.float32)
        ends = accumulate(self.sizes)
        for value, start, size, end in zip(values, self.starts, self.sizes, ends, strict=True):
            if not start <= value < start + size:
                raise ValueError(f"The observation {value} is outside its space.")
            vector[end - size + int(value) - start] = 1
        return vector


class ImagePart(_ObservationPart, frozen=True, tag="image"):
    """A part of an observation that goes to a CNN."""

    # Channels, height and width.
    shape: tuple[int, int, int]
    channels_last: bool
    # "uint8", which a network gets divided by 255, or "float32".
    dtype: str

    def encode(self, observation: Any) -> Array:
        pixels = np.array(self._select(observation), self.dtype)
        return (np.moveaxis(pixels, -1, -3) if self.channels_last else pixels).reshape(self.shape)


class _ActionSpace(Struct, frozen=True, tag_field="kind"):
    shape: list[int]
    dtype: str

    def _as_env_actions(self, actions: Array) -> list[Any]:
        return list(actions.astype(self.dtype).reshape(len(actions), *self.shape))


class DiscreteActions(_ActionSpace, frozen=True, tag="choices"):
    """One choice from each of `sizes` options. A network gives all their logits, end to end."""

    sizes: list[int]
    starts: list[int]
    # Where in the vector the observation says which are allowed.
    mask_at: int | None = None

    @property
    def outputs(self) -> int:
        return sum(self.sizes)

    def decode(self, actions: Array) -> list[Any]:
        chosen = actions + self.starts
        return self._as_env_actions(chosen) if self.shape else list(chosen[:, 0].tolist())


class ContinuousActions(_ActionSpace, frozen=True, tag="amounts", omit_defaults=True):
    """Continuous actions. A network gives their means, where -1 and 1 stand for the bounds."""

    low: list[float]
    high: list[float]
    # For each action, the value that 0 stands for and how much 1 adds. Without this, an action
    # whose bounds are less than `NARROW_RANGE` apart is scaled to them, and any other is as given.
    scales: list[tuple[float, float]] | None = None

    @property
    def outputs(self) -> int:
        return len(self.low)

    def decode(self, actions: Array) -> list[Any]:
        low, high = np.array(self.low), np.array(self.high)
        if self.scales:
            centres, units = np.array(self.scales).T
            scaled = centres + actions * units
        else:
            spread = low + (actions + 1) / 2 * (high - low)
            scaled = np.where(high - low < NARROW_RANGE, spread, actions)
        return self._as_env_actions(scaled.clip(low, high))


class Spaces(Struct, frozen=True):
    """What one agent observes and how it acts."""

    vector: list[FlatPart | OneHotPart]
    images: list[ImagePart]
    actions: DiscreteActions | ContinuousActions

    @property
    def vector_size(self) -> int:
        return sum(part.size for part in self.vector)

    @property
    def mask(self) -> slice | None:
        """The vector's entries that are 0 for a choice that is not allowed."""
        if isinstance(self.actions, DiscreteActions) and self.actions.mask_at is not None:
            return slice(self.actions.mask_at, self.actions.mask_at + self.actions.outputs)
        return None

    def unscaled(self) -> "Spaces":
        """The spaces without their action scales, in which two modules for one agent may differ."""
        if isinstance(actions := self.actions, DiscreteActions):
            return self
        low, high = np.clip([actions.low, actions.high], -NO_BOUND, NO_BOUND).tolist()
        return replace(self, actions=replace(actions, low=low, high=high, scales=None))

    def encode(self, observation: Any) -> Observation:
        """A copy, since environments may write their next observation over it."""
        parts = [part.encode(observation) for part in self.vector] or [np.empty(0, np.float32)]
        vector = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return [vector, *[image.encode(observation) for image in self.images]]

    def blank(self, count: int) -> Observation:
        """A batch of zeros."""
        images = (np.zeros((count, *image.shape), image.dtype) for image in self.images)
        return [np.zeros((count, self.vector_size), np.float32), *images]

    def __str__(self) -> str:
        seen = [f"{self.vector_size} inputs"] * bool(self.vector)
        seen += [f"an image of {'x'.join(map(str, image.shape))}" for image in self.images]
        if isinstance(self.actions, DiscreteActions):
            done = f"{'x'.join(map(str, self.actions.sizes))} discrete actions"
        else:
            done = f"{math.prod(self.actions.shape)} continuous actions"
        return ", ".join([*seen, done + " with a mask" * bool(self.mask)])


def stacked(observations: Sequence[Observation]) -> Observation:
    """The observations as one batch: every array gains a first dimension."""
    return [np.array(column) for column in zip(*observations, strict=True)]


def spaces_of(observation_space: Space[Any], action_space: Space[Any]) -> Spaces:
    parts = list(_parts(observation_space, []))
    vector = [part for part in parts if not isinstance(part, ImagePart)]
    actions = _actions(action_space)
    # A Tuple has several, one for each choice.
    masks = [number for number, part in enumerate(vector) if _is_mask(part.path)]
    if masks and isinstance(actions, DiscreteActions):
        flags = [part for number in masks if isinstance(part := vector[number], FlatPart)]
        if len(flags) < len(masks) or sum(part.size for part in flags) != actions.outputs:
            raise BadInput(
                f"The observation's action_mask does not fit the actions {action_space}. "
                f"Make it a Box of {actions.outputs} zeros and ones, or rename it."
            )
        vector[masks[0] : masks[-1] + 1] = [replace(part, binary=True) for part in flags]
        actions = replace(actions, mask_at=sum(part.size for part in vector[: masks[0]]))
    return Spaces(vector, [part for part in parts if isinstance(part, ImagePart)], actions)


def _is_mask(path: list[str | int]) -> bool:
    return path[:1] == ["action_mask"]


def _parts(space: Space[Any], path: list[str | int]) -> Iterator[FlatPart | OneHotPart | ImagePart]:
    match space:
        case Dict() if space.spaces and all(isinstance(key, str | int) for key in space.spaces):
            for key, inner in space.spaces.items():
                yield from _parts(inner, [*path, key])
        case Tuple() if space.spaces:
            for position, inner in enumerate(space.spaces):
                yield from _parts(inner, [*path, position])
        case Discrete() | MultiDiscrete():
            yield OneHotPart(path, *_sizes_and_starts(space))
        case MultiBinary():
            yield FlatPart(path, math.prod(space.shape), binary=True)
        case Box():
            whole = np.dtype(space.dtype).kind != "f"
            binary = whole and bool((space.low >= 0).all() and (space.high <= 1).all())
            image = None if _is_mask(path) else _image(space, path)
            yield image or FlatPart(path, math.prod(space.shape), binary)
        case _:
            raise BadInput(
                f"The environment observes {space}, but only Box, Discrete, MultiDiscrete and "
                "MultiBinary can be trained on, alone or in a Dict or Tuple. "
                "Name a factory that wraps it in gymnasium.wrappers.TransformObservation."
            )


def _image(space: Box, path: list[str | int]) -> ImagePart | None:
    holds_bytes = space.dtype == "uint8" and bool((space.high == 255).all())
    dtype = "uint8" if holds_bytes else "float32"
    match space.shape:
        case (height, width) if holds_bytes:
            return ImagePart(path, (1, height, width), False, dtype)
        # Stacked frames are more channels.
        case (*frames, first, middle, last) if len(frames) <= 1:
            channels_last = last < first
            sides, channels = ((first, middle), last) if channels_last else ((middle, last), first)
            if holds_bytes or min(sides) >= _MIN_IMAGE_SIDE:
                return ImagePart(path, (math.prod(frames) * channels, *sides), channels_last, dtype)
    return None


def _actions(space: Space[Any]) -> DiscreteActions | ContinuousActions:
    shape, dtype = list(space.shape or ()), np.dtype(space.dtype)
    match space:
        case Discrete() | MultiDiscrete():
            return DiscreteActions(shape, dtype.name, *_sizes_and_starts(space))
        case MultiBinary():
            return DiscreteActions(
                shape, dtype.name, [2] * math.prod(shape), [0] * math.prod(shape)
            )
        case Box() if dtype.kind == "f":
            return _continuous_actions(space)
    raise BadInput(
        f"The environment acts in {space}, but only Discrete, MultiDiscrete, MultiBinary and a Box "
        "of floats can be trained. Name a factory that wraps it in "
        "gymnasium.wrappers.TransformAction."
    )


def _continuous_actions(space: Box) -> ContinuousActions:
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
    return ContinuousActions(
        list(space.shape), dtype.name, low, high, None if scales == implied else scales
    )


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
