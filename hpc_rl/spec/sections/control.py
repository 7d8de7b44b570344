"""The sections that only a control job has: `env`, `modules` and `warm_start`."""

import re
from typing import Any

from msgspec import field

from hpc_rl.errors import BadInput
from hpc_rl.spec.sections.base import ImportString, LocalPath, Positive, Section


class EnvSettings(Section, kw_only=True, frozen=True):
    """The `env` section: the environment, and how much of it one task plays."""

    id: ImportString
    kwargs: dict[str, Any] = {}
    policy_mapping: ImportString | None = None
    copies: Positive = 8
    fragment_steps: Positive = 64


class NetworkSettings(Section, kw_only=True, frozen=True):
    """The settings of a module that are saved with it: its network and its normalisation."""

    hidden: list[Positive] = field(default_factory=lambda: [64, 64])
    # The channels, kernel and stride of each layer.
    conv: list[tuple[Positive, Positive, Positive]] = field(
        default_factory=lambda: [(16, 5, 2), (32, 3, 2), (32, 3, 2)]
    )
    network: ImportString | None = None
    network_kwargs: dict[str, Any] = {}
    normalize_observations: bool = True
    normalize_returns: bool = True


class ModuleSettings(NetworkSettings, kw_only=True, frozen=True):
    """One entry of `modules`: a policy with its value function."""

    load_from: LocalPath | None = None
    frozen: bool = False

    @property
    def shape(self) -> NetworkSettings:
        return NetworkSettings(
            **{name: getattr(self, name) for name in NetworkSettings.__struct_fields__}
        )


class WarmStartSettings(Section, kw_only=True, frozen=True):
    """The `warm_start` section: saved modules to start from."""

    path: LocalPath
    modules: list[str] | None = None


def check_module_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w-]{0,63}", name):
        raise BadInput(
            f'"{name}" is not a valid module name. It is used in folder and metric names. '
            "Use at most 64 letters, digits, _ and -."
        )


# The keys that a language job refuses.
CONTROL_ONLY = ["env", "modules", "warm_start", "eval.max_steps"]
