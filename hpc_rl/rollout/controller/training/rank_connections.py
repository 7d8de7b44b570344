"""The controller's connections to the trainer's ranks, which it keeps in step."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing
from typing import NamedTuple

from hpc_rl.algorithms.balance import balance_by_cost
from hpc_rl.rollout.controller.training.recorder import Controller
from hpc_rl.rollout.controller.training.trainer_service import Decision, TrainerService
from hpc_rl.rollout.protocol import requests, wire
from hpc_rl.rundir.journal.records import Extent, FinishedTask
from hpc_rl.rundir.journal.writer import Journal
from hpc_rl.rundir.state import State

RankChannel = wire.Channel[requests.Request]

# A thread reads so much of a batch in one turn.
_READ_BYTES = 2**22
_READ_GROUPS = 256


class _Dealt(NamedTuple):
    groups: list[FinishedTask]
    # Each rank's indices into them.
    shares: list[list[int]]


Answer = requests.StepPlan | requests.PublishTarget | _Dealt


class RankConnections:
    def __init__(self, controller: Controller, desk: TrainerService, state: State) -> None:
        # Set when every rank has quit, or one has died.
        self.gone = asyncio.Event()
        self.left_in_order = False
        self._controller = controller
        self._desk = desk
        self._state = state
        self._joins: dict[int, requests.Join] = {}
        self._all_joined = asyncio.Event()
        self._decisions: dict[int, asyncio.Future[Answer]] = defaultdict(asyncio.Future)
        self._unread: dict[int, int] = {}
        self._quitters = 0
        self._last_heard = time.monotonic()

    def working_for(self) -> float:
        """How long the trainer has been at work without a word."""
        since = max(self._last_heard, self._desk.waited_until)
        return 0 if self._desk.waiting else time.monotonic() - since

    async def serve(self, socket: wire.Socket) -> None:
        # A rank is silent for as long as it computes. Its progress is watched instead.
        channel: RankChannel = wire.Channel(socket, requests.Request, None)
        beating = asyncio.create_task(channel.keep_alive(self._state.job.cluster.silence_limit))
        join, _ = await channel.receive()
        try:
            if isinstance(join, requests.FromBackground):
                await self._serve_courier(channel, join)
            if not isinstance(join, requests.Join) or join.rank in self._joins:
                raise wire.Disconnected("this run has a trainer already")
            await self._serve_rank(channel, join)
        finally:
            beating.cancel()

    async def _serve_courier(self, channel: RankChannel, errand: requests.Request) -> None:
        """Until it disconnects."""
        while True:
            await self._desk.decide(errand)
            await channel.send(requests.StepPlan())
            errand, _ = await channel.receive()

    async def _serve_rank(self, channel: RankChannel, join: requests.Join) -> None:
        try:
            await channel.send(await self._brief(join))
            turn = 0
            request: requests.Request = join
            while not isinstance(request, requests.Quit):
                request, _ = await channel.receive()
                if isinstance(request, requests.FromRankZero):
                    await channel.send(await self._aside(request))
                else:
                    turn += 1
                    await self._reply(channel, join, await self._decision(turn, join, request))
        except wire.Disconnected:
            self.gone.set()
        else:
            self._quitters += 1
            if self._quitters == join.ranks:
                self.left_in_order = True
                self.gone.set()

    async def _brief(self, join: requests.Join) -> requests.JoinReply:
        self._joins[join.rank] = join
        if len(self._joins) == join.ranks:
            self._all_joined.set()
        await self._all_joined.wait()
        ledger = self._controller.ledger
        return requests.JoinReply(
            incarnation=self._controller.journal.incarnation,
            store_host=next((j.dialled for j in self._joins.values() if j.dialled), None),
            store_port=self._joins[0].store_port,
            checkpoints=ledger.checkpoints,
            batched=ledger.batched,
            sums=ledger.sums,
        )

    async def _decision(self, turn: int, join: requests.Join, request: requests.Request) -> Answer:
        future = self._decisions[turn]
        if join.rank == 0:
            self._last_heard = time.monotonic()
            future.set_result(_dealt(await self._desk.decide(request), join.ranks))
            self._last_heard = time.monotonic()
        decision = await future
        self._unread[turn] = self._unread.get(turn, join.ranks) - 1
        if not self._unread[turn]:
            del self._unread[turn], self._decisions[turn]
        return decision

    async def _reply(self, channel: RankChannel, join: requests.Join, decision: Answer) -> None:
        if not isinstance(decision, _Dealt):
            await channel.send(decision)
            return
        await self._send_groups(channel, [decision.groups[n] for n in decision.shares[join.rank]])
        await channel.send(requests.BatchEnd())

    async def _send_groups(self, channel: RankChannel, groups: list[FinishedTask]) -> None:
        extents = [group.data for group in groups]
        async with aclosing(_read_ahead(self._controller.journal, extents)) as chunks:
            for extent in extents:
                if extent.size <= wire.CHUNK_BYTES:
                    await channel.send(requests.BatchGroup(), await anext(chunks))
                else:
                    count = math.ceil(extent.size / wire.CHUNK_BYTES)
                    own = (await anext(chunks) for _ in range(count))
                    await channel.stream_from(requests.BatchGroup(), extent.size, own)

    async def _aside(self, request: requests.FromRankZero) -> requests.Reply:
        controller, dispatcher = self._controller, self._controller.dispatcher
        match request:
            case requests.CallReplicas(function, kwargs, timeout):
                return await controller.call_replicas(function, kwargs, timeout)
            case requests.WaitForReplicas(count, timeout):

                def healthy() -> list[int]:
                    makers = sorted(dispatcher.replicas.keys() - set(dispatcher.evaluators))
                    return [n for n in makers if dispatcher.holds_newest(dispatcher.replicas[n])]

                await self._desk.publishing.finish()
                await self._desk.give_the_gpus_back()
                await controller.wait_until(lambda: len(healthy()) >= count, timeout)
                untold, dispatcher.untold = dispatcher.untold, []
                return requests.ReplicaHealth(healthy(), untold, dict(dispatcher.recreated))
        verdict = await self._desk.decide(request)
        assert isinstance(verdict, requests.StepPlan)
        return verdict


async def _read_ahead(journal: Journal, extents: list[Extent]) -> AsyncGenerator[bytes, None]:
    """The groups' chunks, in order. Threads open, read and close the files."""
    turns, is_last = _turns(journal, extents), False
    try:
        while not is_last:
            chunks, is_last = await asyncio.to_thread(next, turns)
            for chunk in chunks:
                yield chunk
    except GeneratorExit:
        if not is_last:
            await asyncio.to_thread(turns.close)
        raise


def _turns(
    journal: Journal, extents: list[Extent]
) -> Generator[tuple[list[bytes], bool], None, None]:
    """What one turn has read, and whether that was all."""
    chunks: list[bytes] = []
    size = 0
    with journal.reading() as reader:
        for chunk in (c for extent in extents for c in reader.chunks(extent, wire.CHUNK_BYTES)):
            if size >= _READ_BYTES or len(chunks) == _READ_GROUPS:
                yield chunks, False
                chunks, size = [], 0
            chunks.append(chunk)
            size += len(chunk)
    yield chunks, True


def _dealt(decision: Decision, ranks: int) -> Answer:
    if isinstance(decision, list):
        return _Dealt(decision, balance_by_cost([group.cost for group in decision], ranks))
    return decision
