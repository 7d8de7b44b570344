"""What a control job must satisfy, as far as that shows without its environment."""

from hpc_rl.errors import BadInput, did_you_mean
from hpc_rl.spec.job import Job
from hpc_rl.spec.parsing.layers import Layer
from hpc_rl.spec.sections.control import ModuleSettings, NetworkSettings, check_module_name


def check_control(job: Job, layer: Layer) -> None:
    if job.trainer.algorithm != "ppo":
        raise layer.error(
            "trainer.algorithm",
            f"trainer.algorithm {job.trainer.algorithm} can't train a control job. Use ppo.",
        )
    if job.trainer.zero == 3:
        raise layer.error("trainer.zero", "trainer.zero 3 is for language jobs. Use 0, 1 or 2.")
    for name, module in job.modules.items():
        _check_module(name, module, layer)
    if job.warm_start and job.warm_start.modules is not None:
        _check_chosen(job.warm_start.modules, list(job.modules), layer)


def _check_module(name: str, module: ModuleSettings, layer: Layer) -> None:
    key = f"modules.{name}"
    try:
        check_module_name(name)
    except BadInput as error:
        raise layer.error(key, str(error)) from None
    unread = ["hidden", "conv"] if module.network else ["network_kwargs"]
    for setting in unread:
        if getattr(module, setting) != getattr(NetworkSettings(), setting):
            raise layer.error(
                f"{key}.{setting}",
                f"{key}.{setting} does nothing {'with' if module.network else 'without'} "
                f"{key}.network, whose class takes {key}.network_kwargs. Remove it.",
            )


def _check_chosen(chosen: list[str], names: list[str], layer: Layer) -> None:
    key = "warm_start.modules"
    if not chosen:
        raise layer.error(key, f"{key} is empty. Leave it out for all, or remove warm_start.")
    for name in chosen:
        if name not in names:
            raise layer.error(
                key,
                f'{key} has "{name}", which is not a module of the job.{did_you_mean(name, names)} '
                f"Choose among {', '.join(names)}.",
            )


# MERGED: What the settings of holding and moving weights must satisfy beyond their types.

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
