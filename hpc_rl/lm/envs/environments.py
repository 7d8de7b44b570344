"""Making the environment that `rollout.env` names, and holding it to Gymnasium's interface."""

import asyncio
import copy
import reprlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from hpc_rl.errors import BadInput
from hpc_rl.lm.envs.openenv import OpenEnvServers, OpenEnvSession
from hpc_rl.lm.envs.reasoning_gym import ReasoningGymTask
from hpc_rl.lm.repeatable import is_repeatable
from hpc_rl.lm.rewards.scores import as_score
from hpc_rl.lm.rollout.workflow_rules import RuleError
from hpc_rl.lm.sample import Sample
from hpc_rl.lm.served.client import NotStarted
from hpc_rl.lm.user_code import OwnThread, resolve_function
from hpc_rl.spec.imports import check_call
from hpc_rl.spec.sections.rollout import RolloutSettings

_BUILT_IN: dict[str, Callable[..., Any]] = {
    "reasoning_gym": ReasoningGymTask,
    "openenv": OpenEnvSession,
}


class EnvironmentFailed(Exception):
    """An exception in the user's environment, which is this one's cause."""


class Transition(NamedTuple):
    """What came of an action."""

    observation: str
    reward: float
    terminated: bool
    truncated: bool


class Environments:
    """Makes one environment for each rollout, and keeps the servers that they share."""

    def __init__(self, rollout: RolloutSettings) -> None:
        """It imports the user's code. Raises BadInput."""
        assert rollout.env
        self._rollout = rollout
        self._name = rollout.env
        self._make = resolve_function("rollout.env", rollout.env, _BUILT_IN)
        self.is_repeatable = is_repeatable(self._make)
        self._servers = OpenEnvServers(rollout.openenv) if rollout.openenv else None
        if self._servers:
            self._make = partial(self._make, self._servers)
        elif self._make is ReasoningGymTask:
            # If rollouts' threads imported the library at once, some would find it half loaded.
            ReasoningGymTask(**{"task": ""} | rollout.env_kwargs)

    def check(self) -> None:
        """Raises BadInput for what would fail every rollout. Nothing of the user's is called."""
        subject, fix = f"rollout.env {self._name}", "Change it or rollout.env_kwargs."
        check_call(subject, self._make, [], self._rollout.env_kwargs, fix)
        if self._servers:
            self._servers.check()
        elif isinstance(self._make, type):
            calls = {"reset": ([], {"seed": 0, "options": {}}), "step": (["action"], {})}
            for name, (arguments, keywords) in calls.items():
                if not callable(method := getattr(self._make, name, None)):
                    raise BadInput(f"{subject} has no {name}(). Give it reset() and step().")
                fix = "Write reset(self, *, seed=None, options=None) and step(self, action)."
                check_call(f"{subject}'s {name}", method, ["self", *arguments], keywords, fix)

    def episode(self) -> "TextEpisode":
        return TextEpisode(
            self._name, partial(self._make, **copy.deepcopy(self._rollout.env_kwargs))
        )

    def close(self) -> None:
        if self._servers:
            self._servers.close()


class TextEpisode:
    """One rollout's environment. Its sync methods run in a thread of its own."""

    def __init__(self, name: str, make: Callable[[], Any]) -> None:
        self.turn = 0
        self._name = name
        self._make = make
        self._env: Any = None
        self._thread = OwnThread()

    async def reset(self, seed: int, sample: Sample) -> str:
        """The first observation. It is empty if the row's prompt is to be used."""
        self._env = await self._call("its constructor", self._make)
        result = await self._call("reset()", self._env.reset, seed=seed, options={"sample": sample})
        match result:
            case (str() | None as observation, _):
                return observation or ""
        raise self._broken("reset() must return (text, info)", result)

    async def step(self, action: str) -> Transition:
        self.turn += 1
        result = await self._call(f"step() at turn {self.turn}", self._env.step, action)
        form = "(text, reward, terminated, truncated, info)"
        match result:
            case (observation, reward, terminated, truncated, _) if (
                isinstance(observation, str) or terminated or truncated
            ):
                try:
                    return Transition(observation, as_score(reward), terminated, truncated)
                except ValueError:
                    form = "a finite number as its reward"
        raise self._broken(f"step() at turn {self.turn} must return {form}", result)

    async def aclose(self) -> None:
        try:
            if close := getattr(self._env, "close", None):
                await self._call("close()", close)
        finally:
            self._thread.close()

    async def _call(self, what: str, method: Any, /, *arguments: Any, **keywords: Any) -> Any:
        try:
            return await self._thread.call(method, *arguments, **keywords)
        except asyncio.CancelledError:
            # The call may never end, and close() must not wait behind it.
            self._thread.close()
            self._thread = OwnThread()
            raise
        except NotStarted:
            raise
        except Exception as error:
            raise EnvironmentFailed(
                f"Environment {self._name} failed in {what}: {type(error).__name__}: {error}"
            ) from error

    def _broken(self, rule: str, result: object) -> RuleError:
        return RuleError(f"in environment {self._name}, {rule}, not {reprlib.repr(result)}")
