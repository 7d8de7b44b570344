"""What a trainer's modules are as files: what replicas load, and what `final/` holds."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor


class Sharding:
    """How a trainer back end holds parameters. This base class is for whole ones on every rank."""

    # If so, every forward pass is a collective, and all ranks must make as many.
    is_divided = False

    def loading(self) -> AbstractContextManager[None]:
        """The context in which to load a `transformers` model."""
        return nullcontext()

    def whole_shape(self, tensor: Tensor) -> torch.Size:
        return tensor.shape

    def gather(self, tensor: Tensor) -> Tensor:
        """The whole value. It is a collective if parameters are divided."""
        return tensor.detach()

    def meta_like(self, tensor: Tensor) -> Tensor:
        return torch.empty(self.whole_shape(tensor), dtype=tensor.dtype, device="meta")


UNSHARDED = Sharding()


class ExportPart(NamedTuple):
    """Some tensors of a file, and the few parameters or buffers that they are made of."""

    # The live ones, which training changes in place. They may be divided among the ranks.
    sources: Sequence[Tensor]
    # From their whole values to the file's tensors by name. It is also called with meta tensors.
    convert: Callable[..., Mapping[str, Tensor]]
    # Relative to the folder. None is for `transformers`' shards, as many as it takes.
    file: str | None = None


class Export(NamedTuple):
    """All the files of one version of the weights."""

    pieces: Sequence[ExportPart]
    # Those that hold no tensors, and never change.
    files: Mapping[str, bytes]
    sharding: Sharding = UNSHARDED
