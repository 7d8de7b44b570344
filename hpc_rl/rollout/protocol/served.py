"""Calls to a served model: one connection each, between peers who know the run's secret.

A call's data is opaque here. One with none only asks whether the model is there.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from aiohttp import web

from hpc_rl.errors import ServedModelError
from hpc_rl.host import addresses
from hpc_rl.rollout.protocol import wire
from hpc_rl.rollout.protocol.messages import Message, sendable
from hpc_rl.rundir.heartbeat import Address
from hpc_rl.rundir.layout import RunDir
from hpc_rl.spec.sections.cluster import ClusterSettings

# Gives None while the engine is not there.
Answer = Callable[[bytes], Awaitable[bytes | None]]


class ServedCall(Message, frozen=True):
    """Comes with the call's data."""


class ServedAnswer(Message, frozen=True):
    """Comes with the answer's data, unless the call was refused."""

    error: str | None = None


async def listen(
    run: RunDir, cluster: ClusterSettings, name: str, answer: Answer
) -> tuple[Address, web.AppRunner]:
    route = {_route(name): partial(_serve, answer, cluster.silence_limit)}
    listener, address = wire.open_listener(cluster, incarnation=0, launch=name)
    return address, await wire.listen(listener, address, await asyncio.to_thread(run.secret), route)


async def _serve(answer: Answer, silence_limit: float, socket: wire.Socket) -> None:
    channel: wire.Channel[ServedCall] = wire.Channel(socket, ServedCall, None)
    _, call = await channel.receive()
    answering = asyncio.ensure_future(answer(call))
    # The caller says no more, so this ends when it has gone.
    leaving = asyncio.create_task(_until_closed(channel))
    keeping_alive = asyncio.create_task(channel.keep_alive(silence_limit))
    try:
        await asyncio.wait([answering, leaving], return_when="FIRST_COMPLETED")
        if not answering.done():
            return
        if error := answering.exception():
            await channel.send(ServedAnswer(sendable(str(error) or repr(error))))
        elif (data := answering.result()) is not None:
            await channel.send(ServedAnswer(), data)
    finally:
        for task in (answering, leaving, keeping_alive):
            task.cancel()


async def _until_closed(channel: wire.Channel[ServedCall]) -> None:
    with suppress(wire.Disconnected):
        await channel.receive()


class ServedConnection:
    """Calls any live replica of one served model. Any thread or event loop may use it."""

    def __init__(self, run: RunDir, name: str, silence_limit: float) -> None:
        self._run = run
        self._name = name
        self._silence_limit = silence_limit
        self._secret = b""
        self._addresses: list[Address] = []
        self._read_at = -silence_limit
        addresses.allow_many_connections()

    async def call(self, data: bytes) -> bytes:
        """It waits for as long as the model is away. Raises ServedModelError if it is refused."""
        pause, limit = 0.05, self._silence_limit
        while True:
            if time.monotonic() - self._read_at > limit / 12:
                self._read_at = time.monotonic()
                await asyncio.to_thread(self._look_up)
            for address in random.sample(known := self._addresses, len(known)):
                with suppress(wire.Disconnected):
                    return await self._call_one(address, data)
            await asyncio.sleep(pause)
            pause = min(2 * pause, limit / 12)

    def _look_up(self) -> None:
        """A new controller lists none at first, while the old addresses may still answer."""
        with suppress(OSError):
            self._secret = self._secret or self._run.secret()
            heartbeat = self._run.heartbeat.resolve()
            served = heartbeat.served if heartbeat else []
            found = [each.address for each in served if each.name == self._name]
            self._addresses = found or self._addresses

    async def _call_one(self, address: Address, data: bytes) -> bytes:
        async with wire.dial(address, _route(self._name), self._secret) as socket:
            channel: wire.Channel[ServedAnswer]
            channel = wire.Channel(socket, ServedAnswer, self._silence_limit)
            await channel.send(ServedCall(), data)
            reply, answer = await channel.receive()
        if reply.error:
            raise ServedModelError(f"The served model {self._name} refused a call: {reply.error}")
        return answer


class AbsenceClock:
    """Adds up the time for which a served model was away, which is not held against a rollout."""

    def __init__(self, connections: list[ServedConnection], interval: float) -> None:
        self._connections = connections
        self._interval = interval
        self._earlier = 0.0
        self._asked_at: float | None = None

    @property
    def seconds(self) -> float:
        return self._earlier + (0 if self._asked_at is None else time.monotonic() - self._asked_at)

    async def run(self) -> None:
        """Runs until it is cancelled."""
        while self._connections:
            self._asked_at = time.monotonic()
            await asyncio.gather(*(each.call(b"") for each in self._connections))
            self._earlier, self._asked_at = self.seconds, None
            await asyncio.sleep(self._interval)


def _route(name: str) -> str:
    return f"serve/{name}"
