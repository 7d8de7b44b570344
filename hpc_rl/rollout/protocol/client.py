"""A rank's connection to the controller, as plain calls."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial
from typing import TypeVar

from hpc_rl.rollout.protocol import requests, wire
from hpc_rl.rundir.heartbeat import Address

Reply = TypeVar("Reply")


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

    def get_batch(self, request: requests.GetBatch) -> list[bytes] | requests.RunUpdate:
        """This rank's groups, or else whatever ended the wait."""
        reply, groups = self._loop.run_until_complete(self._exchange(request))
        return reply if isinstance(reply, requests.RunUpdate) else groups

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
