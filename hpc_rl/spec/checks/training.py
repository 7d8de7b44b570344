"""The checks of the algorithm, the modules of a control job, and how weights are held and sent."""

from pkgutil import resolve_name

from hpc_rl.errors import BadInput, did_you_mean
from hpc_rl.spec.job import Job
from hpc_rl.spec.parsing.layers import Layer
from hpc_rl.spec.sections.control import ModuleSettings, NetworkSettings, check_module_name
from hpc_rl.spec.sections.trainer import ADVANTAGES, LOSSES, POLICY_LOSSES, TrainerSettings

_SMALLEST_BUCKET = 2**16
# An import string, because `spec` lies below `train`.
_REFUSED_KEYS = "hpc_rl.train.backends.deepspeed.keys:refused_keys"


def check_algorithm(job: Job, layer: Layer) -> None:
    trainer = job.trainer
    if job.family == "control":
        _check_control(job, layer)
    _check_name("trainer.advantage", trainer.advantage, ADVANTAGES, layer)
    _check_name("trainer.loss", trainer.loss, LOSSES, layer)
    _check_schedule(trainer, layer)
    _check_signal(job, layer)
    rollouts = trainer.batch_size * (1 if trainer.is_supervised else job.rollout.group_size)
    if job.family == "lm" and trainer.minibatches > rollouts:
        raise layer.invalid(
            "trainer.minibatches",
            f"is {trainer.minibatches}, but a batch has {rollouts} rollouts "
            "to divide among them. Lower it, or raise trainer.batch_size.",
        )


def _check_signal(job: Job, layer: Layer) -> None:
    """The loss has something to learn from, and it suits the data."""
    trainer = job.trainer
    if trainer.is_supervised:
        if not (job.data and job.data.train):
            raise layer.invalid("trainer.algorithm", "sft trains on the labels of data.train.")
        for key in ("teacher", "stop_at_reward"):
            if getattr(trainer, key) is not None:
                raise layer.invalid(f"trainer.{key}", "needs rollouts, and sft makes none.")
        if trainer.loss in POLICY_LOSSES:
            raise layer.invalid(
                "trainer.loss", f"{trainer.loss} needs rollouts, and sft makes none."
            )
    elif trainer.loss == "cross_entropy":
        raise layer.invalid("trainer.loss", "cross_entropy is for trainer.algorithm: sft.")
    elif trainer.advantage == "none" and trainer.loss in POLICY_LOSSES and not trainer.teacher:
        key = "trainer.algorithm" if trainer.algorithm == "distill" else "trainer.advantage"
        raise layer.invalid(key, f"{layer.get(key)} needs trainer.teacher, a name under serve.")


def _check_name(key: str, name: str, built_in: tuple[str, ...], layer: Layer) -> None:
    if name not in built_in and ":" not in name and "." not in name:
        raise layer.invalid(
            key,
            f'"{name}" is not built in.{did_you_mean(name, built_in)} '
            f"Write {' or '.join(built_in)}, or name your own function as file.py:name.",
        )


def _check_schedule(trainer: TrainerSettings, layer: Layer) -> None:
    if trainer.lr_schedule == "constant":
        return
    if not trainer.decay_until and trainer.epochs:
        raise layer.invalid(
            "trainer.lr_schedule",
            f"{trainer.lr_schedule} counts steps, but the run counts epochs. "
            "Set trainer.decay_until to the step at which the decay ends.",
        )
    if trainer.decay_until and trainer.decay_until <= trainer.warmup_steps:
        raise layer.invalid(
            "trainer.warmup_steps",
            f"must be below the end of the decay, at step {trainer.decay_until}. "
            "Lower it, or raise trainer.decay_until.",
        )


def _check_control(job: Job, layer: Layer) -> None:
    if job.trainer.algorithm != "ppo":
        raise layer.invalid(
            "trainer.algorithm", f"{job.trainer.algorithm} can't train a control job. Use ppo."
        )
    if job.trainer.zero == 3:
        raise layer.invalid("trainer.zero", "3 is for language jobs. Use 0, 1 or 2.")
    for name, module in job.modules.items():
        _check_module(name, module, layer)
    if job.warm_start and job.warm_start.modules is not None:
        _check_warm_start(job.warm_start.modules, list(job.modules), layer)


def _check_module(name: str, module: ModuleSettings, layer: Layer) -> None:
    key = f"modules.{name}"
    try:
        check_module_name(name)
    except BadInput as error:
        raise layer.error(key, str(error)) from None
    unused = ["hidden", "conv"] if module.network else ["network_kwargs"]
    for setting in unused:
        if getattr(module, setting) != getattr(NetworkSettings(), setting):
            raise layer.invalid(
                f"{key}.{setting}",
                f"does nothing {'with' if module.network else 'without'} "
                f"{key}.network, whose class takes {key}.network_kwargs. Remove it.",
            )


def _check_warm_start(chosen: list[str], names: list[str], layer: Layer) -> None:
    key = "warm_start.modules"
    if not chosen:
        raise layer.invalid(key, "is empty. Remove it to start all modules, or remove warm_start.")
    for name in chosen:
        if name not in names:
            raise layer.invalid(
                key,
                f'has "{name}", which is not a module of the job.{did_you_mean(name, names)} '
                f"Choose among {', '.join(names)}.",
            )


def check_weights(job: Job, layer: Layer) -> None:
    if job.weights.via == "broadcast" and (job.family == "control" or job.rollout.servers):
        why = "a failed one would leave rollout.servers stuck"
        if job.family == "control":
            why = "a control job's replicas can't receive one"
        raise layer.invalid("weights.via", f"can't be broadcast: {why}. Use disk or delta.")
    if job.weights.bucket_size < _SMALLEST_BUCKET:
        raise layer.invalid("weights.bucket_size", "must be at least 64K. Write it as in 512M.")
    if job.trainer.offload == "all" and job.trainer.zero != 3:
        raise layer.invalid(
            "trainer.offload",
            "all offloads parameters, which needs trainer.zero: 3. Set that, or use "
            "trainer.offload: optimizer.",
        )
    if job.trainer.sequence_parallel > 1 and not job.trainer.share_prompts:
        raise layer.invalid(
            "trainer.sequence_parallel",
            "divides packed rows, which trainer.share_prompts: false turns off. Remove either.",
        )
    if job.trainer.expert_parallel > 1 and job.trainer.lora:
        raise layer.invalid(
            "trainer.expert_parallel",
            "divides trained experts, but trainer.lora leaves them frozen. Remove it: "
            "trainer.zero: 3 divides frozen weights.",
        )
    for key, message in resolve_name(_REFUSED_KEYS)(job.trainer):
        raise layer.error(key, message)
