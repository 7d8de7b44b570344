"""The controller: it connects replicas to the dispatcher, and says nothing before it is durable."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from hpc_rl.errors import RunError
from hpc_rl.fs.lines import Line
from hpc_rl.rollout.admission import AdmissionWindow
from hpc_rl.rollout.controller.controller import ReplicaChannel, ReplicaHead, Switchboard
from hpc_rl.rollout.controller.training.checkpoints import Archive
from hpc_rl.rollout.controller.training.step_checks import LogprobGapMonitor, SkippedSteps
from hpc_rl.rollout.controller.training.task_scheduler import TaskScheduler
from hpc_rl.rollout.data_order import DataOrder
from hpc_rl.rollout.schedule import takes_turns
from hpc_rl.rundir.journal.group_files import GroupWriter
from hpc_rl.rundir.journal.records import Evaluated, Extent, Trained
from hpc_rl.rundir.journal.writer import Journal
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.metrics import MetricsWriter
from hpc_rl.rundir.scores import EvaluationSize, evaluation_metrics
from hpc_rl.rundir.state import State
from hpc_rl.weights.disk.kept import has_private_weights

log = logging.getLogger(__name__)


class Controller(Switchboard[bytes | Extent]):
    """Making it reads and writes the run. After that, only threads touch the filesystem."""

    def __init__(self, run: RunDir, state: State, size: EvaluationSize | None = None) -> None:
        """Without `size`, an evaluation is one rollout of each task."""
        job = state.job
        self._evaluation_size = size or EvaluationSize({"": state.inputs.eval_items})
        self.journal = Journal(run.journal)
        self.ledger = self.journal.ledger
        self.results = MetricsWriter(run, self.ledger)
        self.archive = Archive(run, self.journal, job.checkpoint, private=has_private_weights(job))
        batch_size = job.trainer.batch_size
        # Where they take turns, stale rollouts would save no time.
        staleness = 0 if takes_turns(job) else job.rollout.max_staleness
        concurrent = job.rollout.max_concurrent or (staleness + 1) * batch_size
        self.dispatcher = TaskScheduler(
            self.journal,
            AdmissionWindow(batch_size, staleness, concurrent, state.steps),
            DataOrder(state.inputs.train_items, job.seed),
            job.rollout.retries,
            self.event,
        )
        self.dispatcher.evaluators = range(job.eval.replicas)
        self.dispatcher.trainers_turn = takes_turns(job)
        super().__init__(self.dispatcher, job.cluster.silence_limit)
        # Whether new training tasks are given out.
        self.training = True
        # Evaluations of which the trainer has not been told.
        self.evaluated: list[Evaluated] = []
        self.drift = LogprobGapMonitor()
        self.skips = SkippedSteps(staleness)
        self._unreported: list[Trained | Evaluated] = []
        self._unwritten_events: list[Line] = []
        self._deferred: list[Callable[[], None]] = []
        self._committing = asyncio.Lock()

    def event(self, name: str, **details: Any) -> None:
        log.info("%s %s", name, details)
        self._unwritten_events.append({"time": time.time(), "event": name, **details})
        self.stir()

    async def write_events(self) -> None:
        """For an end at which no commit may follow."""
        async with self._committing:
            events, self._unwritten_events = self._unwritten_events, []
            await asyncio.to_thread(self._write_events, events)

    def with_next_commit(self, work: Callable[[], None]) -> None:
        """Have the commit's thread do a little more, which saves a thread's turn of its own."""
        self._deferred.append(work)

    def warnings(self) -> list[str]:
        return [
            *self.dispatcher.streaks.warnings(),
            *filter(None, [self.drift.warning, self.skips.warning]),
        ]

    def report(self, record: Trained | Evaluated) -> None:
        self.journal.append(record)
        self._unreported.append(record)

    async def commit(self) -> None:
        """Make all decisions so far durable, then tell the replicas and the result files."""
        async with self._committing:
            outbox, self.dispatcher.outbox = self.dispatcher.outbox, []
            records, self._unreported = self._unreported, []
            events, self._unwritten_events = self._unwritten_events, []
            deferred, self._deferred = self._deferred, []
            commit_journal = self.journal.prepare_commit()

            def write() -> None:
                self._write_events(events)
                commit_journal()
                for record in records:
                    self.results.add(record)
                for work in deferred:
                    work()

            await self._timed(write)
            self._deliver(outbox)

    def _write_events(self, events: list[Line]) -> None:
        for event in events:
            self.results.events.append(event)

    async def _take_in(self, channel: ReplicaChannel, head: ReplicaHead) -> bytes | Extent:
        """A large group goes to the journal's files as it arrives, and is never held whole."""
        if head.is_whole:
            return head.first_chunk
        with self.journal.groups.room_for(head.size) as room:
            await channel.pour(head, partial(self._store, room))
        return room.extent

    async def _store(self, room: GroupWriter, chunk: bytes) -> None:
        if chunk:
            await self._timed(partial(room.add, chunk))

    async def _timed(self, write: Callable[[], None]) -> None:
        began = time.perf_counter()
        await asyncio.to_thread(write)
        self.journal_seconds += time.perf_counter() - began

    async def _advance(self) -> None:
        await self._close_evaluations()
        self.dispatcher.advance(training=self.training)
        if self._can_close_an_evaluation():
            self.stir()
        await self.commit()

    def _can_close_an_evaluation(self) -> bool:
        evaluations = self.ledger.evaluations
        return bool(evaluations) and not evaluations[min(evaluations)].open

    async def _close_evaluations(self) -> None:
        for step, evaluation in sorted(self.ledger.evaluations.items()):
            if evaluation.open:
                return
            if not evaluation.stats and (error := self.dispatcher.streaks.last_evaluation_error):
                raise RunError(f"Every task of the evaluation at step {step} failed:\n{error}")
            self.dispatcher.streaks.last_evaluation_error = ""
            figures = evaluation_metrics(
                evaluation.stats, self._evaluation_size, self.ledger.lowest
            )
            result = Evaluated(step, figures)
            if evaluation.weights.folder not in self.dispatcher.damaged:
                await asyncio.to_thread(self.archive.keep_if_best, evaluation.weights, result)
            self.report(result)
            self.evaluated.append(result)
