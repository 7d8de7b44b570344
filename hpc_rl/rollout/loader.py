"""A replica's weights: fetched or received, checked, and only then trusted."""

import asyncio
import logging
import os
import tempfile
import time
from pathlib import Path

import msgspec

from hpc_rl.cluster.resources import replica_nodes
from hpc_rl.fs.manifest import Damaged
from hpc_rl.rollout import messages
from hpc_rl.rollout.actor import Actor, ActorBroken, EngineActor
from hpc_rl.rollout.schedule import takes_turns
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.records import Weights
from hpc_rl.spec.job import Job
from hpc_rl.weights.copies import Copies
from hpc_rl.weights.disk import Unseen
from hpc_rl.weights.layout import Entry
from hpc_rl.weights.meeting import Interrupted, Seat

log = logging.getLogger(__name__)

# The publication that stands for the model with which an engine starts.
STARTING_MODEL = "start"
_MISSES_IN_A_ROW = 5


class Loader:
    """For one actor's life."""

    def __init__(self, run: RunDir, job: Job, index: int) -> None:
        self.held: Weights | None = None
        # Not from when new weights begin to serve until they have passed their check.
        self.trusted = asyncio.Event()
        self._run = run
        self._job = job
        self._index = index
        self._copies: Copies | None = None
        self._misses = 0
        self._outages = 0.0
        self._outage_began: float | None = None
        # The publication that the engine is known to have.
        self._inside: str | None = STARTING_MODEL

    async def obey(self, actor: Actor, order: messages.Order, sender: str) -> messages.Holding:
        """`sender` is the address of the controller's host."""
        try:
            if isinstance(order, messages.Load):
                return await self._load(actor, order.weights)
            assert isinstance(actor, EngineActor)
            if isinstance(order, messages.Receive):
                return await self._receive(actor, order, sender)
            await actor.sleep()
            self.held = self._inside = None
            return messages.Holding(None)
        except (Damaged, Interrupted) as error:
            fault = f"Version {order.weights.version} did not arrive whole: {error}"
        log.warning("%s", fault)
        self._misses += 1
        if self._misses == _MISSES_IN_A_ROW:
            raise ActorBroken(f"{self._misses} updates in a row have failed. {fault}")
        if takes_turns(self._job) and not self.held and isinstance(actor, EngineActor):
            await actor.sleep()
        return messages.Holding(self.held, fault=fault)

    def unserved_seconds(self) -> float:
        """For how long in all it has been between a broadcast and serving it."""
        began = self._outage_began
        return self._outages + (time.monotonic() - began if began else 0)

    def close(self) -> None:
        if self._copies:
            self._copies.close()

    async def _load(self, actor: Actor, weights: Weights) -> messages.Holding:
        engine = actor if isinstance(actor, EngineActor) else None
        if engine and weights.folder == self._inside:
            await engine.renumber(weights.version)
        elif engine and weights.form == "broadcast":
            self.trusted.clear()
            await engine.commit(weights)
        else:
            copies = self._copies = self._copies or await asyncio.to_thread(self._open_copies)
            folder = await self._fetch(copies, weights)
            self.trusted.clear()
            await actor.load(folder, weights.version)
            copies.release()
        if engine and weights.probe:
            await engine.verify(weights)
        self.held, self._inside, self._misses = weights, weights.folder, 0
        self._outages, self._outage_began = self.unserved_seconds(), None
        self.trusted.set()
        return messages.Holding(weights, pause_s=engine.take_pause() if engine else None)

    async def _receive(
        self, actor: EngineActor, order: messages.Receive, sender: str
    ) -> messages.Holding:
        buckets = await asyncio.to_thread(self._read_layout, order.venue.layout)
        timeout = self._job.weights.timeout
        seat = Seat(order.meeting, sender, order.venue.port, order.rank, timeout, buckets)
        await actor.meet(seat)
        if not buckets:
            return messages.Holding(self.held)
        self.held = self._inside = None
        self._outage_began = self._outage_began or time.monotonic()
        await actor.receive(seat, order.weights.version)
        return messages.Holding(None, received=order.weights.folder)

    async def _fetch(self, copies: Copies, weights: Weights) -> Path:
        """With patience, for filesystems where even a listing may be old."""
        deadline = time.monotonic() + self._job.cluster.silence_limit
        while True:
            try:
                return await asyncio.to_thread(copies.fetch, weights)
            except Unseen:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.5)

    def _open_copies(self) -> Copies:
        job, published, label = self._job, self._run.weights, self._run.state.read().label
        if job.rollout.servers or replica_nodes(job) > 1:
            # Other hosts open the files too.
            return Copies(published, published / f"copies-{self._index}", label, private=False)
        scratch = os.path.expanduser(os.path.expandvars(job.weights.scratch or ""))
        return Copies(
            published, Path(scratch or tempfile.gettempdir()).absolute(), label, private=True
        )

    def _read_layout(self, name: str) -> list[list[Entry]]:
        text = (self._run.weights / name).read_bytes()
        return msgspec.json.decode(text, type=list[list[Entry]])
