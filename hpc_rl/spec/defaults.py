"""What `trainer.algorithm` stands for, and what the parts of an algorithm must satisfy."""

from typing import Any

from hpc_rl.errors import did_you_mean
from hpc_rl.spec.checks.training import check_control
from hpc_rl.spec.job import Job
from hpc_rl.spec.parsing.layers import Layer
from hpc_rl.spec.sections.trainer import ADVANTAGES, LOSSES, TrainerSettings

# Where each differs from GRPO. Clipping does nothing in a batch's first optimizer step, so those
# that are about clipping take two.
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
}


def preset(given: Layer) -> Layer:
    """The layer that lies beneath a language job."""
    return Layer(PRESETS[given.get("trainer.algorithm") or "grpo"])


def with_fixed_decay(layer: Layer) -> Layer:
    """A run may be lengthened, and its replayed steps must keep their learning rates."""
    if layer.get("trainer.lr_schedule") in (None, "constant") or layer.get("trainer.decay_until"):
        return layer
    return layer | Layer({"trainer": {"decay_until": layer.get("trainer.steps")}})


def check_algorithm(job: Job, layer: Layer) -> None:
    trainer = job.trainer
    if job.family == "control":
        check_control(job, layer)
    _check_name("trainer.advantage", trainer.advantage, ADVANTAGES, layer)
    _check_name("trainer.loss", trainer.loss, LOSSES, layer)
    _check_schedule(trainer, layer)
    if job.family == "lm":
        _check_minibatches(trainer, job.rollout.group_size, layer)


def _check_name(key: str, name: str, built_in: tuple[str, ...], layer: Layer) -> None:
    if name not in built_in and ":" not in name and "." not in name:
        raise layer.error(
            key,
            f'{key} "{name}" is not built in.{did_you_mean(name, built_in)} '
            f"Write {' or '.join(built_in)}, or name your own function as file.py:name.",
        )


def _check_schedule(trainer: TrainerSettings, layer: Layer) -> None:
    if trainer.lr_schedule == "constant":
        return
    if not trainer.decay_until and trainer.epochs:
        raise layer.error(
            "trainer.lr_schedule",
            f"trainer.lr_schedule {trainer.lr_schedule} counts in steps, and the run in epochs. "
            "Set trainer.decay_until to the step at which the decay ends.",
        )
    if trainer.decay_until and trainer.decay_until <= trainer.warmup_steps:
        raise layer.error(
            "trainer.warmup_steps",
            f"trainer.warmup_steps leaves no room for a decay that ends at step "
            f"{trainer.decay_until}. Lower it, or raise trainer.decay_until.",
        )


def _check_minibatches(trainer: TrainerSettings, group_size: int, layer: Layer) -> None:
    if trainer.minibatches > (rollouts := trainer.batch_size * group_size):
        raise layer.error(
            "trainer.minibatches",
            f"trainer.minibatches is {trainer.minibatches}, but a batch has {rollouts} rollouts "
            "to divide among them. Lower it, or raise trainer.batch_size.",
        )
