"""The connections to the replicas, and the rounds in which the controller answers them."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from hpc_rl.errors import RunError
from hpc_rl.rollout.controller.replica_pool import Replica, ReplicaPool
from hpc_rl.rollout.controller.served_pool import ServedPool, ServedReplica
from hpc_rl.rollout.protocol import messages, wire
from hpc_rl.rollout.protocol.requests import CallResults
from hpc_rl.rundir.journal.records import Extent, Weights

ReplicaChannel = wire.Channel[messages.FromReplica]
ReplicaHead = wire.Head[messages.FromReplica]

# If a replica is still outdated after this many restarts, the older release is installed there.
_MAX_RESTARTS_FOR_UPGRADE = 3


class OutdatedTrainer(Exception):
    """A replica runs a newer release. The trainer ends as in a crash, and so starts again."""


class Recorder(Protocol):
    """Where decisions are stored before anyone hears of them. A script's stores nothing."""

    @property
    def incarnation(self) -> int: ...

    def event(self, name: str, **details: Any) -> None: ...

    async def receive_group(self, channel: ReplicaChannel, head: ReplicaHead) -> bytes | Extent:
        """Read a group that comes in several chunks, without letting memory grow unbounded."""

    async def read_progress(self, extent: Extent) -> bytes:
        """Empty if it can't be read. The task then begins again, and nothing worse comes of it."""

    def record_published(self, weights: Weights, *, again: bool) -> None: ...

    def has_pending(self) -> bool: ...

    async def commit(self) -> None:
        """Store all that was recorded before this call."""

    def check_current(self) -> None:
        """Raises if a later controller has taken the run over. It may block."""


class Dispatcher:
    """Passes the replicas' messages to the pool, and sends the pool's once they are recorded.

    It works in rounds: give out work, commit, send, and let waiters look again. Every message,
    `commit` and `wait_until` starts a round, so other code rarely has to call `wake`.
    """

    def __init__(
        self, pool: ReplicaPool, served: ServedPool, recorder: Recorder, silence_limit: float
    ) -> None:
        self.served = served
        self._pool = pool
        self._recorder = recorder
        self._silence_limit = silence_limit
        self._queues: dict[Replica | ServedReplica, asyncio.Queue[messages.ToReplica]] = {}
        self._awake = asyncio.Event()
        self._round_ended = asyncio.Condition()
        self._committing = asyncio.Lock()
        self._call_numbers = itertools.count()
        self._results: dict[int, dict[int, messages.CallResult]] = {}
        self._upgrade_restarts: Counter[int] = Counter()

    async def run(self) -> None:
        """Runs until it is cancelled. All that arrives during one round shares the next commit."""
        while True:
            await self._awake.wait()
            self._awake.clear()
            self._pool.dispatch()
            if self._pool.outbox or self._recorder.has_pending():
                await self._commit()
            async with self._round_ended:
                self._round_ended.notify_all()

    def wake(self) -> None:
        self._awake.set()

    async def commit(self) -> None:
        """Returns when all decisions so far are durable."""
        self.wake()
        await self._commit()

    async def wait_until(
        self, condition: Callable[[], object], timeout: float | None = None
    ) -> None:
        """Checks the condition now and after each round. A timeout raises nothing."""
        self.wake()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout), self._round_ended:
                await self._round_ended.wait_for(condition)

    async def serve_replica(self, socket: wire.Socket) -> None:
        channel: ReplicaChannel = wire.Channel(socket, messages.FromReplica, self._silence_limit)
        hello, _ = await channel.receive()
        if not isinstance(hello, messages.Hello):
            raise wire.Disconnected("a replica must begin with a hello")
        if self._is_outdated(hello):
            await channel.send(messages.Shutdown())
            # It disconnects as it exits. If we disconnected first, it would only connect again.
            await channel.receive()
            return
        replica = self.served.join(hello) if hello.served else self._pool.join(hello)
        queue = self._queues[replica] = asyncio.Queue()
        if hello.served:
            queue.put_nowait(messages.Welcome([]))
        sending = asyncio.create_task(self._send_all(channel, queue))
        keeping_alive = asyncio.create_task(channel.keep_alive(self._silence_limit))
        try:
            while True:
                self.wake()
                await self._receive(replica, channel)
        except wire.Disconnected as error:
            if isinstance(replica, ServedReplica):
                self.served.leave(replica, str(error))
            else:
                self._pool.leave(replica, str(error))
            self.wake()
        finally:
            del self._queues[replica]
            sending.cancel()
            keeping_alive.cancel()

    async def call_replicas(
        self, function: str, kwargs: dict[str, Any], timeout: float
    ) -> CallResults:
        """Run a function on every replica. One that has not answered in time gets an error."""
        number, asked = next(self._call_numbers), list(self._pool.replicas.values())
        results = self._results[number] = {}
        for replica in asked:
            self._pool.send(replica, messages.CallFunction(number, function, kwargs))
        await self.wait_until(
            lambda: all(r.index in results or r not in self._queues for r in asked), timeout
        )
        silent = messages.CallResult(number, error="It did not answer.")
        every = ({replica.index: silent for replica in asked} | self._results.pop(number)).items()
        return CallResults(
            {index: result.value for index, result in every if result.error is None},
            {index: result.error for index, result in every if result.error is not None},
        )

    async def shut_down_replicas(self) -> None:
        for replica in self._pool.replicas.values():
            self._pool.shut_down(replica)
        for served in self.served.replicas.values():
            served.draining = True
            self._queues[served].put_nowait(messages.Shutdown())
        await self.wait_until(lambda: not (self._pool.replicas or self.served.replicas), timeout=5)

    async def _commit(self) -> None:
        async with self._committing:
            outbox = self._pool.take_outbox()
            await self._recorder.commit()
            for replica, message in outbox:
                if queue := self._queues.get(replica):
                    queue.put_nowait(message)

    async def _send_all(
        self, channel: ReplicaChannel, queue: "asyncio.Queue[messages.ToReplica]"
    ) -> None:
        with suppress(wire.Disconnected):
            while True:
                match message := await queue.get():
                    case messages.RunTask(progress=Extent() as extent):
                        await channel.send(message, await self._recorder.read_progress(extent))
                    case _:
                        await channel.send(message)

    async def _receive(self, replica: Replica | ServedReplica, channel: ReplicaChannel) -> None:
        head = await channel.receive_head()
        message, data = head.message, head.first_chunk
        if isinstance(replica, ServedReplica):
            self.served.receive(replica, message)
            return
        group = data if head.is_whole else await self._recorder.receive_group(channel, head)
        self._pool.receive(replica, message, group)
        if isinstance(message, messages.CallResult) and message.call in self._results:
            self._results[message.call][replica.index] = message

    def _is_outdated(self, hello: messages.Hello) -> bool:
        """After an upgrade in mid-run, the older side restarts, and so runs what is installed."""
        if hello.protocol > messages.PROTOCOL:
            raise OutdatedTrainer(
                f"Replica {hello.index} runs a newer hpc-rl than the trainer. "
                "Upgrade the trainer's hpc-rl, then resume the run."
            )
        if hello.protocol == messages.PROTOCOL:
            return False
        self._upgrade_restarts[hello.index] += 1
        if self._upgrade_restarts[hello.index] > _MAX_RESTARTS_FOR_UPGRADE:
            raise RunError(
                f"Replica {hello.index} on {hello.host} still runs an older hpc-rl than the "
                "trainer after restarts. Upgrade the replicas' hpc-rl, then resume the run."
            )
        return True
