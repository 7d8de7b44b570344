"""The built-in network, and the user's own. Each gives a policy's outputs and a value."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from hpc_rl.control.description import Description
from hpc_rl.errors import BadInput
from hpc_rl.spec import imports
from hpc_rl.spec.control import Shape

ImageShape = tuple[int, int, int]

_IMAGE_FEATURES = 128


def build_network(description: Description) -> nn.Module:
    spaces, shape = description.spaces, description.shape
    sizes = spaces.vector_size, [image.shape for image in spaces.images], spaces.actions.outputs
    if not shape.network:
        return _BuiltIn(*sizes, shape)
    own = imports.load(shape.network)
    if not (isinstance(own, type) and issubclass(own, nn.Module)):
        raise BadInput(
            f"The network {shape.network} is not a subclass of torch.nn.Module. Name one."
        )
    return own(*sizes, **shape.network_kwargs)


class _BuiltIn(nn.Module):
    """Two separate tanh networks, which share a small CNN for each image."""

    def __init__(self, inputs: int, images: list[ImageShape], outputs: int, shape: Shape) -> None:
        super().__init__()
        self.eyes = nn.ModuleList(_cnn(image, shape.conv) for image in images)
        sizes = [inputs + _IMAGE_FEATURES * len(images), *shape.hidden]
        # The small gain makes the first policy nearly uniform.
        self.actor = _Mlp([*sizes, outputs], last_gain=0.01)
        self.critic = _Mlp([*sizes, 1], last_gain=1.0)

    def forward(self, vector: Tensor, images: list[Tensor]) -> tuple[Tensor, Tensor]:
        if images:
            seen = (eye(image) for eye, image in zip(self.eyes, images, strict=True))
            vector = torch.cat([vector, *seen], dim=1)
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
