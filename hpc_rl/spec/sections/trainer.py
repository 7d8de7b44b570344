"""The `trainer` section, and the learning-rate schedule that it describes."""

import math
from typing import Annotated, Any, Literal

from msgspec import Meta

from hpc_rl.errors import BadInput
from hpc_rl.spec.sections.base import (
    Fraction,
    ImportString,
    Natural,
    Positive,
    SbatchOptions,
    Seconds,
    Section,
)

Precision = Literal["auto", "float32", "bfloat16"]
NonNegative = Annotated[float, Meta(ge=0)]
Beta = Annotated[float, Meta(ge=0, lt=1)]
Algorithm = Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "ppo", "distill", "sft"]

# The built-in names.
ADVANTAGES = ("group", "leave_one_out", "gae", "none")
POLICY_LOSSES = ("clipped", "gspo", "cispo")
LOSSES = (*POLICY_LOSSES, "cross_entropy")


class LoraSettings(Section, kw_only=True, frozen=True):
    """The `trainer.lora` section."""

    rank: Positive = 16
    alpha: Annotated[float, Meta(gt=0)] = 32.0
    targets: list[str] = []


class TrainerSettings(Section, kw_only=True, frozen=True):
    """The algorithm, the optimizer and the trainer job's resources."""

    # But for sft, it only names the preset of the other keys' defaults. Those below are GRPO's.
    algorithm: Algorithm = "grpo"
    steps: Positive | None = None
    epochs: Positive | None = None
    stop_at_reward: float | None = None
    batch_size: Positive = 8
    zero: Literal[0, 1, 2, 3] = 0
    sequence_parallel: Positive = 1
    expert_parallel: Positive = 1
    offload: Literal["none", "optimizer", "all"] = "none"
    deepspeed: dict[str, Any] = {}
    precision: Precision = "auto"
    step_timeout: Seconds = 3600
    max_crashes: Positive = 3
    sbatch: SbatchOptions = {}

    # The optimizer.
    lr: NonNegative = 1e-6
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Natural = 0
    decay_until: Positive | None = None
    lr_floor: Fraction = 0.1
    weight_decay: NonNegative = 0.0
    adam_beta1: Beta = 0.9
    adam_beta2: Beta = 0.999
    # A smaller one is 0 in AdamW's float32, which would make a weight with no gradient NaN.
    adam_epsilon: Annotated[float, Meta(ge=1e-37)] = 1e-8
    max_grad_norm: Annotated[float, Meta(gt=0)] = 1.0
    passes: Positive = 1
    minibatches: Positive = 1

    # Advantages.
    advantage: ImportString = "group"
    scale_advantages: bool = True
    overlong_buffer: Fraction = 0.0
    gamma: Fraction = 1.0
    gae_lambda: Fraction = 0.95
    value_weight: NonNegative = 0.5
    critic_lr: NonNegative | None = None
    # A name under `serve`.
    teacher: str | None = None
    teacher_weight: Annotated[float, Meta(gt=0)] = 1.0

    # The loss.
    loss: ImportString = "clipped"
    clip: Fraction = 0.2
    clip_high: NonNegative | None = None
    importance_cap: Annotated[float, Meta(ge=1)] = 2.0
    over_cap: Literal["truncate", "mask"] = "truncate"
    importance_floor: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    max_sequence_kl: Annotated[float, Meta(gt=0)] | None = None
    average: Literal["token", "rollout", "constant"] = "rollout"
    kl_weight: NonNegative = 0.0
    entropy_weight: NonNegative = 0.0

    # How a language model is held and run.
    lora: LoraSettings | None = None
    micro_batch_tokens: Positive | None = None
    share_prompts: bool = True
    skip_flat_groups: bool = True
    activation_checkpointing: bool | Literal["auto"] = "auto"

    @property
    def clip_range(self) -> tuple[float, float]:
        return 1 - self.clip, 1 + (self.clip if self.clip_high is None else self.clip_high)

    @property
    def is_supervised(self) -> bool:
        """Whether it trains on the rows' labels, and not on rollouts."""
        return self.algorithm == "sft"

    @property
    def learns_from_mixed_groups_only(self) -> bool:
        """Whether a group of equal rewards teaches nothing about the task."""
        return self.advantage in ("group", "leave_one_out") and not self.teacher

    def zero_stage(self, is_bfloat16: bool) -> int:
        """Stage 0 has no master weights, offloads nothing, and has no norm over divided experts."""
        is_plain = self.offload == "none" and self.expert_parallel == 1
        return max(self.zero, int(is_bfloat16 or not is_plain))

    @property
    def skips_flat_groups(self) -> bool:
        """Whether to skip groups whose advantages are all zero: only if they have no gradient."""
        has_other_terms = self.kl_weight or self.entropy_weight or self.teacher
        is_plain = self.loss in POLICY_LOSSES and self.advantage != "gae"
        return self.skip_flat_groups and is_plain and not has_other_terms


def lr_factor(step: int, settings: TrainerSettings) -> float:
    """The factor on `trainer.lr` at a step, from 1. It has no state, so a replay repeats it."""
    if step <= settings.warmup_steps:
        return step / settings.warmup_steps
    if settings.lr_schedule == "constant":
        return 1.0
    assert settings.decay_until
    decay_steps = settings.decay_until - settings.warmup_steps
    done = min((step - 1 - settings.warmup_steps) / decay_steps, 1)
    left = 1 - done if settings.lr_schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return settings.lr_floor + (1 - settings.lr_floor) * left


def check_parallel_ranks(settings: TrainerSettings, ranks: int) -> None:
    for key in ("sequence_parallel", "expert_parallel"):
        if ranks % (asked := getattr(settings, key)):
            sizes = " or ".join(str(size) for size in range(1, ranks + 1) if ranks % size == 0)
            raise BadInput(
                f"trainer.{key} is {asked}, which does not divide the trainer's {ranks} rank(s). "
                f"Use {sizes}, or ask for other GPUs in trainer.sbatch."
            )


# The keys that a control job refuses.
LANGUAGE_ONLY = [
    *("epochs", "advantage", "overlong_buffer", "critic_lr", "average", "kl_weight", "lora"),
    *("micro_batch_tokens", "share_prompts", "activation_checkpointing", "offload", "deepspeed"),
    *("skip_flat_groups", "sequence_parallel", "expert_parallel", "teacher", "teacher_weight"),
]
