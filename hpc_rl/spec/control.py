"""The settings of what a control job trains."""

from typing import Any

from msgspec import field

from hpc_rl.spec.section import ImportString, Positive, Section


class Env(Section, kw_only=True, frozen=True):
    id: ImportString
    kwargs: dict[str, Any] = {}
    copies: Positive = 8
    fragment_steps: Positive = 64


class Module(Section, kw_only=True, frozen=True):
    hidden: list[Positive] = field(default_factory=lambda: [64, 64])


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
CONTROL_ONLY = ["env", "modules", "eval.episodes"]
