"""What the settings of holding and moving weights must satisfy beyond their types."""

from hpc_rl.spec.job import Job
from hpc_rl.spec.layers import Layer

_SMALLEST_BUCKET = 2**16
# DeepSpeed's settings that a job may not give, each with what decides it.
_OURS = {
    **dict.fromkeys(["optimizer", "scheduler"], "trainer.lr and its neighbours decide it"),
    **dict.fromkeys(
        ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"],
        "trainer.batch_size and trainer.micro_batch_tokens decide it",
    ),
    **dict.fromkeys(["bf16.enabled", "fp16", "amp"], "trainer.precision decides it"),
    **dict.fromkeys(
        ["tensor_parallel", "pipeline", "sequence_parallel_size"], "only ZeRO divides the model"
    ),
    **{
        f"zero_optimization.offload_{what}.device": "trainer.offload decides it"
        for what in ("optimizer", "param")
    },
    "gradient_clipping": "trainer.max_grad_norm decides it",
    "zero_optimization.stage": "trainer.zero decides it",
}


def check_weights(job: Job, layer: Layer) -> None:
    _check_way(job, layer)
    if job.weights.bucket_size < _SMALLEST_BUCKET:
        raise layer.error(
            "weights.bucket_size", "weights.bucket_size must be at least 64K. Write it as in 512M."
        )
    if job.trainer.offload == "all" and job.trainer.zero != 3:
        raise layer.error(
            "trainer.offload",
            "trainer.offload all moves parameters, which needs trainer.zero: 3. Set that, or use "
            "trainer.offload: optimizer.",
        )
    for key, reason in _OURS.items():
        if _holds(job.trainer.deepspeed, key.split(".")):
            raise layer.error(
                f"trainer.deepspeed.{key}", f"Take {key} out of trainer.deepspeed: {reason}."
            )


def _check_way(job: Job, layer: Layer) -> None:
    if job.weights.via != "broadcast":
        return
    if job.family == "control":
        fault = "a control job's replicas join no collective group"
    elif job.rollout.servers:
        fault = "one that failed would leave rollout.servers stuck"
    else:
        return
    raise layer.error("weights.via", f"weights.via can't be broadcast: {fault}. Use disk or delta.")


def _holds(settings: object, path: list[str]) -> bool:
    first, *rest = path
    if not isinstance(settings, dict) or first not in settings:
        return False
    return not rest or _holds(settings[first], rest)
