"""Loading a user's own loss and advantage function."""

import inspect
from collections.abc import Callable
from typing import Any

from hpc_rl.errors import BadInput
from hpc_rl.spec.imports import check_call, load
from hpc_rl.spec.sections.trainer import ADVANTAGES, LOSSES, TrainerSettings

_ARGUMENTS = {"trainer.loss": ("actions", "settings"), "trainer.advantage": ("samples",)}


def check_functions(settings: TrainerSettings) -> None:
    """Check both without calling them. It imports the user's code, so use `call_isolated`."""
    if settings.loss not in LOSSES:
        load_function("trainer.loss", settings.loss)
    if settings.advantage not in ADVANTAGES:
        load_function("trainer.advantage", settings.advantage)


def load_function(key: str, name: str) -> Callable[..., Any]:
    function, arguments = load(name), _ARGUMENTS[key]
    fix = f"Write def {name.replace(':', '.').rpartition('.')[2]}({', '.join(arguments)})."
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise BadInput(f"{key} {name} is not a plain function. {fix}")
    check_call(f"{key} {name}", inspect.unwrap(function), arguments, {}, fix)
    return function
