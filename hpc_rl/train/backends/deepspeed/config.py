"""DeepSpeed's settings: ours, with the job's own merged over them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from hpc_rl.errors import RunError
from hpc_rl.spec.sections.trainer import TrainerSettings
from hpc_rl.train.objective import dtype_for

# In elements. DeepSpeed's default, ten times as many, takes 2 GB in float32.
_BUCKET = 50_000_000


def deepspeed_config(settings: TrainerSettings, elements: int = _BUCKET) -> dict[str, Any]:
    """`elements` is how many are trained."""
    stage = settings.zero_stage(_is_bfloat16(settings))
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": min(_BUCKET, elements)}
    host = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    if settings.offload != "none":
        zero["offload_optimizer"] = host
    if settings.offload == "all":
        zero["offload_param"] = host
    ours = {
        # Our micro-batches vary in size and number, and carry their own share of the mean.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": settings.max_grad_norm if stage else 0.0,
        "bf16": {"enabled": _is_bfloat16(settings)},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        # torch's fused AdamW runs on the host too, and needs no compiler.
        "zero_force_ds_cpu_optimizer": False,
        # Its timer synchronises the device at every micro-batch.
        "timers": {"throughput": {"enabled": False}},
    }
    # With it, DeepSpeed gives one parameter's state under another's name, which spoils checkpoints.
    # A job file can't set it, but a site profile or a stored run may have it.
    fixed = {"zero_optimization": {"round_robin_gradients": False}}
    return _merged(_merged(ours, settings.deepspeed), fixed)


@contextmanager
def user_config_errors(settings: TrainerSettings) -> Iterator[None]:
    """DeepSpeed checks trainer.deepspeed only as it starts, with pydantic and with assertions."""
    try:
        yield
    except (ValueError, AssertionError) as error:
        if not settings.deepspeed:
            raise
        raise RunError(f"DeepSpeed did not start with trainer.deepspeed: {error}") from error


def _is_bfloat16(settings: TrainerSettings) -> bool:
    return dtype_for(settings.precision) == torch.bfloat16


def _merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    both = (key for key in over if isinstance(base.get(key), dict) and isinstance(over[key], dict))
    return {**base, **over, **{key: _merged(base[key], over[key]) for key in both}}
