"""What a trainer's modules are as files: what replicas load, and what `final/` holds."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor


class ExportPart(NamedTuple):
    """Some tensors of a file, and the few parameters or buffers that they are made of."""

    # The live ones, which training changes in place. ZeRO may have scattered them over the ranks.
    sources: Sequence[Tensor]
    # From their whole values to the file's tensors by name. It is also called with meta tensors.
    convert: Callable[..., Mapping[str, Tensor]]
    # Relative to the folder. None is for `transformers`' shards, as many as it takes.
    file: str | None = None


class Export(NamedTuple):
    pieces: Sequence[ExportPart]
    # Those that hold no tensors, and never change.
    files: Mapping[str, bytes]
