"""How a controller is found and reached: its listening socket and its name record."""

import asyncio
import itertools
import socket
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property, partial
from typing import Any

from aiohttp import web
from msgspec.structs import replace

from hpc_rl.cluster.watchdog import heartbeat_interval
from hpc_rl.host import addresses
from hpc_rl.rollout.controller.replica_pool import ReplicaPool
from hpc_rl.rollout.protocol import wire
from hpc_rl.rundir.heartbeat import Address, Heartbeat, ReplicaInfo
from hpc_rl.rundir.layout import RunDir
from hpc_rl.spec.sections.cluster import ClusterSettings

Serve = Callable[[wire.Socket], Awaitable[None]]


class ControllerServer:
    def __init__(
        self, run: RunDir, cluster: ClusterSettings, incarnation: int, launch: str
    ) -> None:
        self._run = run
        self._cluster = cluster
        local = cluster.executor == "local"
        hosts = [addresses.LOOPBACK] if local else addresses.own_addresses(cluster.interface)
        addresses.allow_many_connections()
        self._listener = addresses.listener(loopback=local)
        self.address = Address(incarnation, launch, hosts, self._listener.getsockname()[1])

    @cached_property
    def fault(self) -> "asyncio.Future[None]":
        """Gets the first exception, other than a disconnection, of any connection."""
        return asyncio.Future()

    async def listen(self, routes: Mapping[str, Serve]) -> web.AppRunner:
        application, secret = web.Application(), await asyncio.to_thread(self._run.secret)
        for route, serve in routes.items():
            guarded = partial(self._serve, serve)
            accept = partial(wire.accept, secret=secret, address=self.address, serve=guarded)
            application.router.add_get(f"/{route}", accept)
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        await web.SockSite(runner, self._listener, backlog=socket.SOMAXCONN).start()
        return runner

    async def show(self, presence: Callable[[], Heartbeat], pace: float) -> None:
        """Runs until it is cancelled. A change is shown sooner where the executor is quick."""
        longest = heartbeat_interval(self._cluster.silence_limit)
        shown, shown_at = None, 0.0
        for beat in itertools.count():
            if (now := presence()) != shown or time.monotonic() - shown_at > longest:
                shown, shown_at = now, time.monotonic()
                publish = self._run.names.publish
                await asyncio.to_thread(
                    publish, self.address.incarnation, beat, replace(now, beat=beat)
                )
            await asyncio.sleep(min(longest / 2, pace / 7.5))

    async def _serve(self, serve: Serve, connection: wire.Socket) -> None:
        try:
            await serve(connection)
        except wire.Disconnected:
            raise
        except Exception as error:
            if not self.fault.done():
                self.fault.set_exception(error)
            # Keep the peer waiting, so that the cause is recorded before its effects.
            await asyncio.Future()


def views_of(roster: ReplicaPool[Any]) -> list[ReplicaInfo]:
    return [
        ReplicaInfo(index, r.hello.host, r.hello.pid, r.held.version if r.held else None, r.load)
        for index, r in sorted(roster.replicas.items())
    ]
