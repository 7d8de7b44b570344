"""The connections to the replicas. It carries what they and a roster have to say to each other."""

import asyncio
import itertools
import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic

from hpc_rl.errors import RunError
from hpc_rl.rollout.controller.replica_pool import Data, Replica, ReplicaPool
from hpc_rl.rollout.protocol import messages, wire
from hpc_rl.rollout.protocol.messages import PROTOCOL, Hello
from hpc_rl.rollout.protocol.requests import CallResults

ReplicaChannel = wire.Channel[messages.FromReplica]
ReplicaHead = wire.Head[messages.FromReplica]


class Switchboard(ABC, Generic[Data]):
    def __init__(self, roster: ReplicaPool[Data], silence_limit: float) -> None:
        # The time spent on taking in outcomes, and whatever a subclass adds.
        self.journal_seconds = 0.0
        # How long the latest tasks took.
        self.task_seconds: deque[float] = deque([0], maxlen=64)
        # Called with a replica's index when it hands in a group, and when it has gone.
        self.on_group: Callable[[int], None] = lambda index: None
        self.on_leave: Callable[[int], None] = lambda index: None
        self._roster = roster
        self._releases = Releases()
        self._silence_limit = silence_limit
        self._queues: dict[Replica, asyncio.Queue[messages.ToReplica]] = {}
        self._stirred = asyncio.Event()
        self._settled = asyncio.Condition()
        self._call_numbers = itertools.count()
        self._answers: dict[int, dict[int, messages.CallResult]] = {}

    def stir(self) -> None:
        """Something has changed that the roster or a waiter should look at."""
        self._stirred.set()

    async def pump(self) -> None:
        """Runs until it is cancelled. Whatever arrives during one round shares the next."""
        while True:
            await self._stirred.wait()
            self._stirred.clear()
            await self._advance()
            async with self._settled:
                self._settled.notify_all()

    async def wait_until(self, condition: Callable[[], object], timeout: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout), self._settled:
                await self._settled.wait_for(condition)

    async def serve_replica(self, socket: wire.Socket) -> None:
        channel: ReplicaChannel = wire.Channel(socket, messages.FromReplica, self._silence_limit)
        hello, _ = await channel.receive()
        if not isinstance(hello, messages.Hello):
            raise wire.Disconnected("a replica must begin with a hello")
        if self._releases.must_restart(hello):
            await channel.send(messages.Dismiss())
            # It hangs up as it leaves. Hanging up first would only make it dial again.
            await channel.receive()
            return
        replica = self._roster.join(hello)
        queue = self._queues[replica] = asyncio.Queue()
        sending = asyncio.create_task(_send_all(channel, queue))
        beating = asyncio.create_task(channel.keep_alive(self._silence_limit))
        try:
            while True:
                self.stir()
                await self._receive(replica, channel)
        except wire.Disconnected as error:
            self._roster.leave(replica, str(error))
            self.on_leave(replica.index)
            self.stir()
        finally:
            del self._queues[replica]
            sending.cancel()
            beating.cancel()

    async def call_replicas(
        self, function: str, kwargs: dict[str, Any], timeout: float
    ) -> CallResults:
        """One that fails or is silent holds up nobody past the timeout, and gets an error."""
        number, asked = next(self._call_numbers), list(self._roster.replicas.values())
        answers = self._answers[number] = {}
        for replica in asked:
            self._roster.outbox.append((replica, messages.CallFunction(number, function, kwargs)))
        self.stir()
        await self.wait_until(
            lambda: all(r.index in answers or r not in self._queues for r in asked), timeout
        )
        silent = messages.CallResult(number, error="It did not answer.")
        every = ({replica.index: silent for replica in asked} | self._answers.pop(number)).items()
        return CallResults(
            {index: answer.value for index, answer in every if answer.error is None},
            {index: answer.error for index, answer in every if answer.error is not None},
        )

    async def dismiss_replicas(self) -> None:
        for replica in self._roster.replicas.values():
            replica.leaving = True
            self._roster.outbox.append((replica, messages.Dismiss()))
        self.stir()
        await self.wait_until(lambda: not self._roster.replicas, timeout=5)

    @abstractmethod
    async def _advance(self) -> None:
        """Have the roster decide what it can, and deliver its outbox."""

    @abstractmethod
    async def _take_in(self, channel: ReplicaChannel, head: ReplicaHead) -> Data:
        """The data that comes with a message."""

    def _deliver(self, outbox: list[tuple[Replica, messages.ToReplica]]) -> None:
        for replica, message in outbox:
            if queue := self._queues.get(replica):
                queue.put_nowait(message)

    async def _receive(self, replica: Replica, channel: ReplicaChannel) -> None:
        head = await channel.receive_head()
        data = await self._take_in(channel, head)
        began = time.perf_counter()
        self._roster.receive(replica, head.message, data)
        self.journal_seconds += time.perf_counter() - began
        match head.message:
            case messages.TaskDone(seconds=seconds):
                self.task_seconds.append(seconds)
                self.on_group(replica.index)
            case messages.CallResult(call) as answer if call in self._answers:
                self._answers[call][replica.index] = answer


async def _send_all(channel: ReplicaChannel, queue: "asyncio.Queue[messages.ToReplica]") -> None:
    with suppress(wire.Disconnected):
        while True:
            await channel.send(await queue.get())


# MERGED: What a controller does about a replica of another release, as after an upgrade in mid-run.

# A restart that brings the same release again shows that it is installed there.
_MOST_RESTARTS = 3


class Outdated(Exception):
    """This trainer is the older part. It ends as in a crash, and so starts again."""


class Releases:
    """Has the older of two parts restarted, so that it runs what is installed now."""

    def __init__(self) -> None:
        self._restarts: Counter[int] = Counter()

    def must_restart(self, hello: Hello) -> bool:
        """Whether the replica must. Raises Outdated if the trainer must."""
        if hello.protocol > PROTOCOL:
            raise Outdated(
                f"Replica {hello.index} runs a newer hpc-rl than the trainer. "
                "Upgrade the trainer's, then resume the run."
            )
        if hello.protocol == PROTOCOL:
            return False
        self._restarts[hello.index] += 1
        if self._restarts[hello.index] > _MOST_RESTARTS:
            raise RunError(
                f"Replica {hello.index} on {hello.host} still runs an older hpc-rl than the "
                "trainer after restarts. Upgrade the replicas', then resume the run."
            )
        return True
