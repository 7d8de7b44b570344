"""The settings of what a control job trains."""

import re
from typing import Any

from msgspec import field

from hpc_rl.errors import BadInput
from hpc_rl.spec.sections.base import ImportString, LocalPath, Positive, Section


class EnvSettings(Section, kw_only=True, frozen=True):
    id: ImportString
    kwargs: dict[str, Any] = {}
    policy_mapping: ImportString | None = None
    copies: Positive = 8
    fragment_steps: Positive = 64


class NetworkSettings(Section, kw_only=True, frozen=True):
    """The settings that are saved with a module."""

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
    load_from: LocalPath | None = None
    frozen: bool = False

    @property
    def shape(self) -> NetworkSettings:
        return NetworkSettings(
            **{name: getattr(self, name) for name in NetworkSettings.__struct_fields__}
        )


class WarmStartSettings(Section, kw_only=True, frozen=True):
    path: LocalPath
    modules: list[str] | None = None


def check_module_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w-]{0,63}", name):
        raise BadInput(
            f'"{name}" can\'t name a module, whose folder and figures are named after it. '
            "Use only letters, digits, _ and -, and 64 at most."
        )


# What a control job gets, beneath its file, in place of a language job's defaults.
CONTROL_DEFAULTS: dict[str, Any] = {
    "modules": {"default": {}},
    "trainer": {
        "algorithm": "ppo",
        "batch_size": 4,
        "lr": 1e-3,
        "precision": "float32",
        "passes": 8,
        "minibatches": 4,
        "gamma": 0.99,
    },
}

# The keys that a language job refuses.
CONTROL_ONLY = ["env", "modules", "warm_start", "eval.episodes", "eval.max_steps"]
