"""A replica's connection to the controller."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from hpc_rl.rollout.actor import Actor, ServingActor
from hpc_rl.rollout.protocol import messages, wire
from hpc_rl.rollout.replica.actor_supervisor import ActorSupervisor
from hpc_rl.rundir.heartbeat import Address
from hpc_rl.rundir.journal.records import Task
from hpc_rl.rundir.layout import RunDir
from hpc_rl.spec.job import Job

log = logging.getLogger(__name__)

Outgoing = tuple[messages.FromReplica, bytes]


class Worker:
    """Stays connected to each controller in turn, and keeps outcomes until one acknowledges."""

    def __init__(
        self,
        run: RunDir,
        job: Job,
        index: int,
        job_id: str,
        build_actor: Callable[[], Actor | ServingActor],
        max_tasks: int | None = None,
    ) -> None:
        self._silence_limit = job.cluster.silence_limit
        self.supervisor = ActorSupervisor(build_actor, run, job, index, self._report)
        self.connected = False
        # Set for a served model's replica, before it connects.
        self.serving: messages.Serving | None = None
        # When a dial last failed, on the monotonic clock.
        self.last_unanswered = 0.0
        # Set when the replica has drained, or has been told to shut down.
        self.finished = asyncio.Event()
        self._run = run
        self._index = index
        self._job_id = job_id
        self._max_tasks = max_tasks
        self._incarnation = 0
        self._controller_host = ""
        self._draining = False
        # The version at issue of every task whose outcome is not yet acknowledged.
        self._claims: dict[Task, int] = {}
        self._outcomes: dict[Task, Outgoing] = {}
        self._outgoing: asyncio.Queue[Outgoing] | None = None
        self._calls: set[asyncio.Task[None]] = set()

    async def stay_connected(self) -> None:
        """Runs until it is cancelled."""
        pause, last_error = 0.05, ""
        # Once, so that it never works for a new run in the folder of a deleted one.
        secret = await asyncio.to_thread(self._run.secret)
        while True:
            heartbeat = await asyncio.to_thread(self._run.heartbeat.resolve)
            fresh = heartbeat and heartbeat.address.incarnation >= self._incarnation
            if heartbeat and fresh and not self.finished.is_set():
                try:
                    await self._serve_connection(heartbeat.address, secret)
                except wire.Disconnected as error:
                    if not self.connected:
                        self.last_unanswered = time.monotonic()
                    if last_error != (last_error := str(error)):
                        log.info("No controller: %s", last_error)
                if self.connected:
                    self.connected, pause = False, 0.05
            await asyncio.sleep(pause)
            pause = min(pause * 1.1, self._silence_limit / 12)

    def drain(self) -> None:
        """Take no more tasks. `finished` is set once all that it has is handed in."""
        self._draining = True
        self._report(messages.Draining(), b"")
        self._finish_if_drained()

    async def _serve_connection(self, address: Address, secret: bytes) -> None:
        async with wire.dial(address, "replica", secret) as connection:
            channel: wire.Channel[messages.ToReplica]
            channel = wire.Channel(connection, messages.ToReplica, self._silence_limit)
            self._incarnation, self.connected = address.incarnation, True
            self._controller_host = channel.addresses[1]
            log.info("Connected to incarnation %d", address.incarnation)
            self._outgoing = self._messages_to_resend()
            tasks = [asyncio.create_task(channel.keep_alive(self._silence_limit))]
            try:
                await channel.send(self._hello())
                # The welcome says which outcomes are still wanted, so they wait for it.
                self._handle(*await channel.receive())
                tasks.append(asyncio.create_task(self._send(channel, self._outgoing)))
                tasks.append(asyncio.create_task(self._listen(channel)))
                done, _ = await asyncio.wait(tasks[1:], return_when="FIRST_EXCEPTION")
                for task in done:
                    task.result()
            finally:
                self._outgoing = None
                for task in tasks:
                    task.cancel()

    async def _listen(self, channel: wire.Channel[messages.ToReplica]) -> None:
        while True:
            self._handle(*await channel.receive())

    def _hello(self) -> messages.Hello:
        return messages.Hello(
            index=self._index,
            job_id=self._job_id,
            host=socket.gethostname(),
            pid=os.getpid(),
            boot=self.supervisor.boot,
            held=self.supervisor.held,
            loading=self.supervisor.loading,
            claims=dict(self._claims),
            device=self.supervisor.device,
            width=self._max_tasks,
            protocol=messages.PROTOCOL,
            served=self.serving,
        )

    def _messages_to_resend(self) -> "asyncio.Queue[Outgoing]":
        queue: asyncio.Queue[Outgoing] = asyncio.Queue()
        if self._draining:
            queue.put_nowait((messages.Draining(), b""))
        for outcome in self._outcomes.values():
            queue.put_nowait(outcome)
        return queue

    async def _send(
        self, channel: wire.Channel[messages.ToReplica], queue: "asyncio.Queue[Outgoing]"
    ) -> None:
        with suppress(wire.Disconnected):
            while True:
                message, data = await queue.get()
                if not isinstance(message, messages.Outcome) or self._is_wanted(message):
                    await channel.send(message, data)

    def _is_wanted(self, outcome: messages.Outcome) -> bool:
        """Not if it was dropped, even where its task has since been issued and made again."""
        return outcome.task in self._outcomes and self._outcomes[outcome.task][0] is outcome

    def _handle(self, message: messages.ToReplica, data: bytes) -> None:
        match message:
            case messages.Welcome(tasks):
                self.supervisor.keep_only(tasks)
                self._drop(*(self._claims.keys() - set(tasks)))
            case messages.LoadWeights() | messages.ReceiveBroadcast() | messages.Sleep():
                self.supervisor.handle(message, self._controller_host)
            case messages.RunTask(task, version):
                self.supervisor.run(task, data)
                if task in self.supervisor.attempts:
                    self._claims[task] = version
            case messages.Ack(task) if task in self._outcomes:
                self._drop(task)
            case messages.Drain():
                self.drain()
            case messages.Shutdown():
                self.finished.set()
            case messages.CallFunction():
                answering = asyncio.create_task(self._answer(message))
                self._calls.add(answering)
                answering.add_done_callback(self._calls.discard)

    async def _answer(self, call: messages.CallFunction) -> None:
        try:
            value = await self.supervisor.call(call.function, call.kwargs)
            value = msgspec.msgpack.decode(msgspec.msgpack.encode(value))
            self._report(messages.CallResult(call.call, value), b"")
        except Exception as error:
            self._report(messages.CallResult(call.call, error=messages.describe_error(error)), b"")

    def _report(self, message: messages.FromReplica, data: bytes) -> None:
        if isinstance(message, messages.Outcome):
            self._outcomes[message.task] = message, data
        elif isinstance(message, messages.ActorCrashed):
            self._drop(*(self._claims.keys() - self._outcomes.keys()))
        if self._outgoing:
            self._outgoing.put_nowait((message, data))

    def _drop(self, *tasks: Task) -> None:
        for task in tasks:
            self._claims.pop(task, None)
            self._outcomes.pop(task, None)
        self._finish_if_drained()

    def _finish_if_drained(self) -> None:
        if self._draining and not self._claims:
            self.finished.set()


def ping(actor: Actor | None) -> bool:
    """The least that can be called on a replica."""
    return True
