"""A rank's connections to the controller, from its main thread and its background threads."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import NamedTuple, TypeVar

from hpc_rl.rollout.protocol import requests, wire
from hpc_rl.rollout.protocol.messages import describe_error
from hpc_rl.rundir.heartbeat import Address
from hpc_rl.rundir.journal.records import Extent

Reply = TypeVar("Reply")


class BatchShare(NamedTuple):
    """A rank's part of a batch: where its groups are in the journal, and those that were sent."""

    extents: list[Extent]
    groups: list[bytes]


class ControllerClient:
    """A rank's connection. Every method raises `wire.Disconnected` once the controller is gone."""

    def __init__(self, address: Address, secret: bytes, silence_limit: float) -> None:
        # Opens a second connection, for another thread.
        self.connect_again = partial(ControllerClient, address, secret, silence_limit)
        # Not asyncio.Runner, which takes over SIGINT.
        self._loop = asyncio.new_event_loop()
        self._stack = AsyncExitStack()
        dialling = self._stack.enter_async_context(wire.dial(address, "rank", secret))
        try:
            socket = self._loop.run_until_complete(dialling)
        except BaseException:
            self.close()
            raise
        self._channel: wire.Channel[requests.Reply]
        self._channel = wire.Channel(socket, requests.Reply, silence_limit)
        self.own_address, self.peer_address = self._channel.addresses

    def ask(self, request: requests.Request, kind: type[Reply]) -> Reply:
        reply, _ = self._loop.run_until_complete(self._exchange(request))
        assert isinstance(reply, kind), reply
        return reply

    def tell(self, request: requests.Request) -> None:
        self.ask(request, requests.Accepted)

    def get_batch(
        self, request: requests.GetBatch | requests.PrefetchBatch
    ) -> BatchShare | requests.WaitResult:
        reply, groups = self._loop.run_until_complete(self._exchange(request))
        if isinstance(reply, requests.WaitResult):
            return reply
        assert isinstance(reply, requests.BatchEnd), reply
        return BatchShare(reply.extents, groups)

    def close(self) -> None:
        self._loop.run_until_complete(self._stack.aclose())
        self._loop.close()

    async def _exchange(self, request: requests.Request) -> tuple[requests.Reply, list[bytes]]:
        await self._channel.send(request)
        groups: list[bytes] = []
        while True:
            reply, data = await self._channel.receive()
            if not isinstance(reply, requests.BatchGroup):
                return reply, groups
            groups.append(data)


class BackgroundSender:
    """Runs slow work, and sends its result to the controller. `failure` begins an error's text."""

    def __init__(self, controller: ControllerClient, failure: str) -> None:
        self.thread = ThreadPoolExecutor(1, thread_name_prefix="background")
        self._connect = controller.connect_again
        self._failure = failure
        self._controller: ControllerClient | None = None
        self._last: Future[None] | None = None

    def send(self, work: Callable[[], requests.FromBackground]) -> None:
        self._last = self.thread.submit(self._send, work)

    def wait(self) -> None:
        """Block until the controller has acted on the last result."""
        if self._last:
            self._last.result()

    def close(self) -> None:
        self.thread.submit(self._disconnect)
        self.thread.shutdown()

    def _send(self, work: Callable[[], requests.FromBackground]) -> None:
        """A failure goes to the controller too: the trainer may be waiting for a batch."""
        try:
            result = work()
        except Exception as error:
            result = requests.BackgroundFailure(f"{self._failure}:\n{describe_error(error)}")
        self._controller = self._controller or self._connect()
        self._controller.tell(result)

    def _disconnect(self) -> None:
        if self._controller:
            with suppress(wire.Disconnected):
                self._controller.close()
