"""Scoring samples. Rewards run in pools of processes, so that cancelling a call really stops it."""

import asyncio
import itertools
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Protocol

import msgspec

from hpc_rl.host.children import Child, descendants, kill_all
from hpc_rl.lm.rewards import process
from hpc_rl.lm.rewards.functions import RewardSetup
from hpc_rl.lm.rewards.process import HEADER_BYTES, ScoreReply, ScoreRequest, frame
from hpc_rl.lm.rewards.scores import Score, score_of, weighted_sum
from hpc_rl.lm.sample import Sample, encode_group

# How many calls of an async reward one process has open.
_ASYNC_CALLS = 64
# How long a call waits for a busy process before another is started. A quick reward needs one.
_GROW_AFTER_S = 0.5


class RewardError(Exception):
    """A reward that gave no score. The message holds its traceback."""


class _ProcessKilled(Exception):
    """The process was killed to stop another call."""


class RewardPool:
    """The processes of one reward. It has as many as its calls need, up to `size`."""

    def __init__(self, setup: RewardSetup, size: int) -> None:
        self.setup = setup
        self._takes_groups = False
        self._size = size
        self._calls_each = 1
        self._processes: list[_RewardProcess] = []
        self._grown_at = 0.0
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    async def start(self) -> None:
        loaded = await self._grow().loaded()
        self._calls_each = _ASYNC_CALLS if loaded.is_async else 1
        self._takes_groups = loaded.takes_groups

    async def score(self, samples: Sequence[Sample]) -> list[Score | None]:
        """Cancelling this kills the rewards that it is running, and their children."""
        # Half the pool at most, so that a task whose rewards all hang leaves room for the others.
        share = asyncio.Semaphore(max(1, self._size * self._calls_each // 2))

        async def within_share(batch: Sequence[Sample]) -> list[Score | None]:
            async with share:
                while True:
                    with suppress(_ProcessKilled):
                        return await (await self._free_process()).call(batch)

        batches = [samples] if self._takes_groups else [[sample] for sample in samples]
        # A failure lets the other calls finish: cancelling them would cost their processes.
        calls = [asyncio.create_task(within_share(batch)) for batch in batches]
        await asyncio.gather(*calls, return_exceptions=True)
        return [score for call in calls for score in call.result()]

    def close(self) -> None:
        while self._processes:
            self._processes.pop().end(RewardError("The reward processes were closed."))

    async def _free_process(self) -> "_RewardProcess":
        asked_at = time.monotonic()
        async with self._queue:
            while True:
                self._processes = [each for each in self._processes if each.alive]
                for each in self._processes:
                    if each.open_calls < self._calls_each:
                        return each
                overdue = time.monotonic() >= max(asked_at, self._grown_at) + _GROW_AFTER_S
                if not self._processes or (overdue and len(self._processes) < self._size):
                    return self._grow()
                self._freed.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_GROW_AFTER_S):
                        await self._freed.wait()

    def _grow(self) -> "_RewardProcess":
        self._grown_at = time.monotonic()
        self._processes.append(_RewardProcess(self.setup, on_free=self._freed.set))
        return self._processes[-1]


class _RewardProcess:
    """One process of a pool, and the calls that it has open."""

    def __init__(self, setup: RewardSetup, on_free: Callable[[], None]) -> None:
        self.alive = True
        self._name = setup.function
        self._on_free = on_free
        self._ids = itertools.count()
        # By call id. None stands for loading the reward.
        self._replies: dict[int | None, asyncio.Future[ScoreReply]] = {}
        self._outgoing: asyncio.Queue[RewardSetup | ScoreRequest] = asyncio.Queue()
        self._outgoing.put_nowait(setup)
        ours, theirs = socket.socketpair()
        with theirs:
            self._child = Child(
                # -P, so that a numbers.py in the working directory can't stand in for a library.
                [sys.executable, "-uPm", process.__name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._communicating = asyncio.create_task(self._communicate(ours))
        self._communicating.add_done_callback(lambda _: ours.close())

    @property
    def open_calls(self) -> int:
        return len(self._replies)

    async def loaded(self) -> ScoreReply:
        return await self._reply_to(None)

    async def call(self, samples: Sequence[Sample]) -> list[Score | None]:
        call = ScoreRequest(next(self._ids), encode_group(samples))
        self._outgoing.put_nowait(call)
        return (await self._reply_to(call.id)).scores

    def end(self, error: Exception) -> None:
        """Kill the process and its descendants. Its open calls raise `error`."""
        if not self.alive:
            return
        self.alive = False
        self._communicating.cancel()
        others = descendants(self._child.pid)
        self._child.stop()
        kill_all(others)
        for reply in self._replies.values():
            if not reply.done():
                reply.set_exception(error)

    async def _reply_to(self, call_id: int | None) -> ScoreReply:
        self._replies[call_id] = asyncio.get_running_loop().create_future()
        try:
            return await self._replies[call_id]
        except asyncio.CancelledError:
            self.end(_ProcessKilled())
            raise
        finally:
            del self._replies[call_id]
            self._on_free()

    async def _communicate(self, connection: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=connection)
        sending = asyncio.create_task(self._send_all(writer))
        try:
            while True:
                size = int.from_bytes(await reader.readexactly(HEADER_BYTES))
                self._handle_reply(
                    msgspec.msgpack.decode(await reader.readexactly(size), type=ScoreReply)
                )
        except (asyncio.IncompleteReadError, ConnectionError):
            self._child.stop()
            status = self._child.returncode
            self.end(RewardError(f"The process of reward {self._name} died with status {status}."))
        finally:
            sending.cancel()
            writer.transport.abort()

    async def _send_all(self, writer: asyncio.StreamWriter) -> None:
        while True:
            writer.write(frame(await self._outgoing.get()))

    def _handle_reply(self, reply: ScoreReply) -> None:
        waiting = self._replies.get(reply.id)
        error = RewardError(f"Reward {self._name} failed:\n{reply.traceback}")
        if reply.traceback and reply.id is None:
            self.end(error)
        elif waiting and not waiting.done():
            if reply.traceback:
                waiting.set_exception(error)
            else:
                waiting.set_result(reply)


class RewardRunner(Protocol):
    """Where one reward runs: in a pool of processes, or for `hpc-rl check` in this one."""

    setup: RewardSetup

    async def score(self, samples: Sequence[Sample]) -> list[Score | None]: ...


class RewardScorer:
    """Gives samples the weighted sum of all the job's rewards. Raises RewardError."""

    def __init__(self, runners: Mapping[str, RewardRunner]) -> None:
        self._runners = runners
        self._weights = {name: runner.setup.weight for name, runner in runners.items()}

    async def score(self, samples: Sequence[Sample]) -> None:
        """A sample that has a reward keeps it, as a number with its parts.

        Any other gets those of its turns besides.
        """
        for sample in samples:
            if sample.reward is not None:
                score_of(sample.reward).assign_to(sample)
        unscored = [sample for sample in samples if sample.reward is None]
        if unscored and self._runners:
            await self._run_rewards(unscored)
        for sample in unscored:
            if sample.turn_rewards:
                sample.reward = (sample.reward or 0) + sum(each for _, each in sample.turn_rewards)

    async def _run_rewards(self, samples: Sequence[Sample]) -> None:
        # A failure lets the other rewards finish: cancelling them would cost their processes.
        calls = {
            name: asyncio.create_task(each.score(samples)) for name, each in self._runners.items()
        }
        await asyncio.gather(*calls.values(), return_exceptions=True)
        results = {name: call.result() for name, call in calls.items()}
        for number, sample in enumerate(samples):
            scores = {name: result[number] for name, result in results.items()}
            try:
                weighted_sum(scores, self._weights).assign_to(sample)
            except ValueError as error:
                raise RewardError(str(error)) from None
