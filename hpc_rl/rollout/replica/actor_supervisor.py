"""The supervision of a replica's actor."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from hpc_rl.cluster.resources import takes_turns
from hpc_rl.errors import BadInput, RunError
from hpc_rl.rollout.actor import (
    Actor,
    ActorBroken,
    ContractError,
    EngineActor,
    Group,
    Progress,
    ResumableActor,
    RolloutRejected,
    SaveMoment,
    ServingActor,
)
from hpc_rl.rollout.protocol import messages
from hpc_rl.rollout.protocol.messages import TimedOut, describe_error, sendable
from hpc_rl.rollout.replica.blocking import interruptible
from hpc_rl.rollout.replica.weight_loader import WeightLoader
from hpc_rl.rundir.journal.records import Task, Weights
from hpc_rl.rundir.layout import RunDir
from hpc_rl.spec import imports
from hpc_rl.spec.job import Job

log = logging.getLogger(__name__)

# In multiples of cluster.silence_limit.
_START_LIMIT = 60
_LOAD_LIMIT = 10
# A task's progress is sent whole, and again only once it has grown this much. So all that is sent
# comes to at most five times the task's size.
_GROWTH = 1.25


class GaveUp(Exception):
    """The actor has crashed more often in a row than `rollout.restarts` allows."""


class ActorSupervisor:
    """Starts the actor, runs its tasks under a time limit, and builds it anew if it crashes."""

    def __init__(
        self,
        build_actor: Callable[[], Actor | ServingActor],
        run: RunDir,
        job: Job,
        index: int,
        report: Callable[[messages.FromReplica, bytes], None],
    ) -> None:
        self.boot = secrets.token_hex(8)
        self.loading: Weights | None = None
        # Of an engine that has started.
        self.device: str | None = None
        self.attempts: dict[Task, asyncio.Task[None]] = {}
        self._progress: dict[Task, Progress] = {}
        self._saved_sizes: dict[Task, int] = {}
        self._build_actor = build_actor
        self._new_loader = partial(WeightLoader, run, job, index)
        self._job = job
        self._settings = job.rollout
        self._silence_limit = job.cluster.silence_limit
        self._report = report
        self._actor: Actor | ServingActor | None = None
        self._loader = self._new_loader()
        self._commands: asyncio.Queue[tuple[messages.WeightsCommand, str] | Exception] = (
            asyncio.Queue()
        )
        self._crashes = 0
        self._has_answered = False

    @property
    def held(self) -> Weights | None:
        return self._loader.held

    async def supervise(self) -> None:
        """Runs until it is cancelled, or raises GaveUp."""
        while True:
            try:
                await self._serve()
            except (BadInput, RunError) as error:
                raise GaveUp(str(error)) from error
            except Exception as error:
                failure = describe_error(error)
                log.error("The actor crashed:\n%s", failure)
                for task in list(self._progress):
                    self._save(task, "stopped")
                self._forget_actor()
                self._report(messages.ActorCrashed(failure, self.boot), b"")
            finally:
                await self._close_actor()
            self._crashes += 1
            if 0 <= self._settings.restarts < self._crashes:
                raise GaveUp(failure)
            await asyncio.sleep(self._settings.restart_delay)

    def handle(self, command: messages.WeightsCommand, sender: str) -> None:
        if command.boot == self.boot:
            self.loading = command.weights
            self._commands.put_nowait((command, sender))

    def run(self, task: Task, saved: bytes = b"") -> None:
        # With no weights the command was meant for an actor that has crashed since.
        if self._actor and self.held:
            assert not isinstance(self._actor, ServingActor)
            self.attempts[task] = asyncio.create_task(self._attempt(self._actor, task, saved))

    def save_progress(self, growth: float = _GROWTH) -> None:
        """Send that of the tasks which have made enough since their last."""
        for task, progress in self._progress.items():
            if progress.size > growth * self._saved_sizes.get(task, 0):
                self._save(task, "running")

    def hand_back(self) -> None:
        """Stop the tasks that can go on elsewhere, and send their progress."""
        for task in list(self._progress):
            self._save(task, "stopped")
            self._stop(task)
            self._report(messages.TaskReturned(task), b"")

    async def answer(self, call: bytes) -> bytes | None:
        """For a served model. None while its engine is away, so that the caller tries again."""
        actor, commands = self._actor, self._commands
        if not (isinstance(actor, ServingActor) and self.device):
            return None
        if not call:
            return b""
        try:
            answer = await actor.answer(call)
        except Exception as error:
            if isinstance(error, ActorBroken):
                commands.put_nowait(error)
            elif actor is self._actor:
                raise
            return None
        self._crashes = 0
        if not self._has_answered:
            self._has_answered = True
            self._report(messages.FirstAnswer(), b"")
        return answer

    def keep_only(self, tasks: Collection[Task]) -> None:
        for task in self.attempts.keys() - set(tasks):
            self._stop(task)
        # A new controller may lack what its predecessor was last sent.
        self._saved_sizes.clear()

    async def call(self, function: str, kwargs: dict[str, Any]) -> Any:
        found: Any = await asyncio.to_thread(imports.load, function)
        result = found(self._actor, **kwargs)
        return await result if asyncio.iscoroutine(result) else result

    async def _serve(self) -> None:
        if takes_turns(self._job):
            # Until its first command comes, the GPUs may be the trainer's.
            self._commands.put_nowait(await self._commands.get())
        actor = self._actor = await asyncio.to_thread(self._build_actor)
        await _within(_START_LIMIT * self._silence_limit, "Starting", actor.start())
        if isinstance(actor, EngineActor | ServingActor):
            self.device = actor.device
            self._report(messages.EngineReady(actor.device), b"")
        while not isinstance(command := await self._commands.get(), Exception):
            assert not isinstance(actor, ServingActor)
            # Without priorities in its server, the probe queues behind the rollouts.
            queueing = self._settings.timeout if self.attempts and command[0].weights.probe else 0
            limit = _LOAD_LIMIT * self._silence_limit + queueing
            answer = await _within(limit, "Loading weights", self._loader.handle(actor, *command))
            self.loading = None
            self._report(answer, b"")
        raise command

    async def _attempt(self, actor: Actor, task: Task, saved: bytes) -> None:
        data, began = b"", time.monotonic()
        outcome: messages.FromReplica
        unserved = self._loader.unserved_seconds
        queued = partial(actor.queued_seconds, task) if isinstance(actor, EngineActor) else float
        try:
            work, excused = (
                interruptible(self._run(actor, task, saved)),
                lambda: unserved() + queued(),
            )
            group = await _within(self._settings.timeout, "The rollout", work, excused)
            data, seconds = group.data, time.monotonic() - began
            outcome = messages.TaskDone(
                task, group.version, group.cost, group.stats, seconds, group.summary
            )
            self._crashes = 0
        except ActorBroken as error:
            self._commands.put_nowait(error)
            return
        except RolloutRejected as error:
            data, summary = (error.group.data, error.group.summary) if error.group else (b"", None)
            reason = sendable(str(error)) or "rejected by the workflow"
            outcome = messages.TaskRejected(task, reason, summary)
        except ContractError as error:
            outcome = messages.ContractBroken(task, sendable(str(error)))
        except Exception as error:
            outcome = messages.TaskFailed(task, describe_error(error), isinstance(error, TimedOut))
            log.error("An attempt at %s failed:\n%s", task, outcome.error)
        await self._loader.trusted.wait()
        if isinstance(outcome, messages.TaskFailed) and task in self._progress:
            self._save(task, "timed out" if outcome.timed_out else "failed")
        self._forget(task)
        self._report(outcome, data)

    async def _run(self, actor: Actor, task: Task, saved: bytes) -> Group:
        if not isinstance(actor, ResumableActor):
            return await actor.run(task)
        read = partial(actor.progress_of, task, saved)
        if progress := await asyncio.to_thread(read) if saved else read():
            self._progress[task], self._saved_sizes[task] = progress, progress.size
        return await actor.run(task, progress)

    def _save(self, task: Task, moment: SaveMoment) -> None:
        """Nothing is sent of weights that have not passed the probe."""
        if self._loader.trusted.is_set():
            work = self._progress[task].save(moment)
            self._saved_sizes[task] = self._progress[task].size
            self._report(messages.TaskProgress(task, work.version, work.is_single_use), work.data)

    def _stop(self, task: Task) -> None:
        self.attempts[task].cancel()
        self._forget(task)

    def _forget(self, task: Task) -> None:
        del self.attempts[task]
        self._progress.pop(task, None)
        self._saved_sizes.pop(task, None)

    def _forget_actor(self) -> None:
        self.keep_only(())
        self.boot, self.loading, self.device = secrets.token_hex(8), None, None
        self._commands = asyncio.Queue()

    async def _close_actor(self) -> None:
        actor, self._actor = self._actor, None
        loader, self._loader = self._loader, self._new_loader()
        self.keep_only(())
        if actor:
            await asyncio.wait([asyncio.create_task(actor.close())], timeout=self._silence_limit)
        await asyncio.to_thread(loader.close)


async def _within(limit: float, what: str, work: Any, excused: Callable[[], float] = float) -> Any:
    """Unlike `asyncio.timeout`, this doesn't wait for code that swallows its cancellation.

    By as much as `excused` rises meanwhile, the limit is put off.
    """
    running, left = asyncio.create_task(work), limit
    try:
        while left > 0 and not running.done():
            before = excused()
            await asyncio.wait([running], timeout=left)
            left = excused() - before
    finally:
        running.cancel()
    if not running.done():
        raise TimedOut(f"{what} took longer than {limit:g} s, and was stopped.")
    if running.cancelled():
        raise RuntimeError(f"{what} was cancelled from within.")
    return running.result()
