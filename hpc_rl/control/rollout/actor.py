"""A control job's actor: a training task gives a fragment, and an evaluation task an episode."""

import asyncio
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any, TypeVar

from hpc_rl.control.fragment import encode_fragment
from hpc_rl.control.policies.policy import Policy
from hpc_rl.control.rollout.policy_mapping import PolicyMapping
from hpc_rl.control.rollout.runner import EnvRunner, Policies
from hpc_rl.rollout.actor import ActorBroken, ContractError, Group
from hpc_rl.rundir.journal.records import Task
from hpc_rl.spec.job import Job

T = TypeVar("T")

# How many seconds an environment gets to finish the step that it is in, or to close.
_GRACE_SECONDS = 10.0


class ControlActor:
    """The Actor that steps environments, on one thread of their own."""

    _served: tuple[Policies, int]

    def __init__(self, job: Job, mapping: PolicyMapping) -> None:
        assert job.env
        self._settings = job.env
        self._names = list(job.modules)
        self._runner = EnvRunner(job, mapping)
        # Tasks take turns on one thread, since simulators are often tied to the one that made them.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="environments")
        self._cancelled_work: Future[Any] | None = None
        self._broken: ActorBroken | None = None

    async def start(self) -> None:
        await self._in_thread(lambda _: self._runner.open())

    async def load(self, folder: Path, version: int) -> None:
        policies = await asyncio.to_thread(
            lambda: {name: Policy.load(folder / name) for name in self._names}
        )
        self._served = policies, version

    async def run(self, task: Task) -> Group:
        await self._require_responsive()
        return await self._in_thread(partial(self._play, task))

    async def close(self) -> None:
        # An environment that broke may fail or hang here too, which would hide the first error.
        with suppress(Exception):
            await asyncio.wait_for(self._in_thread(lambda _: self._runner.close()), _GRACE_SECONDS)
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _play(self, task: Task, stop: Event) -> Group:
        # A task that was queued behind a fault would find the environments in mid-step.
        if self._broken:
            raise self._broken
        policies, version = self._served
        if task.eval_step is not None:
            episode = self._runner.episode(policies, task.item, stop)
            return Group(b"", version, stats=self._runner.stats(episode))
        fragment = self._runner.fragment(policies, version, task.id, stop)
        cost = sum(len(each.rewards) for each in fragment.trajectories.values())
        return Group(encode_fragment(fragment), version, cost)

    async def _in_thread(self, work: Callable[[Event], T]) -> T:
        stop = Event()
        future = self._thread.submit(self._catching_env_errors, work, stop)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            stop.set()
            if future.running():
                self._cancelled_work = future
            raise

    def _catching_env_errors(self, work: Callable[[Event], T], stop: Event) -> T:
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
            if not (self._cancelled_work and self._cancelled_work.running()):
                return
            await asyncio.sleep(_GRACE_SECONDS / 100)
        raise ActorBroken(f"The environment {self._settings.id} hangs in a step or a reset.")
