"""The nodes of a replica that spans several. The first has the worker, and the others follow it.

One connection lasts for one start of the engine. When either side's process ends, so does the
connection, and with it the other side's process. Slurm ends the job if a node is lost.
"""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

import msgspec

from hpc_rl.fs.atomic import entries_matching, write_atomic
from hpc_rl.host import addresses
from hpc_rl.host.children import Child
from hpc_rl.rollout.actor import ActorBroken
from hpc_rl.rollout.protocol import wire
from hpc_rl.rollout.protocol.messages import Message
from hpc_rl.rundir.heartbeat import Address
from hpc_rl.rundir.layout import HEAD_NAME, RunDir

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2


class FollowerReady(Message, frozen=True):
    """A follower's first message."""

    # The first node's address that worked.
    dialled: str


class StartEngine(Message, frozen=True):
    """Where the ranks of the engine meet, and the options that all must have alike."""

    host: str
    port: int
    nodes: int
    options: dict[str, Any]


class FollowerEnded(Message, frozen=True):
    """A follower's part of the engine has exited."""

    why: str


# Starts a follower's part of the engine. It also gets the address of its own node.
FollowerLauncher = Callable[[StartEngine, str], AbstractContextManager[Child]]


class _Follower(NamedTuple):
    channel: wire.Channel[FollowerReady | FollowerEnded]
    dialled: str
    released: asyncio.Event


class Followers:
    """The followers during one start of the engine."""

    def __init__(self, followers: list[_Follower], start: StartEngine) -> None:
        self.start = start
        self._followers = followers

    async def run(self) -> str:
        """Returns why, once one of them has ended. All end when this does, or is cancelled."""
        parts = [asyncio.create_task(self._part_of(each)) for each in self._followers]
        try:
            return await next(asyncio.as_completed(parts))
        finally:
            for part, follower in zip(parts, self._followers, strict=True):
                part.cancel()
                follower.released.set()

    async def _part_of(self, follower: _Follower) -> str:
        with suppress(wire.Disconnected):
            await follower.channel.send(self.start)
            if isinstance(message := (await follower.channel.receive())[0], FollowerEnded):
                return message.why
        return "Another node of the replica has gone."


class NodeGroup:
    """The first node's side: it waits for the other nodes, and starts the engine on them."""

    def __init__(self, nodes: int, timeout: float) -> None:
        self._nodes = nodes
        self._timeout = timeout
        self._waiting: list[_Follower] = []

    async def listen(self, run: RunDir, index: int, launch: str, interface: str | None) -> None:
        listener = addresses.listener(loopback=False)
        address = Address(0, launch, addresses.own_addresses(interface), listener.getsockname()[1])
        await wire.listen(listener, address, run.secret(), {"nodes": self._serve})
        for old in _records(run, index):
            (run.heads / old).unlink(missing_ok=True)
        # A new name each time: another host may read a rewritten file with its old length.
        write_atomic(run.heads / f"{index}.{time.time_ns()}", msgspec.json.encode(address))

    async def gather(self, port: int, options: dict[str, Any]) -> Followers:
        """Waits until every follower has ended its part of the start before."""
        deadline = time.monotonic() + self._timeout
        while (missing := self._nodes - 1 - len(self._waiting)) > 0:
            if time.monotonic() > deadline:
                raise ActorBroken(
                    f"{missing} of the replica's nodes did not reach its first in "
                    f"{self._timeout:g} s. Set cluster.interface to a network that all share."
                )
            await asyncio.sleep(_POLL_SECONDS)
        followers, self._waiting = self._waiting, []
        return Followers(followers, StartEngine(followers[0].dialled, port, self._nodes, options))

    async def _serve(self, connection: wire.Socket) -> None:
        channel: wire.Channel[FollowerReady | FollowerEnded] = wire.Channel(
            connection, FollowerReady | FollowerEnded, None
        )
        if isinstance(message := (await channel.receive())[0], FollowerReady):
            self._waiting.append(follower := _Follower(channel, message.dialled, asyncio.Event()))
            await follower.released.wait()


async def follow(
    run: RunDir, index: int, launch: str, launcher: FollowerLauncher, log_tail: Callable[[], str]
) -> None:
    """Do a follower's part in each start of the engine, until the run ends."""
    last_error = ""
    secret = await asyncio.to_thread(run.secret)
    while not (await asyncio.to_thread(run.state.read)).ending:
        try:
            if address := await asyncio.to_thread(_head, run, index, launch):
                async with wire.dial(address, "nodes", secret) as connection:
                    await _take_part(
                        wire.Channel(connection, StartEngine, None), launcher, log_tail
                    )
        except wire.Disconnected as error:
            if last_error != (last_error := str(error)):
                log.info("No first node: %s", last_error)
        await asyncio.sleep(1)


async def _take_part(
    channel: wire.Channel[StartEngine], launcher: FollowerLauncher, log_tail: Callable[[], str]
) -> None:
    own, dialled = channel.addresses
    await channel.send(FollowerReady(dialled))
    start, _ = await channel.receive()
    with launcher(start, own) as process, suppress(wire.Disconnected):
        hanging_up = asyncio.create_task(channel.receive())
        while process.poll() is None and not hanging_up.done():
            await asyncio.sleep(_POLL_SECONDS)
        if not hanging_up.done():
            ended = f"Its part on {socket.gethostname()} exited with status {process.returncode}"
            await channel.send(FollowerEnded(f"{ended}:\n{log_tail()}"))
        await hanging_up


def _records(run: RunDir, index: int) -> list[str]:
    names = (path.name for path in entries_matching(run.heads, HEAD_NAME))
    return [name for name in names if name.startswith(f"{index}.")]


def _head(run: RunDir, index: int, launch: str) -> Address | None:
    for name in _records(run, index):
        with suppress(FileNotFoundError):
            address = msgspec.json.decode((run.heads / name).read_bytes(), type=Address)
            if address.launch == launch:
                return address
    return None
