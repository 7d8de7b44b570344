"""Which of DeepSpeed's settings take effect under our trainer, and at which ZeRO stages.

DeepSpeed passes over a top-level name that it does not know, and many that it knows need calls
that we don't make or divide the model in ways that our checkpoints can't hold.
"""

from collections.abc import Iterator
from typing import Any

from hpc_rl.errors import did_you_mean
from hpc_rl.spec.sections.trainer import TrainerSettings

_ZERO = "zero_optimization"
_WITHOUT_ZERO = ["prescale_gradients", "gradient_predivide_factor"]
_GENERAL = [
    *(_ZERO, *_WITHOUT_ZERO, "communication_data_type", "data_types"),
    *("timers", "steps_per_print", "wall_clock_breakdown"),
    *("memory_breakdown", "dump_state", "log_level", "comms_logger", "flops_profiler"),
    *("tensorboard", "csv_monitor"),
]
# Each is also known with stage3_ before it.
_OF_PARAMETERS = [
    *("prefetch_bucket_size", "param_persistence_threshold", "model_persistence_threshold"),
    *("max_live_parameters", "max_reuse_distance", "module_granularity_threshold"),
    *("use_all_reduce_for_fetch_params", "allgather_sequential"),
]
_STAGES = {
    **dict.fromkeys(
        ["reduce_bucket_size", "reduce_scatter", "overlap_comm", "contiguous_gradients"], (1, 2, 3)
    ),
    **dict.fromkeys(["allgather_bucket_size", "use_multi_rank_bucket_allreduce"], (1, 2)),
    **dict.fromkeys(["sub_group_size", "memory_efficient_linear", "leaf_module"], (3,)),
    **{prefix + name: (3,) for name in _OF_PARAMETERS for prefix in ("stage3_", "")},
}
# By section, the values of trainer.offload that turn it on.
_OFFLOADS = {"offload_optimizer": ("optimizer", "all"), "offload_param": ("all",)}
_INSTEAD = {
    "activation_checkpointing": " Use trainer.activation_checkpointing.",
    "expert_parallel": " Use trainer.expert_parallel.",
}
# DeepSpeed's settings that a job may not give, each with what decides it.
_OURS = {
    **dict.fromkeys(["optimizer", "scheduler"], "trainer.lr and its neighbours decide it"),
    **dict.fromkeys(
        ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"],
        "trainer.batch_size and trainer.micro_batch_tokens decide it",
    ),
    **dict.fromkeys(["bf16.enabled", "fp16", "amp"], "trainer.precision decides it"),
    **dict.fromkeys(
        ["tensor_parallel", "pipeline"], "trainer.zero and its neighbours divide the model"
    ),
    "sequence_parallel_size": "trainer.sequence_parallel decides it",
    **{
        f"zero_optimization.offload_{what}.device": "trainer.offload decides it"
        for what in ("optimizer", "param")
    },
    "gradient_clipping": "trainer.max_grad_norm decides it",
    "zero_optimization.stage": "trainer.zero decides it",
}


def refused_keys(trainer: TrainerSettings) -> Iterator[tuple[str, str]]:
    """Of those in `trainer.deepspeed`: each dotted key, and the message for it."""
    for key, reason in _OURS.items():
        if _holds(trainer.deepspeed, key.split(".")):
            yield f"trainer.deepspeed.{key}", f"Take {key} out of trainer.deepspeed: {reason}."


def unused_keys(trainer: TrainerSettings) -> Iterator[tuple[str, str]]:
    """Of those in `trainer.deepspeed`: each dotted key, and the rest of a sentence about it."""
    for name, value in trainer.deepspeed.items():
        key = f"trainer.deepspeed.{name}"
        if name not in _GENERAL:
            yield key, _unsupported(name, _GENERAL)
        elif name in _WITHOUT_ZERO and trainer.zero:
            yield key, "does nothing under ZeRO. Remove it, or use trainer.zero: 0."
        elif name == "data_types":
            yield from _only(["grad_accum_dtype"], key, value)
        elif name == _ZERO and isinstance(value, dict):
            yield from _of_zero(trainer, key, value)


def _of_zero(
    trainer: TrainerSettings, section: str, settings: dict[str, Any]
) -> Iterator[tuple[str, str]]:
    # Whether `auto` is bfloat16 is not known yet.
    stage = trainer.zero_stage(is_bfloat16=trainer.precision != "float32")
    for name, value in settings.items():
        key = f"{section}.{name}"
        if name in _OFFLOADS:
            if trainer.offload not in _OFFLOADS[name]:
                needed = _OFFLOADS[name][0]
                yield (
                    key,
                    f"does nothing without trainer.offload: {needed}. Set that, or remove it.",
                )
            yield from _only(["pin_memory"], key, value)
        elif name not in _STAGES:
            yield key, _unsupported(name, list(_STAGES))
        elif stage not in _STAGES[name]:
            stages = " or ".join(map(str, _STAGES[name]))
            yield key, f"does nothing unless trainer.zero is {stages}. Set that, or remove it."


def _only(known: list[str], section: str, settings: object) -> Iterator[tuple[str, str]]:
    for name in settings if isinstance(settings, dict) else ():
        if name not in known:
            yield f"{section}.{name}", _unsupported(name, known)


def _unsupported(name: str, known: list[str]) -> str:
    hint = _INSTEAD.get(name) or did_you_mean(name, known)
    return (
        f"is not a setting of DeepSpeed that works under hpc-rl.{hint} Remove it. "
        "docs/training.md lists those that do."
    )


def _holds(settings: object, path: list[str]) -> bool:
    first, *rest = path
    if not isinstance(settings, dict) or first not in settings:
        return False
    return not rest or _holds(settings[first], rest)
