"""A control job's replica: a training task is a fragment, and an evaluation task an episode."""

import asyncio
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Any, TypeVar

import numpy as np

from hpc_rl.control.fragment import encode_fragment
from hpc_rl.control.policy import Policy
from hpc_rl.control.runner import Runner
from hpc_rl.rollout.actor import ActorBroken, ContractError, Group, Task
from hpc_rl.spec.control import Env
from hpc_rl.stats import Count, Mean, Stats

T = TypeVar("T")

# How many seconds an environment gets to finish the step that it is in, or to close.
_GRACE = 10.0


class ControlActor:
    _served: tuple[Policy, int]

    def __init__(self, settings: Env, module: str, seed: int) -> None:
        self._settings = settings
        self._module = module
        self._seed = seed
        self._runner: Runner | None = None
        # Tasks take turns on one thread, since simulators are often tied to the one that made them.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="environments")
        self._abandoned: Future[Any] | None = None
        self._broken: ActorBroken | None = None

    async def start(self) -> None:
        await self._in_thread(lambda _: self._open())

    async def load(self, folder: Path, version: int) -> None:
        self._served = await asyncio.to_thread(Policy, folder / self._module), version

    async def run(self, task: Task) -> Group:
        await self._require_responsive()
        work = self._collect if task.eval_step is None else self._evaluate

        def work_unless_broken(stop: Event) -> Group:
            # A task that was queued behind a fault would find the environments in mid-step.
            if self._broken:
                raise self._broken
            return work(task, stop)

        return await self._in_thread(work_unless_broken)

    async def close(self) -> None:
        # An environment that broke may fail or hang here too, which would hide the first error.
        with suppress(Exception):
            await asyncio.wait_for(self._in_thread(lambda _: self._shut()), _GRACE)
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _open(self) -> None:
        self._runner = Runner(self._settings, self._seed)

    def _shut(self) -> None:
        if self._runner:
            self._runner.close()

    def _collect(self, task: Task, stop: Event) -> Group:
        assert self._runner
        policy, version = self._served
        fragment = self._runner.fragment(policy, version, task.id, stop)
        self._require_finite("a reward", fragment.rewards)
        self._require_finite("an observation", fragment.observations)
        return Group(encode_fragment(fragment), version, cost=fragment.rewards.size)

    def _evaluate(self, task: Task, stop: Event) -> Group:
        assert self._runner
        policy, version = self._served
        total = self._runner.episode(policy, task.item, stop)
        self._require_finite("a reward", total)
        stats: Stats = {"reward": Mean(total), "count": Count(1)}
        return Group(b"", version, stats=stats)

    def _require_finite(self, what: str, values: np.ndarray | float) -> None:
        """Once journalled, such a fragment would fail every replay of its step."""
        if not np.isfinite(values).all():
            raise ContractError(
                f"The environment {self._settings.id} gave {what} that is NaN or infinite. "
                "Make it give finite numbers."
            )

    async def _in_thread(self, work: Callable[[Event], T]) -> T:
        stop = Event()
        future = self._thread.submit(self._blaming_environment, work, stop)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            stop.set()
            if future.running():
                self._abandoned = future
            raise

    def _blaming_environment(self, work: Callable[[Event], T], stop: Event) -> T:
        try:
            return work(stop)
        except (ContractError, ActorBroken, CancelledError):
            raise
        except (Exception, SystemExit) as error:
            self._broken = ActorBroken(f"The environment {self._settings.id} raised {error!r}.")
            raise self._broken from error

    async def _require_responsive(self) -> None:
        """A thread can't be killed, so a step that hangs would hold up every later task."""
        for _ in range(100):
            if not (self._abandoned and self._abandoned.running()):
                return
            await asyncio.sleep(_GRACE / 100)
        raise ActorBroken(f"The environment {self._settings.id} hangs in a step or a reset.")
