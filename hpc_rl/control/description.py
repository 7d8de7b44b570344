"""What a saved module is, so that it loads without its job."""

from pathlib import Path

import msgspec

from hpc_rl.errors import BadInput

FORMAT = 1
WEIGHTS_FILE = "model.safetensors"
DESCRIPTION_FILE = "module.json"


class Spaces(msgspec.Struct, frozen=True):
    # The length of an observation. A discrete one is given one-hot.
    observations: int
    # The number of choices or, if continuous, the length of an action.
    actions: int
    continuous: bool


class _Versioned(msgspec.Struct, frozen=True):
    format: int


class Description(_Versioned, frozen=True, kw_only=True, tag_field="kind", tag="mlp"):
    format: int = FORMAT
    spaces: Spaces
    hidden: list[int]

    def save(self, folder: Path) -> None:
        (folder / DESCRIPTION_FILE).write_bytes(msgspec.json.encode(self))


def read_description(folder: Path) -> Description:
    data = (folder / DESCRIPTION_FILE).read_bytes()
    if (found := msgspec.json.decode(data, type=_Versioned).format) != FORMAT:
        raise BadInput(
            f"The module in {folder} has format {found}, and this hpc-rl reads format {FORMAT}. "
            "Use the version of hpc-rl that wrote it."
        )
    return msgspec.json.decode(data, type=Description)
