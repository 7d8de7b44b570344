"""Where a replica loads a weight update, and verifies it."""

import asyncio
import logging
import os
import tempfile
import time
from pathlib import Path

import msgspec

from hpc_rl.cluster.resources import replica_nodes, takes_turns
from hpc_rl.fs.checksums import Damaged
from hpc_rl.rollout.actor import Actor, ActorBroken, EngineActor
from hpc_rl.rollout.protocol import messages
from hpc_rl.rundir.journal.records import Weights
from hpc_rl.rundir.layout import RunDir
from hpc_rl.spec.job import Job
from hpc_rl.weights.broadcast.group_spec import BroadcastFailed, GroupMember
from hpc_rl.weights.disk.node_cache import NodeCache
from hpc_rl.weights.disk.version_folders import NotVisible
from hpc_rl.weights.tensor_layout import TensorSpec

log = logging.getLogger(__name__)

# The publication that stands for the model with which an engine starts.
STARTING_MODEL = "start"
_MISSES_IN_A_ROW = 5


class WeightLoader:
    """Loads one actor's weights, and verifies them before any outcome is handed in.

    `NodeCache` verifies the files' checksums, and `Engine.commit` a broadcast's if the engine can.
    Then `LanguageActor.verify` compares the engine's log-probabilities with the trainer's.
    """

    def __init__(self, run: RunDir, job: Job, index: int) -> None:
        self.held: Weights | None = None
        # Cleared from when new weights begin to serve until they have passed the probe.
        self.trusted = asyncio.Event()
        self._run = run
        self._job = job
        self._index = index
        self._cache: NodeCache | None = None
        self._misses = 0
        self._outages = 0.0
        self._outage_began: float | None = None
        # The publication that the engine is known to have.
        self._in_engine: str | None = STARTING_MODEL

    async def handle(
        self, actor: Actor, command: messages.WeightsCommand, sender: str
    ) -> messages.WeightsLoaded:
        """`sender` is the address of the controller's host."""
        try:
            if isinstance(command, messages.LoadWeights):
                return await self._load(actor, command.weights)
            assert isinstance(actor, EngineActor)
            if isinstance(command, messages.ReceiveBroadcast):
                return await self._receive(actor, command, sender)
            await actor.sleep()
            self.held = self._in_engine = None
            return messages.WeightsLoaded(None)
        except (Damaged, BroadcastFailed) as error:
            reason = f"Version {command.weights.version} did not arrive whole: {error}"
        log.warning("%s", reason)
        self._misses += 1
        if self._misses == _MISSES_IN_A_ROW:
            raise ActorBroken(f"{self._misses} updates in a row have failed. {reason}")
        if takes_turns(self._job) and not self.held and isinstance(actor, EngineActor):
            await actor.sleep()
        return messages.WeightsLoaded(self.held, error=reason)

    def unserved_seconds(self) -> float:
        """The total time from the start of each broadcast until its weights were served."""
        began = self._outage_began
        return self._outages + (time.monotonic() - began if began else 0)

    def close(self) -> None:
        if self._cache:
            self._cache.close()

    async def _load(self, actor: Actor, weights: Weights) -> messages.WeightsLoaded:
        engine_actor = actor if isinstance(actor, EngineActor) else None
        is_renumbered = weights.folder == self._in_engine
        if engine_actor and is_renumbered:
            await engine_actor.renumber(weights.version)
        elif engine_actor and weights.form == "broadcast":
            self.trusted.clear()
            await engine_actor.commit(weights)
        else:
            cache = self._cache = self._cache or await asyncio.to_thread(self._open_cache)
            folder = await self._fetch(cache, weights)
            self.trusted.clear()
            await actor.load(folder, weights.version)
            cache.release()
        if engine_actor and weights.probe and not is_renumbered:
            await engine_actor.verify(weights)
        self.held, self._in_engine, self._misses = weights, weights.folder, 0
        self._outages, self._outage_began = self.unserved_seconds(), None
        self.trusted.set()
        return messages.WeightsLoaded(
            weights, pause_s=engine_actor.take_pause_seconds() if engine_actor else None
        )

    async def _receive(
        self, actor: EngineActor, command: messages.ReceiveBroadcast, sender: str
    ) -> messages.WeightsLoaded:
        buckets = await asyncio.to_thread(self._read_layout, command.store_address.layout)
        timeout = self._job.weights.timeout
        member = GroupMember(
            command.group_spec, sender, command.store_address.port, command.rank, timeout, buckets
        )
        await actor.join_group(member)
        if not buckets:
            return messages.WeightsLoaded(self.held)
        self.held = self._in_engine = None
        self._outage_began = self._outage_began or time.monotonic()
        await actor.receive(member, command.weights.version)
        return messages.WeightsLoaded(None, received=command.weights.folder)

    async def _fetch(self, cache: NodeCache, weights: Weights) -> Path:
        """It tries again for a while: on some filesystems even a listing may be old."""
        deadline = time.monotonic() + self._job.cluster.silence_limit
        while True:
            try:
                return await asyncio.to_thread(cache.fetch, weights)
            except NotVisible:
                if time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.5)

    def _open_cache(self) -> NodeCache:
        job, published, label = self._job, self._run.weights, self._run.state.read().label
        if job.rollout.servers or replica_nodes(job) > 1:
            # Other hosts open the files too.
            return NodeCache(published, published / f"copies-{self._index}", label, private=False)
        scratch = os.path.expanduser(os.path.expandvars(job.weights.scratch or ""))
        return NodeCache(
            published, Path(scratch or tempfile.gettempdir()).absolute(), label, private=True
        )

    def _read_layout(self, name: str) -> list[list[TensorSpec]]:
        text = (self._run.weights / name).read_bytes()
        return msgspec.json.decode(text, type=list[list[TensorSpec]])
