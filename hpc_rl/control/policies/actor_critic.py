"""The torch modules that a control job trains, and their networks. They work without a trainer."""

import math
import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import torch
from gymnasium import Space
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.distributions import Normal

from hpc_rl.control.policies import saved
from hpc_rl.control.policies.normalization import RunningMeanVariance
from hpc_rl.control.policies.saved import WEIGHTS_FILE, ModuleDescription
from hpc_rl.control.policies.spaces import (
    Array,
    DiscreteActions,
    Observation,
    spaces_of,
)
from hpc_rl.errors import BadInput
from hpc_rl.fs.atomic import write_atomic
from hpc_rl.spec import imports
from hpc_rl.spec.parsing import scalars
from hpc_rl.spec.sections.control import NetworkSettings, check_module_name

ImageShape = tuple[int, int, int]

_IMAGE_FEATURES = 128


class ActionScores(NamedTuple):
    """What a module computes for a batch of actions. Every shape is [batch]."""

    logprobs: Tensor
    entropies: Tensor
    values: Tensor


class ActorCritic(nn.Module):
    """A policy and value network, with the statistics that normalise observations and rewards."""

    def __init__(self, description: ModuleDescription) -> None:
        super().__init__()
        self.description = description
        spaces = description.spaces
        self.network = _build_network(description)
        continuous = not isinstance(spaces.actions, DiscreteActions)
        self.log_std = nn.Parameter(torch.zeros(spaces.actions.outputs)) if continuous else None
        # The statistics of observations and of returns. Saved files hold these two names.
        self.seen = RunningMeanVariance(
            [not part.binary for part in spaces.vector for _ in range(part.size)]
        )
        self.earned = RunningMeanVariance([True])
        # Dropout or batch statistics would make the trainer's policy differ from the replicas'.
        self.eval()

    @classmethod
    def build(
        cls, observation_space: Space[Any], action_space: Space[Any], **settings: Any
    ) -> Self:
        """A fresh module. `settings` are those of a module in a job file, such as `hidden`."""
        try:
            if network := settings.get("network"):
                settings["network"] = scalars.import_string(str(network), Path.cwd())
            shape = msgspec.convert(settings, NetworkSettings)
        except (msgspec.ValidationError, ValueError) as error:
            known = ", ".join(NetworkSettings.__struct_fields__)
            raise BadInput(f"Can't build the module: {error}. It takes {known}.") from None
        return cls(
            ModuleDescription(spaces=spaces_of(observation_space, action_space), shape=shape)
        )

    @classmethod
    def load(cls, folder: str | os.PathLike[str], network: str | None = None) -> Self:
        """`network` is the import string of the module's own class, if that has moved."""
        module = cls(saved.read_description(Path(folder)).with_network(network))
        module.load_weights(Path(folder))
        return module

    def save(self, folder: str | os.PathLike[str]) -> None:
        self.description.save(Path(folder))
        tensors = {name: storable_copy(each).cpu() for name, each in self.state_dict().items()}
        write_atomic(Path(folder, WEIGHTS_FILE), save(tensors))

    def load_weights(self, folder: Path) -> None:
        try:
            tensors = load(saved.read_file(folder, WEIGHTS_FILE))
        except SafetensorError as error:
            raise saved.damaged(folder / WEIGHTS_FILE, error) from None
        wanted = {name: each.shape for name, each in self.state_dict().items()}
        saved.require_tensors(folder, {name: each.shape for name, each in tensors.items()}, wanted)
        self.load_state_dict(tensors)

    def forward(self, batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The policy's outputs, before any mask, and the values."""
        count = len(batch[0])
        dtype = next((each.dtype for each in self.parameters()), torch.float32)
        # A rank with no steps must still reach every parameter, and not all networks take no rows.
        vector, *images = batch if count else (each.new_zeros(1, *each.shape[1:]) for each in batch)
        if self.description.shape.normalize_observations:
            vector = self.seen.standardised(vector)
        images = [each / 255 if each.dtype == torch.uint8 else each for each in images]
        outputs, values = self.network(vector.to(dtype), [each.to(dtype) for each in images])
        outputs, values = outputs.float(), values.float().reshape(len(vector))
        return (outputs, values) if count else (outputs[:0], values[:0])

    def score_actions(self, batch: Sequence[Tensor], actions: Tensor) -> ActionScores:
        """Each action's log-probability, and the entropy and the value where it was taken."""
        spaces = self.description.spaces
        outputs, values = self(batch)
        if not isinstance(spaces.actions, DiscreteActions):
            assert self.log_std is not None
            normal = Normal(outputs, self.log_std.float().exp(), validate_args=False)
            return ActionScores(normal.log_prob(actions).sum(-1), normal.entropy().sum(-1), values)
        if mask := spaces.mask:
            outputs = outputs.masked_fill(batch[0][:, mask] == 0, saved.MASKED_LOGIT)
        sizes = spaces.actions.sizes
        if len(sizes) == 1:
            table = outputs.log_softmax(-1)
        else:
            table = torch.cat([part.log_softmax(-1) for part in outputs.split(sizes, -1)], -1)
            actions = actions + actions.new_tensor([0, *sizes[:-1]]).cumsum(0)
        return ActionScores(
            table.gather(-1, actions).sum(-1), -(table.exp() * table).sum(-1), values
        )

    def to_best_device(self) -> Self:
        return self.to("cuda" if torch.cuda.is_available() else "cpu")

    @torch.no_grad()
    def outputs(self, batch: Observation) -> Array:
        outputs: Tensor = self([self.tensor(each) for each in batch])[0]
        return outputs.numpy(force=True)

    def tensor(self, array: Array) -> Tensor:
        return torch.tensor(array, device=self.seen.count.device)


class ModuleSet(dict[str, ActorCritic]):
    """Modules by name. It is saved like a run's `final/`: one folder for each module."""

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        if not (names := saved.modules_in(Path(folder))):
            raise BadInput(
                f"{folder} holds no folders of saved modules. Name one such as RUN/final."
            )
        return cls({name: ActorCritic.load(Path(folder, name)) for name in names})

    def save(self, folder: str | os.PathLike[str]) -> None:
        for name in self:
            check_module_name(name)
        for name, module in self.items():
            module.save(Path(folder, name))


def storable_copy(tensor: Tensor) -> Tensor:
    """A copy, since tensors may share memory, and not in bfloat16, which numpy can't read."""
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return tensor.detach().to(dtype, copy=True).contiguous()


def _build_network(description: ModuleDescription) -> nn.Module:
    spaces, shape = description.spaces, description.shape
    sizes = spaces.vector_size, [image.shape for image in spaces.images], spaces.actions.outputs
    if not shape.network:
        return _DefaultNetwork(*sizes, shape)
    own = imports.load(shape.network)
    if not (isinstance(own, type) and issubclass(own, nn.Module)):
        raise BadInput(
            f"The network {shape.network} is not a subclass of torch.nn.Module. Name one."
        )
    return own(*sizes, **shape.network_kwargs)


class _DefaultNetwork(nn.Module):
    """Separate tanh networks for the policy and the value, which share a small CNN per image."""

    def __init__(
        self, inputs: int, images: list[ImageShape], outputs: int, shape: NetworkSettings
    ) -> None:
        super().__init__()
        # Saved files hold this name.
        self.eyes = nn.ModuleList(_cnn(image, shape.conv) for image in images)
        sizes = [inputs + _IMAGE_FEATURES * len(images), *shape.hidden]
        # The small gain makes the first policy nearly uniform.
        self.actor = _Mlp([*sizes, outputs], last_gain=0.01)
        self.critic = _Mlp([*sizes, 1], last_gain=1.0)

    def forward(self, vector: Tensor, images: list[Tensor]) -> tuple[Tensor, Tensor]:
        if images:
            features = (cnn(image) for cnn, image in zip(self.eyes, images, strict=True))
            vector = torch.cat([vector, *features], dim=1)
        return self.actor(vector), self.critic(vector)


class _Mlp(nn.Module):
    def __init__(self, sizes: list[int], last_gain: float) -> None:
        super().__init__()
        *hidden, last = (nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes))
        self.layers = nn.ModuleList([*map(_orthogonal, hidden), _orthogonal(last, last_gain)])

    def forward(self, state: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer in hidden:
            state = layer(state).tanh()
        outputs: Tensor = last(state)
        return outputs


def _cnn(image: ImageShape, settings: list[tuple[int, int, int]]) -> nn.Module:
    """Padded, so that any image is large enough. The norm keeps the tanh from saturating."""
    channels, *sides = image
    layers: list[nn.Module] = []
    for filters, kernel, stride in settings:
        padding = kernel // 2
        layers += [_orthogonal(nn.Conv2d(channels, filters, kernel, stride, padding)), nn.ReLU()]
        channels, sides = filters, [(side + 2 * padding - kernel) // stride + 1 for side in sides]
    linear = _orthogonal(nn.Linear(channels * math.prod(sides), _IMAGE_FEATURES))
    return nn.Sequential(*layers, nn.Flatten(), linear, nn.LayerNorm(_IMAGE_FEATURES), nn.Tanh())


def _orthogonal(layer: nn.Linear | nn.Conv2d, gain: float = math.sqrt(2)) -> nn.Module:
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
