"""The defaults that depend on other keys: each algorithm's preset, and a control job's."""

from typing import Any

from hpc_rl.spec.parsing.layers import Layer

# How each `trainer.algorithm` differs from GRPO. Clipping does nothing in a batch's first optimizer
# step, so the algorithms that are about clipping take two.
PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"trainer": {"scale_advantages": False, "average": "constant"}},
    "dapo": {
        "rollout": {"filter": "mixed_rewards"},
        "trainer": {
            "clip_high": 0.28,
            "average": "token",
            "overlong_buffer": 0.2,
            "minibatches": 2,
        },
    },
    "gspo": {"trainer": {"loss": "gspo", "clip": 3e-4, "clip_high": 4e-4, "minibatches": 2}},
    "cispo": {
        "trainer": {
            "loss": "cispo",
            "clip": 1.0,
            "clip_high": 4.0,
            "average": "token",
            "minibatches": 2,
        }
    },
    "rloo": {"trainer": {"advantage": "leave_one_out", "average": "constant"}},
    "ppo": {"trainer": {"advantage": "gae", "average": "token"}},
    "distill": {"trainer": {"advantage": "none", "average": "token"}},
    "sft": {
        "trainer": {"loss": "cross_entropy", "advantage": "none", "average": "token", "lr": 1e-5}
    },
}

# An adapter learns as the whole model does at about a tenth of its rate.
_LORA_RATE, _LORA_SFT_RATE = 1e-5, 1e-4

# A control job's defaults, where they differ from a language job's.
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


def family_defaults(family: str, given: Layer) -> Layer:
    """The layer beneath a job: its algorithm's preset, or a control job's defaults."""
    if family == "lm":
        algorithm = given.get("trainer.algorithm") or "grpo"
        defaults = Layer(PRESETS[algorithm])
        if given.get("trainer.lora") is not None:
            rate = _LORA_SFT_RATE if algorithm == "sft" else _LORA_RATE
            defaults |= Layer({"trainer": {"lr": rate}})
        if algorithm == "sft" and given.get("data.eval") and given.get("eval.every") != 0:
            # It has no other replica that could evaluate.
            defaults |= Layer({"eval": {"replicas": 1}})
        return defaults | Layer({"data": {}} if given.get("rollout.workflow") == "env" else {})
    # The default module is only for a job that names none.
    return Layer(CONTROL_DEFAULTS).without(["modules"] if given.get("modules") else [])


def with_derived_defaults(layer: Layer) -> Layer:
    """Fill in the keys whose defaults are the values of other keys."""
    if layer.get("eval.sampling") is not None:
        layer = Layer({"eval": {"sampling": layer.get("rollout.sampling") or {}}}) | layer
    decays = layer.get("trainer.lr_schedule") not in (None, "constant")
    if decays and not layer.get("trainer.decay_until"):
        # Fix it now: a run may be lengthened, and replayed steps must keep their learning rates.
        layer |= Layer({"trainer": {"decay_until": layer.get("trainer.steps")}})
    return layer
