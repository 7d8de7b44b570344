"""A user's own loss and advantage function."""

import inspect
from collections.abc import Callable
from typing import Any

from hpc_rl.errors import BadInput
from hpc_rl.spec.imports import load
from hpc_rl.spec.sections.trainer import ADVANTAGES, LOSSES, TrainerSettings

_ARGUMENTS = {"trainer.loss": ("actions", "settings"), "trainer.advantage": ("samples",)}


def check_functions(settings: TrainerSettings) -> None:
    """It imports the user's code, so call it apart. Neither function is called."""
    if settings.loss not in LOSSES:
        load_function("trainer.loss", settings.loss)
    if settings.advantage not in ADVANTAGES:
        load_function("trainer.advantage", settings.advantage)


def load_function(key: str, name: str) -> Callable[..., Any]:
    function, arguments = load(name), _ARGUMENTS[key]
    mend = f"Write def {name.replace(':', '.').rpartition('.')[2]}({', '.join(arguments)})."
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise BadInput(f"{key} {name} is not a plain function. {mend}")
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError as error:
        raise BadInput(f"{key} {name} does not take its arguments: {error}. {mend}") from None
    except ValueError:  # Compiled functions may have no signature.
        pass
    return function
