"""What a control job must satisfy, as far as that shows without its environment."""

from hpc_rl.errors import BadInput
from hpc_rl.spec.control import Module, Shape, check_module_name
from hpc_rl.spec.job import Job
from hpc_rl.spec.layers import Layer
from hpc_rl.spec.suggest import did_you_mean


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


def _check_module(name: str, module: Module, layer: Layer) -> None:
    key = f"modules.{name}"
    try:
        check_module_name(name)
    except BadInput as error:
        raise layer.error(key, str(error)) from None
    unread = ["hidden", "conv"] if module.network else ["network_kwargs"]
    for setting in unread:
        if getattr(module, setting) != getattr(Shape(), setting):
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
