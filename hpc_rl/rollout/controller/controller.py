"""The controller: its parts, its listening socket and its heartbeat."""

import asyncio
import itertools
import socket
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from aiohttp import web
from msgspec.structs import replace

from hpc_rl.cluster.job_env import Placement
from hpc_rl.cluster.reconcile import Reconciler
from hpc_rl.cluster.watchdog import heartbeat_interval
from hpc_rl.rollout.controller.dispatcher import Dispatcher, Recorder
from hpc_rl.rollout.controller.job_monitor import JobMonitor
from hpc_rl.rollout.controller.replica_pool import ReplicaPool, TaskSource
from hpc_rl.rollout.controller.served_pool import ServedPool
from hpc_rl.rollout.controller.weight_versions import WeightVersions
from hpc_rl.rollout.protocol import wire
from hpc_rl.rundir.heartbeat import Address, Heartbeat, HostProcess
from hpc_rl.rundir.layout import RunDir
from hpc_rl.spec.job import Job


class OwnerStatus(NamedTuple):
    """What the heartbeat says of the trainer or script that the controller works for."""

    pid: int
    activity: str
    warnings: list[str]


class Controller:
    """Keeps replicas alive, busy and on the newest weights, for a training run or a script.

    Once it runs, only threads touch the filesystem, so a stall there drops no connection.
    """

    def __init__(
        self,
        run: RunDir,
        job: Job,
        tasks: TaskSource,
        recorder: Recorder,
        reconciler: Reconciler,
        place: Placement,
    ) -> None:
        self.pool = ReplicaPool(tasks, recorder.event, job.eval.replicas)
        self.served = ServedPool(job.serve, recorder.event)
        self.dispatcher = Dispatcher(self.pool, self.served, recorder, job.cluster.silence_limit)
        self.weights = WeightVersions(run, job, self.pool, self.dispatcher, recorder)
        self.jobs = JobMonitor(
            run, job.cluster, self.pool, self.dispatcher, recorder.event, reconciler, place.job_id
        )
        self._run = run
        self._cluster = job.cluster
        self._place = place
        self._incarnation = recorder.incarnation
        self._poll_seconds = reconciler.executor.poll_seconds
        self._tasks: list[asyncio.Future[Any]] = []
        self._server: web.AppRunner | None = None

    async def run(
        self,
        status: Callable[[], OwnerStatus],
        routes: Mapping[str, wire.Serve],
        *others: Callable[[], Awaitable[object]],
    ) -> None:
        """Runs beside `others`, until one of them returns or anything raises.

        `routes` serve peers other than replicas. The controller goes on until `close`.
        """
        failure = asyncio.Future[None]()
        address = await self._listen({"replica": self.dispatcher.serve_replica, **routes}, failure)
        own = [self.dispatcher.run(), self.jobs.run(), self._write_heartbeats(address, status)]
        self._tasks = [failure, *map(asyncio.ensure_future, [*own, *(each() for each in others)])]
        done, _ = await asyncio.wait(self._tasks, return_when="FIRST_COMPLETED")
        for task in done:
            task.result()

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if server := self._server:
            self._server = None
            await server.cleanup()

    async def _listen(
        self, routes: Mapping[str, wire.Serve], failure: "asyncio.Future[None]"
    ) -> Address:
        secret = await asyncio.to_thread(self._run.secret)
        listener, address = wire.open_listener(self._cluster, self._incarnation, self._place.launch)
        guarded = {name: partial(_serve, serve, failure) for name, serve in routes.items()}
        self._server = await wire.listen(listener, address, secret, guarded)
        return address

    async def _write_heartbeats(self, address: Address, status: Callable[[], OwnerStatus]) -> None:
        """Replicas and `hpc-rl status` find the controller by this record."""
        longest = heartbeat_interval(self._cluster.silence_limit)
        written, written_at = None, 0.0
        for beat in itertools.count():
            owner = status()
            record = Heartbeat(
                address=address,
                beat=0,
                job_id=self._place.job_id,
                trainer=HostProcess(socket.gethostname(), owner.pid),
                activity=owner.activity,
                warnings=[each for each in (*owner.warnings, self.jobs.scheduler_error) if each],
                replicas=self.pool.describe(),
                served=self.served.describe(),
            )
            if record != written or time.monotonic() - written_at > longest:
                written, written_at = record, time.monotonic()
                publish = self._run.heartbeat.publish
                await asyncio.to_thread(
                    publish, address.incarnation, beat, replace(record, beat=beat)
                )
            # A change shows sooner where the executor is quick.
            await asyncio.sleep(min(longest / 2, self._poll_seconds / 7.5))


async def _serve(serve: wire.Serve, failure: "asyncio.Future[None]", peer: wire.Socket) -> None:
    """Any exception but a disconnection ends the controller, through `failure`."""
    try:
        await serve(peer)
    except wire.Disconnected:
        raise
    except Exception as error:
        if not failure.done():
            failure.set_exception(error)
        # Keep the peer waiting, so that the cause is recorded before its effects.
        await asyncio.Future()
