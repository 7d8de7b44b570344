"""The controller's connections to the trainer's ranks."""

import asyncio
import math
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing
from typing import NamedTuple

from hpc_rl.algorithms.balance import balance_by_cost
from hpc_rl.rollout.controller.training.trainer_service import TrainerService
from hpc_rl.rollout.protocol import requests, wire
from hpc_rl.rundir.journal.records import Extent, FinishedTask
from hpc_rl.rundir.journal.writer import Journal

RankChannel = wire.Channel[requests.Request]

# A thread reads this much of a batch in one turn.
_READ_BYTES = 2**22
_READ_GROUPS = 256


class _SharedBatch(NamedTuple):
    groups: list[FinishedTask]
    # For each data-parallel rank, its indices into them.
    shares: list[list[int]]

    def share_of(self, rank: int) -> list[Extent]:
        return [self.groups[index].data for index in self.shares[rank]]


class RankConnections:
    """Passes rank 0's requests to the `TrainerService`, and gives all ranks that one answer."""

    def __init__(self, service: TrainerService, journal: Journal, silence_limit: float) -> None:
        # Set when every rank has quit, or one has died.
        self.gone = asyncio.Event()
        self.all_quit = False
        self._service = service
        self._journal = journal
        self._silence_limit = silence_limit
        self._joins: dict[int, requests.Join] = {}
        self._all_joined = asyncio.Event()
        # By the number of the request: its answer, and how many ranks have had it.
        self._answers: dict[int, asyncio.Future[requests.Reply | _SharedBatch]]
        self._answers = defaultdict(asyncio.Future)
        self._answered: Counter[int] = Counter()
        # The step that was last prefetched, and its batch, for which all ranks wait together.
        self._ahead: tuple[int, asyncio.Task[_SharedBatch]] | None = None
        self._quitters = 0
        self._last_heard = time.monotonic()

    def silent_for(self) -> float:
        """How long the trainer has worked since its last request."""
        since = max(self._last_heard, self._service.waited_until)
        return 0 if self._service.phase == "waiting" else time.monotonic() - since

    async def serve(self, socket: wire.Socket) -> None:
        # A rank is silent for as long as it computes. Its progress is watched instead.
        channel: RankChannel = wire.Channel(socket, requests.Request, None)
        keeping_alive = asyncio.create_task(channel.keep_alive(self._silence_limit))
        request, _ = await channel.receive()
        try:
            if isinstance(request, requests.PrefetchBatch):
                await self._prefetch(channel, request)
                # Until the rank hangs up.
                request, _ = await channel.receive()
            while isinstance(request, requests.FromBackground):
                await self._answer_alone(channel, request)
                request, _ = await channel.receive()
            if not isinstance(request, requests.Join) or request.rank in self._joins:
                raise wire.Disconnected("this run has a trainer already")
            await self._serve_rank(channel, request)
        finally:
            keeping_alive.cancel()

    async def _serve_rank(self, channel: RankChannel, join: requests.Join) -> None:
        try:
            await channel.send(await self._join(join))
            number = 0
            request: requests.Request = join
            while not isinstance(request, requests.Quit):
                request, _ = await channel.receive()
                if isinstance(request, requests.FromRankZero):
                    await self._answer_alone(channel, request)
                else:
                    number += 1
                    await self._answer_together(channel, join, number, request)
        except wire.Disconnected:
            self.gone.set()
        else:
            self._quitters += 1
            if self._quitters == join.ranks:
                self.all_quit = True
                self.gone.set()

    async def _join(self, join: requests.Join) -> requests.JoinReply:
        self._joins[join.rank] = join
        if len(self._joins) == join.ranks:
            self._all_joined.set()
        await self._all_joined.wait()
        ledger = self._journal.ledger
        return requests.JoinReply(
            store_host=next((j.dialled for j in self._joins.values() if j.dialled), None),
            store_port=self._joins[0].store_port,
            checkpoints=ledger.checkpoints,
            last_step=ledger.batched,
            sums=ledger.sums,
            changes=ledger.changes,
            released=ledger.released,
        )

    async def _answer_alone(self, channel: RankChannel, request: requests.Request) -> None:
        answer = await self._service.handle(request)
        assert not isinstance(answer, list)
        await channel.send(answer)

    async def _answer_together(
        self, channel: RankChannel, join: requests.Join, number: int, request: requests.Request
    ) -> None:
        future = self._answers[number]
        if join.rank == 0:
            self._last_heard = time.monotonic()
            found = await self._service.handle(request)
            future.set_result(_share_out(found, request) if isinstance(found, list) else found)
            self._last_heard = time.monotonic()
        answer = await future
        self._answered[number] += 1
        if self._answered[number] == join.ranks:
            del self._answered[number], self._answers[number]
        if isinstance(answer, _SharedBatch):
            assert isinstance(request, requests.GetBatch)
            await self._send_share(channel, answer.share_of(request.data_rank), request.prefetched)
        else:
            await channel.send(answer)

    async def _prefetch(self, channel: RankChannel, request: requests.PrefetchBatch) -> None:
        async def likely_batch() -> _SharedBatch:
            return _share_out(await self._service.likely_batch(request.step), request)

        if not self._ahead or self._ahead[0] != request.step:
            self._ahead = request.step, asyncio.create_task(likely_batch())
        batch = await asyncio.shield(self._ahead[1])
        await self._send_share(channel, batch.share_of(request.data_rank), [])

    async def _send_share(
        self, channel: RankChannel, extents: list[Extent], prefetched: list[Extent]
    ) -> None:
        if extents != prefetched:
            await self._send_groups(channel, extents)
        await channel.send(requests.BatchEnd(extents))

    async def _send_groups(self, channel: RankChannel, extents: list[Extent]) -> None:
        async with aclosing(_read_ahead(self._journal, extents)) as chunks:
            for extent in extents:
                if extent.size <= wire.CHUNK_BYTES:
                    await channel.send(requests.BatchGroup(), await anext(chunks))
                else:
                    count = math.ceil(extent.size / wire.CHUNK_BYTES)
                    own = (await anext(chunks) for _ in range(count))
                    await channel.stream_from(requests.BatchGroup(), extent.size, own)


async def _read_ahead(journal: Journal, extents: list[Extent]) -> AsyncGenerator[bytes, None]:
    """The groups' chunks, in order. Threads open, read and close the files."""
    turns, is_last = _read_in_turns(journal, extents), False
    try:
        while not is_last:
            chunks, is_last = await asyncio.to_thread(next, turns)
            for chunk in chunks:
                yield chunk
    except GeneratorExit:
        if not is_last:
            await asyncio.to_thread(turns.close)
        raise


def _read_in_turns(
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


def _share_out(groups: list[FinishedTask], request: requests.Request) -> _SharedBatch:
    assert isinstance(request, requests.GetBatch | requests.PrefetchBatch)
    return _SharedBatch(groups, balance_by_cost([each.cost for each in groups], request.data_ranks))
