"""A replica's side of the connection. It outlives controllers, and keeps what they haven't got."""

import asyncio
import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from hpc_rl.rollout.actor import Actor
from hpc_rl.rollout.protocol import messages, wire
from hpc_rl.rollout.replica.actor_supervisor import ActorSupervisor, describe_error
from hpc_rl.rollout.schedule import width_of
from hpc_rl.rundir.heartbeat import Address
from hpc_rl.rundir.journal.records import Task
from hpc_rl.rundir.layout import RunDir
from hpc_rl.spec.job import Job

log = logging.getLogger(__name__)

Outgoing = tuple[messages.FromReplica, bytes]


class Worker:
    def __init__(
        self, run: RunDir, job: Job, index: int, job_id: str, build_actor: Callable[[], Actor]
    ) -> None:
        self._silence_limit = job.cluster.silence_limit
        self.runner = ActorSupervisor(build_actor, run, job, index, self._report)
        self.connected = False
        # When a dial last failed, on the monotonic clock.
        self.last_unanswered = 0.0
        # Set when the controller has no more use for this replica.
        self.dismissed = asyncio.Event()
        self._run = run
        self._index = index
        self._job_id = job_id
        self._width = width_of(job)
        self._incarnation = 0
        self._controller_host = ""
        self._leaving = False
        # The version at issue of every task whose outcome is not yet acknowledged.
        self._claims: dict[Task, int] = {}
        self._outcomes: dict[Task, Outgoing] = {}
        self._outgoing: asyncio.Queue[Outgoing] | None = None
        self._calls: set[asyncio.Task[None]] = set()

    async def stay_connected(self) -> None:
        """Runs until it is cancelled."""
        pause, complaint = 0.05, ""
        # Once, so that it never works for a new run in the folder of a deleted one.
        secret = await asyncio.to_thread(self._run.secret)
        while True:
            presence = await asyncio.to_thread(self._run.names.resolve)
            fresh = presence and presence.address.incarnation >= self._incarnation
            if presence and fresh and not self.dismissed.is_set():
                try:
                    await self._converse(presence.address, secret)
                except wire.Disconnected as error:
                    if not self.connected:
                        self.last_unanswered = time.monotonic()
                    if complaint != (complaint := str(error)):
                        log.info("No controller: %s", complaint)
                if self.connected:
                    self.connected, pause = False, 0.05
            await asyncio.sleep(pause)
            pause = min(pause * 1.1, self._silence_limit / 12)

    def leave(self) -> None:
        """Take no more tasks. `dismissed` is set once all that it has is handed in."""
        self._leaving = True
        self._report(messages.Draining(), b"")
        self._leave_if_done()

    async def _converse(self, address: Address, secret: bytes) -> None:
        async with wire.dial(address, "replica", secret) as connection:
            channel: wire.Channel[messages.ToReplica]
            channel = wire.Channel(connection, messages.ToReplica, self._silence_limit)
            self._incarnation, self.connected = address.incarnation, True
            self._controller_host = channel.addresses[1]
            log.info("Connected to incarnation %d", address.incarnation)
            self._outgoing = self._backlog()
            chores = [asyncio.create_task(channel.keep_alive(self._silence_limit))]
            try:
                await channel.send(self._hello())
                # The welcome says which outcomes are still wanted, so they wait for it.
                self._obey((await channel.receive())[0])
                chores.append(asyncio.create_task(self._send(channel, self._outgoing)))
                chores.append(asyncio.create_task(self._listen(channel)))
                done, _ = await asyncio.wait(chores[1:], return_when="FIRST_EXCEPTION")
                for chore in done:
                    chore.result()
            finally:
                self._outgoing = None
                for chore in chores:
                    chore.cancel()

    async def _listen(self, channel: wire.Channel[messages.ToReplica]) -> None:
        while True:
            self._obey((await channel.receive())[0])

    def _hello(self) -> messages.Hello:
        return messages.Hello(
            index=self._index,
            job_id=self._job_id,
            host=socket.gethostname(),
            pid=os.getpid(),
            boot=self.runner.boot,
            held=self.runner.held,
            loading=self.runner.loading,
            claims=dict(self._claims),
            device=self.runner.device,
            width=self._width,
            protocol=messages.PROTOCOL,
        )

    def _backlog(self) -> "asyncio.Queue[Outgoing]":
        queue: asyncio.Queue[Outgoing] = asyncio.Queue()
        if self._leaving:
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

    def _obey(self, message: messages.ToReplica) -> None:
        match message:
            case messages.Welcome(tasks):
                self.runner.keep_only(tasks)
                self._forget(*(self._claims.keys() - set(tasks)))
            case messages.LoadWeights() | messages.ReceiveBroadcast() | messages.Sleep():
                self.runner.obey(message, self._controller_host)
            case messages.RunTask(task, version):
                self.runner.run(task)
                if task in self.runner.attempts:
                    self._claims[task] = version
            case messages.Ack(task) if task in self._outcomes:
                self._forget(task)
            case messages.Drain():
                self.leave()
            case messages.Dismiss():
                self.dismissed.set()
            case messages.CallFunction():
                answering = asyncio.create_task(self._answer(message))
                self._calls.add(answering)
                answering.add_done_callback(self._calls.discard)

    async def _answer(self, call: messages.CallFunction) -> None:
        try:
            value = await self.runner.call(call.function, call.kwargs)
            value = msgspec.msgpack.decode(msgspec.msgpack.encode(value))
            self._report(messages.CallResult(call.call, value), b"")
        except Exception as error:
            self._report(messages.CallResult(call.call, error=describe_error(error)), b"")

    def _report(self, message: messages.FromReplica, data: bytes) -> None:
        if isinstance(message, messages.Outcome):
            self._outcomes[message.task] = message, data
        elif isinstance(message, messages.ActorCrashed):
            self._forget(*(self._claims.keys() - self._outcomes.keys()))
        if self._outgoing:
            self._outgoing.put_nowait((message, data))

    def _forget(self, *tasks: Task) -> None:
        for task in tasks:
            self._claims.pop(task, None)
            self._outcomes.pop(task, None)
        self._leave_if_done()

    def _leave_if_done(self) -> None:
        if self._leaving and not self._claims:
            self.dismissed.set()


def ping(actor: Actor | None) -> bool:
    """The least that can be called on a replica."""
    return True
