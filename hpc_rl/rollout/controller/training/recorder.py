"""How a run's controller writes its journal, metrics and events."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

from hpc_rl.errors import RunError
from hpc_rl.fs.lines import Line
from hpc_rl.rollout.controller.dispatcher import ReplicaChannel, ReplicaHead
from hpc_rl.rollout.controller.replica_pool import same_weights
from hpc_rl.rollout.protocol.messages import TaskProgress
from hpc_rl.rundir.journal.group_files import GroupReader
from hpc_rl.rundir.journal.records import Evaluated, Extent, Published, Trained, Weights
from hpc_rl.rundir.journal.writer import Journal
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.metrics import MetricsWriter

log = logging.getLogger(__name__)


class JournalRecorder:
    """The `Recorder` of a run. Making it claims the next incarnation and reads the journal."""

    def __init__(self, run: RunDir, max_staleness: int) -> None:
        self.journal = Journal(run.journal)
        self.incarnation = self.journal.incarnation
        self.check_current = self.journal.check_current
        self._metrics = MetricsWriter(run, self.journal.ledger)
        self._max_staleness = max_staleness
        self._results: list[Trained | Evaluated] = []
        self._events: list[Line] = []
        self._writing = asyncio.Lock()
        self._seconds = 0.0

    def event(self, name: str, **details: Any) -> None:
        log.info("%s %s", name, details)
        self._events.append({"time": time.time(), "event": name, **details})

    def record_result(self, record: Trained | Evaluated) -> None:
        """It goes to the journal first, and then to metrics.jsonl or eval.jsonl."""
        self.journal.append(record)
        self._results.append(record)

    def record_published(self, weights: Weights, *, again: bool) -> None:
        if not again and (earlier := self.journal.ledger.weights.get(weights.version)):
            identical = same_weights(earlier, weights)
            self.event("republished", version=weights.version, identical=identical)
        self.journal.append(Published(weights, weights.version - self._max_staleness))

    async def receive_group(self, channel: ReplicaChannel, head: ReplicaHead) -> Extent:
        """It goes to the journal's files as it arrives, and is never held whole."""

        async def store(chunk: bytes) -> None:
            if chunk:
                await self._timed(partial(writer.add, chunk))

        is_progress = isinstance(head.message, TaskProgress)
        files = self.journal.partials if is_progress else self.journal.groups
        with files.room_for(head.size) as writer:
            await channel.read_chunks(head, store)
        return writer.extent

    async def read_progress(self, extent: Extent) -> bytes:
        def read() -> bytes:
            with closing(GroupReader(self.journal.folder)) as reader:
                return b"".join(reader.chunks(extent, extent.size))

        try:
            return await asyncio.to_thread(read)
        except (RunError, OSError) as error:
            log.warning("A task's progress can't be read, so it begins again. %s", error)
            return b""

    def has_pending(self) -> bool:
        return bool(self._events) or self.journal.has_pending()

    async def commit(self) -> None:
        async with self._writing:
            results, self._results = self._results, []
            events, self._events = self._events, []
            commit_journal = self.journal.prepare_commit()

            def write() -> None:
                self._write_events(events)
                commit_journal()
                for record in results:
                    self._metrics.add(record)

            await self._timed(write)

    async def write_events(self) -> None:
        """For an end at which no commit may follow."""
        async with self._writing:
            events, self._events = self._events, []
            await asyncio.to_thread(self._write_events, events)

    def take_seconds(self) -> float:
        """The time spent on writing since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def close(self) -> None:
        self.journal.close()
        self._metrics.close()

    def _write_events(self, events: list[Line]) -> None:
        for event in events:
            self._metrics.events.append(event)

    async def _timed(self, write: Callable[[], None]) -> None:
        began = time.perf_counter()
        await asyncio.to_thread(write)
        self._seconds += time.perf_counter() - began
