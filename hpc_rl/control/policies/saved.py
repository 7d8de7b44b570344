"""The files of a saved module, which loads without its job. A saved set is a folder of modules."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from hpc_rl.control.policies.spaces import Spaces
from hpc_rl.errors import BadInput
from hpc_rl.fs.atomic import is_listed, listing, write_atomic
from hpc_rl.fs.checksums import format_of
from hpc_rl.spec import imports
from hpc_rl.spec.sections.control import NetworkSettings

FORMAT = 1
WEIGHTS_FILE = "model.safetensors"
DESCRIPTION_FILE = "module.json"

# The trainer and `Policy` must agree on these. Normalised values are clipped to MAX_DEVIATIONS.
MAX_DEVIATIONS = 10.0
MIN_VARIANCE = 1e-8
# It gives a probability of exactly 0, but is finite so that the entropy is too.
MASKED_LOGIT = -1e4

TensorShapes = Mapping[str, Sequence[int]]


class ModuleDescription(msgspec.Struct, frozen=True, kw_only=True):
    """The content of module.json: a module's spaces and network settings."""

    format: int = FORMAT
    spaces: Spaces
    shape: NetworkSettings

    def encode(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomic(folder / DESCRIPTION_FILE, self.encode(), durable=False)

    def with_network(self, network: str | None) -> "ModuleDescription":
        """A copy that finds the user's network class under a new import string."""
        if not (network and self.shape.network):
            return self
        source, name = imports.split(network)
        if imports.is_file(source):
            network = f"{os.path.abspath(source)}:{name}"
        shape = msgspec.structs.replace(self.shape, network=network)
        return msgspec.structs.replace(self, shape=shape)


def is_module(folder: Path) -> bool:
    return is_listed(folder / DESCRIPTION_FILE)


def modules_in(folder: Path) -> list[str]:
    return [name for name in listing(folder) if is_module(folder / name)]


def read_description(folder: Path) -> ModuleDescription:
    data = read_file(folder, DESCRIPTION_FILE)
    try:
        if (found := format_of(data)) == FORMAT:
            return msgspec.json.decode(data, type=ModuleDescription)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise damaged(folder / DESCRIPTION_FILE, error) from None
    raise BadInput(
        f"The module in {folder} has format {found}, and this hpc-rl reads format {FORMAT}. "
        "Use the version of hpc-rl that wrote it."
    )


def read_file(folder: Path, name: str) -> bytes:
    try:
        return (folder / name).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        inner = " or ".join(str(folder / each) for each in modules_in(folder))
        raise BadInput(
            f"{folder} is not a saved module: it has no {name}. "
            f"Name {inner or 'a folder such as RUN/final/default'}."
        ) from None
    except OSError as error:
        raise BadInput(f"Can't read {folder / name}: {error.strerror}.") from None


def require_tensors(folder: Path, found: TensorShapes, wanted: TensorShapes) -> None:
    if difference := _difference(found, wanted):
        raise BadInput(
            f"{folder / WEIGHTS_FILE} {difference}. Use the network with which it was saved."
        )


def _difference(found: TensorShapes, wanted: TensorShapes) -> str | None:
    for name in {**wanted, **found}:
        if name not in found:
            return f"has no {name}"
        if name not in wanted:
            return f"has {name}, which the module lacks"
        if list(found[name]) != list(wanted[name]):
            return f"has {name} of shape {list(found[name])}, not {list(wanted[name])}"
    return None


def damaged(file: Path, fault: object) -> BadInput:
    return BadInput(f"{file} is damaged: {fault}. Copy or export the module again.")
