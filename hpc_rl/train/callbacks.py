"""The user's hooks into training. They run in rank 0."""

import inspect
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from hpc_rl.errors import BadInput, RunError
from hpc_rl.rollout.protocol.client import ControllerClient
from hpc_rl.rollout.protocol.requests import (
    CallReplicas,
    CallResults,
    ReplicaHealth,
    WaitForReplicas,
)
from hpc_rl.rollout.protocol.wire import Disconnected
from hpc_rl.spec import imports


class Callback:
    """The base class for callbacks: override any of its hooks.

    Hooks get keyword arguments, and need name only those that they use.
    Every hook is offered `trainer` and `metrics`. An exception in one fails the run.
    """

    def on_algorithm_init(self, **kwargs: Any) -> None:
        """The trainer has been built, at the start of each incarnation."""

    def on_checkpoint_loaded(self, **kwargs: Any) -> None:
        """With `step` and `path`: after a resume from a checkpoint, or `Trainer.load`."""

    def on_step_end(self, **kwargs: Any) -> None:
        """With `step` and `figures`, the step's line. Not called when a step is replayed."""

    def on_checkpoint(self, **kwargs: Any) -> None:
        """With `step` and `path`: a checkpoint has been committed."""

    def on_evaluation(self, **kwargs: Any) -> None:
        """With `step` and `figures`."""

    def on_replicas_recreated(self, **kwargs: Any) -> None:
        """With `indices` and `is_evaluation`: those replicas are back, and hold weights."""

    def on_preemption(self, **kwargs: Any) -> None:
        """With `step`: this incarnation stops before the run's end, and has checkpointed."""

    def on_run_end(self, **kwargs: Any) -> None:
        """With `step` and `path`, the final weights: the run is complete."""


# What each hook is offered besides `trainer`, `metrics` and `step`.
HOOKS = {
    "on_algorithm_init": (),
    "on_checkpoint_loaded": ("path",),
    "on_step_end": ("figures",),
    "on_checkpoint": ("path",),
    "on_evaluation": ("figures",),
    "on_replicas_recreated": ("indices", "is_evaluation"),
    "on_preemption": (),
    "on_run_end": ("path",),
}


class Metrics:
    """Sums that callbacks keep. They are journalled after each hook, so they survive a kill."""

    def __init__(self, sums: dict[str, float]) -> None:
        self.sums = dict(sums)

    def add(self, name: str, value: float = 1) -> None:
        """Add to a sum over the run's lifetime."""
        self.sums[name] = self.sums.get(name, 0) + float(value)

    def get(self, name: str, default: float | None = None) -> float | None:
        return self.sums.get(name, default)


class Callbacks:
    """The hooks of all of a job's callbacks."""

    def __init__(self, given: Iterable[object]) -> None:
        """Each is a class, an instance, a function named after a hook, or an import string."""
        self._hooks: dict[str, list[Callable[..., object]]] = {hook: [] for hook in HOOKS}
        for each in given:
            for hook, function in _hooks_of(each).items():
                self._hooks[hook].append(function)

    def has(self, hook: str) -> bool:
        return bool(self._hooks[hook])

    def fire(self, hook: str, **offered: object) -> None:
        for function in self._hooks[hook]:
            taken = inspect.signature(function).parameters
            takes_all = any(each.kind is each.VAR_KEYWORD for each in taken.values())
            try:
                function(**{k: value for k, value in offered.items() if takes_all or k in taken})
            except Disconnected:
                raise
            except Exception as error:
                raise RunError(f"The callback {hook} raised:\n{traceback.format_exc()}") from error


def check(names: Iterable[str]) -> None:
    """Without building a class, which might act."""
    for name in names:
        _hooks_of(name, build=False)


def _hooks_of(given: object, build: bool = True) -> dict[str, Callable[..., object]]:
    found = imports.load(given) if isinstance(given, str) else given
    hooks: dict[str, Callable[..., object]]
    if inspect.isfunction(found):
        hooks = {found.__name__: found}
    else:
        try:
            instance = found() if build and inspect.isclass(found) else found
        except Exception as error:
            raise BadInput(
                f"callbacks: {given} can't be built:\n{traceback.format_exc()}"
            ) from error
        hooks = {name: getattr(instance, name) for name in dir(instance) if name.startswith("on_")}
    unknown = sorted(hooks.keys() - set(HOOKS))
    if unknown or not hooks:
        problem = f"names {', '.join(unknown)}, which is no hook" if unknown else "has no hook"
        raise BadInput(f"callbacks: {given} {problem}. The hooks are {', '.join(HOOKS)}.")
    for hook, function in hooks.items():
        _check_hook(given, hook, function)
    # The trainer waits before some hooks, so those that a subclass only inherits don't count.
    return {
        hook: function
        for hook, function in hooks.items()
        if getattr(function, "__func__", function) is not getattr(Callback, hook)
    }


def _check_hook(given: object, hook: str, function: Callable[..., object]) -> None:
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise BadInput(f"callbacks: {hook} of {given} must be a plain function, and not async.")
    offered = ("trainer", "metrics", "step", *HOOKS[hook])
    for name, each in inspect.signature(function).parameters.items():
        needed = each.default is each.empty and each.kind not in (
            each.VAR_KEYWORD,
            each.VAR_POSITIONAL,
        )
        # A class that has not been built still shows its `self`.
        if needed and name not in (*offered, "self"):
            raise BadInput(
                f"callbacks: {hook} of {given} takes {name}. It gets {', '.join(offered)}."
            )


class Replicas:
    """The replicas, as a callback or a user's own loop sees them."""

    def __init__(
        self, controller: ControllerClient, count: int, on_recreated: Callable[[list[int]], None]
    ) -> None:
        self._controller = controller
        self._count = count
        self._on_recreated = on_recreated

    def call(self, function: str, *, timeout: float = 60, **kwargs: Any) -> CallResults:
        """Run `function(actor, **kwargs)`, an import string, on every connected replica at once.

        The result has `values` and `errors`, by index. One replica's failure raises nothing.
        """
        return self._controller.ask(CallReplicas(function, kwargs, timeout), CallResults)

    def ping(self, timeout: float = 60) -> list[int]:
        """The indices of those that answer."""
        return sorted(self.call("hpc_rl.rollout.replica.worker:ping", timeout=timeout).values)

    def restore(self, timeout: float = 60) -> list[int]:
        """Wait until all but evaluators hold the newest weights. Returns those that do."""
        return self._wait_for(self._count, timeout).healthy

    def restarts(self) -> dict[int, int]:
        """How often each has come back since this trainer started."""
        return self._wait_for(0, 0).restarts

    def _wait_for(self, count: int, timeout: float) -> ReplicaHealth:
        health = self._controller.ask(WaitForReplicas(count, timeout), ReplicaHealth)
        self._on_recreated(health.recreated)
        return health
