"""What an agent sees and does, as plain data, and how that becomes a network's arrays and back."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

Array = NDArray[Any]
# A float32 vector, which may be empty, and then each image with its channels first.
Observation = Sequence[Array]

NARROW_RANGE = 1e6
# It stands for no bound, since JSON has no infinity.
NO_BOUND = float(np.finfo(np.float32).max)


class _Part(Struct, frozen=True, tag_field="kind"):
    # The keys and positions that lead to it through dicts and tuples.
    path: list[str | int]

    def _within(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key]
        return observation


class Numbers(_Part, frozen=True, tag="numbers"):
    size: int
    binary: bool

    def encode(self, observation: Any) -> Array:
        return np.array(self._within(observation), np.float32).reshape(self.size)


class OneHot(_Part, frozen=True, tag="one_hot"):
    sizes: list[int]
    starts: list[int]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def binary(self) -> bool:
        return True

    def encode(self, observation: Any) -> Array:
        values, vector = np.ravel(self._within(observation)), np.zeros(self.size, np.float32)
        ends = accumulate(self.sizes)
        for value, start, size, end in zip(values, self.starts, self.sizes, ends, strict=True):
            if not start <= value < start + size:
                raise ValueError(f"The observation {value} is outside its space.")
            vector[end - size + int(value) - start] = 1
        return vector


class Image(_Part, frozen=True, tag="image"):
    # Channels, height and width.
    shape: tuple[int, int, int]
    channels_last: bool
    # "uint8", which a network gets divided by 255, or "float32".
    dtype: str

    def encode(self, observation: Any) -> Array:
        pixels = np.array(self._within(observation), self.dtype)
        return (np.moveaxis(pixels, -1, -3) if self.channels_last else pixels).reshape(self.shape)


class _Actions(Struct, frozen=True, tag_field="kind"):
    shape: list[int]
    dtype: str

    def _each(self, actions: Array) -> list[Any]:
        return list(actions.astype(self.dtype).reshape(len(actions), *self.shape))


class Choices(_Actions, frozen=True, tag="choices"):
    """One choice among each of `sizes`. A network gives all their logits, end to end."""

    sizes: list[int]
    starts: list[int]
    # Where in the vector the observation says which are allowed.
    mask_at: int | None = None

    @property
    def outputs(self) -> int:
        return sum(self.sizes)

    def decode(self, actions: Array) -> list[Any]:
        chosen = actions + self.starts
        return self._each(chosen) if self.shape else list(chosen[:, 0].tolist())


class Amounts(_Actions, frozen=True, tag="amounts", omit_defaults=True):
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
        return self._each(scaled.clip(low, high))


class Spaces(Struct, frozen=True):
    vector: list[Numbers | OneHot]
    images: list[Image]
    actions: Choices | Amounts

    @property
    def vector_size(self) -> int:
        return sum(part.size for part in self.vector)

    @property
    def mask(self) -> slice | None:
        """The vector's entries that are 0 for a choice that is not allowed."""
        if isinstance(self.actions, Choices) and self.actions.mask_at is not None:
            return slice(self.actions.mask_at, self.actions.mask_at + self.actions.outputs)
        return None

    def unscaled(self) -> "Spaces":
        """All that two modules for one environment have in common: each keeps its own scales."""
        if isinstance(actions := self.actions, Choices):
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
        if isinstance(self.actions, Choices):
            done = f"{'x'.join(map(str, self.actions.sizes))} discrete actions"
        else:
            done = f"{math.prod(self.actions.shape)} continuous actions"
        return ", ".join([*seen, done + " with a mask" * bool(self.mask)])


def stacked(observations: Sequence[Observation]) -> Observation:
    """As one batch: every array gains a first dimension."""
    return [np.array(column) for column in zip(*observations, strict=True)]
