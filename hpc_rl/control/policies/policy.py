"""Acting with a saved module. An MLP runs in numpy, so that a replica starts without torch."""

import math
import os
from collections.abc import Callable
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load

from hpc_rl.control.policies import saved
from hpc_rl.control.policies.saved import WEIGHTS_FILE, ModuleDescription
from hpc_rl.control.policies.spaces import Array, DiscreteActions, Observation, Spaces, stacked

_LAYERS = "network.actor.layers"


class Policy:
    """A saved module that chooses actions."""

    def __init__(
        self, spaces: Spaces, outputs: Callable[[Observation], Array], log_std: Array | float = 0.0
    ) -> None:
        self.spaces = spaces
        self._outputs = outputs
        self._log_std = log_std

    @classmethod
    def load(cls, folder: str | os.PathLike[str], network: str | None = None) -> "Policy":
        """`network` is the import string of the module's own class, if that has moved."""
        folder = Path(folder)
        description = saved.read_description(folder)
        spaces = description.spaces
        if spaces.images or description.shape.network:
            from hpc_rl.control.policies.actor_critic import ActorCritic

            module = ActorCritic.load(folder, network).to_best_device()
            log_std = 0.0 if module.log_std is None else module.log_std.numpy(force=True)
            return cls(spaces, module.outputs, log_std)
        tensors = _acting_tensors(folder, description)
        return cls(spaces, _NumpyActor(description, tensors), tensors.get("log_std", 0.0))

    @classmethod
    def untrained(cls, spaces: Spaces) -> "Policy":
        """A policy that samples every allowed discrete action with the same probability."""
        return cls(spaces, lambda batch: np.zeros((len(batch[0]), spaces.actions.outputs)))

    def act(self, observation: Any, random: np.random.Generator | None = None) -> Any:
        """The action for one observation: the likeliest, or with `random` a sampled one."""
        actions, _ = self.choose(stacked([self.spaces.encode(observation)]), random)
        return self.spaces.actions.decode(actions)[0]

    def choose(self, batch: Observation, random: np.random.Generator | None) -> tuple[Array, Array]:
        """Actions as they are trained on, of shape [batch, parts], and their log-probabilities."""
        outputs = self._outputs(batch)
        if isinstance(self.spaces.actions, DiscreteActions):
            if mask := self.spaces.mask:
                outputs = np.where(batch[0][:, mask] != 0, outputs, saved.MASKED_LOGIT)
            return _choices(outputs, self.spaces.actions.sizes, random)
        noise = random.standard_normal(outputs.shape, np.float32) if random else 0 * outputs
        densities = -0.5 * (noise**2 + math.log(2 * math.pi)) - self._log_std
        return outputs + noise * np.exp(self._log_std), densities.sum(-1)


def _choices(
    logits: Array, sizes: list[int], random: np.random.Generator | None
) -> tuple[Array, Array]:
    scores = logits + random.gumbel(size=logits.shape) if random else logits
    rows = np.arange(len(logits))
    choices, logprobs = np.empty((len(rows), len(sizes)), np.int64), np.zeros(len(rows))
    for part, (start, end) in enumerate(pairwise([0, *accumulate(sizes)])):
        choices[:, part] = chosen = scores[:, start:end].argmax(-1)
        own = logits[:, start:end]
        logprobs += own[rows, chosen] - np.logaddexp.reduce(own, axis=-1)
    return choices, logprobs


def _acting_tensors(folder: Path, description: ModuleDescription) -> dict[str, Array]:
    try:
        tensors = load(saved.read_file(folder, WEIGHTS_FILE))
    # A KeyError names a type that numpy lacks.
    except (SafetensorError, KeyError) as error:
        raise saved.damaged(folder / WEIGHTS_FILE, error) from None
    spaces = description.spaces
    sizes = [spaces.vector_size, *description.shape.hidden, spaces.actions.outputs]
    wanted = {"seen.mean": sizes[:1], "seen.variance": sizes[:1]}
    for number, (inputs, outputs) in enumerate(pairwise(sizes)):
        wanted[f"{_LAYERS}.{number}.weight"] = [outputs, inputs]
        wanted[f"{_LAYERS}.{number}.bias"] = [outputs]
    if not isinstance(spaces.actions, DiscreteActions):
        wanted["log_std"] = sizes[-1:]
    kinds = (_LAYERS, "log_std", *wanted)
    acting = {name: each for name, each in tensors.items() if name.startswith(kinds)}
    saved.require_tensors(folder, {name: each.shape for name, each in acting.items()}, wanted)
    return acting


class _NumpyActor:
    """The default network's policy head in numpy. It must compute what `ActorCritic` does."""

    def __init__(self, description: ModuleDescription, tensors: dict[str, Array]) -> None:
        shape = description.shape
        names = (f"{_LAYERS}.{number}" for number in range(len(shape.hidden) + 1))
        self._layers = [(tensors[f"{name}.weight"].T, tensors[f"{name}.bias"]) for name in names]
        self._normalizes = shape.normalize_observations
        self._mean = tensors["seen.mean"]
        self._deviation = np.sqrt(tensors["seen.variance"] + saved.MIN_VARIANCE)

    def __call__(self, batch: Observation) -> Array:
        (state,) = batch
        if self._normalizes:
            exact = (state - self._mean) / self._deviation
            state = exact.clip(-saved.MAX_DEVIATIONS, saved.MAX_DEVIATIONS).astype(np.float32)
        *hidden, (last_weight, last_bias) = self._layers
        for weight, bias in hidden:
            state = np.tanh(state @ weight + bias)
        outputs: Array = state @ last_weight + last_bias
        return outputs
