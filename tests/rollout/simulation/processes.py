"""The real controller and the real worker, with a pretend trainer and a pretend engine."""

import asyncio
from contextlib import suppress

import msgspec
import numpy as np
import xxhash

from hpc_rl.fs.checksums import Damaged
from hpc_rl.rollout.actor import Group, SavedWork
from hpc_rl.rollout.protocol import requests, wire
from hpc_rl.rollout.replica.worker import Worker
from hpc_rl.rundir import heartbeat
from hpc_rl.rundir.journal.records import Checkpointed, LogprobProbe
from hpc_rl.stats import Count, Mean
from hpc_rl.weights.broadcast.group_spec import BroadcastFailed, StoreAddress
from hpc_rl.weights.disk import delta, version_folders
from tests.rollout.controller.building import incarnation_of
from tests.rollout.simulation.event_loop import Process
from tests.rundir.builders import read

checksum_of = xxhash.xxh3_128_hexdigest


class Made(msgspec.Struct, frozen=True):
    """A group's data: what the engine knows of it, whatever the controller believes."""

    task: int
    item: int
    version: int
    serial: int


class VersionsSeen:
    """A rollout's progress."""

    def __init__(self, process, task, saved):
        owner, seen = msgspec.json.decode(saved) if saved else (task.id, [])
        assert owner == task.id
        self.seen = set(seen)
        self._process = process
        self._task = task

    @property
    def size(self):
        return len(self.seen)

    def save(self, moment):
        assert self._process.unverified is None, "tokens of unchecked weights are saved"
        if moment == "timed out" or not self.seen:
            return SavedWork(b"", 0)
        data = msgspec.json.encode((self._task.id, self.seen))
        return SavedWork(data, min(self.seen), is_single_use=self._task.id % 4 == 3)


class Engine:
    """Weights are a text that begins with their version. `air` has what was broadcast, by group."""

    device = "cpu"

    def __init__(self, process, serials, air):
        self._process = process
        self._serials = serials
        self._air = air
        self._held = self._received = None
        self._whole = asyncio.Event()
        # The versions that each running rollout has seen.
        self._seen = []

    async def start(self):
        self._process.awake, self._process.unverified = True, None

    async def load(self, folder, version):
        self._process.awake = True
        await self._process.turn("loading")
        self._serve((folder / "weights").read_bytes(), version)

    async def join_group(self, member):
        await self._process.turn("broadcast")

    async def receive(self, member, version):
        self._whole.clear()
        self._received = None
        await self._process.turn("broadcast")
        if (member.group_spec.name, version) not in self._air:
            raise BroadcastFailed("nothing came")
        self._received = self._air[member.group_spec.name, version]

    async def commit(self, weights):
        if version_folders.seal_of({"weights": checksum_of(self._received)}) != weights.seal:
            raise Damaged("other weights came")
        self._serve(self._received, weights.version)

    async def renumber(self, version):
        assert version == self._held

    async def verify(self, weights):
        self._process.unverified = []
        await self._process.turn("probe")
        self._process.unverified = None

    async def sleep(self):
        self._process.awake, self._held = False, None

    def queued_seconds(self, task):
        return 0.0

    def take_pause_seconds(self):
        return 0.0

    def _serve(self, weights, version):
        self._held = int(weights.split()[0])
        assert self._held == version
        self._whole.set()
        for seen in self._seen:
            seen.add(version)

    def progress_of(self, task, saved):
        return VersionsSeen(self._process, task, saved) if task.eval_step is None else None

    async def run(self, task, progress=None):
        self._seen.append(seen := progress.seen if progress else set())
        seen.add(self._held)
        await self._process.turn("rollout")
        await self._whole.wait()
        if task.eval_step is None:
            made = Made(task.id, task.item, min(seen), next(self._serials))
            if self._process.unverified is not None:
                self._process.unverified.append(made)
            return Group(msgspec.json.encode(made), min(seen))
        stats = {"reward": Mean(float(seen == {task.eval_step})), "count": Count(1)}
        return Group(b"", min(seen), stats=stats)

    async def close(self):
        self._process.awake = False


class ReplicaProcess(Process):
    def __init__(self, run, index, serials, air):
        super().__init__()
        self.index = index
        self.awake = False
        # The groups that were made while new weights awaited their check.
        self.unverified = None
        self.worker = Worker(
            run, run.state.read().job, index, "", lambda: Engine(self, serials, air)
        )
        self.spawn(self.worker.supervisor.supervise())
        self.spawn(self.worker.stay_connected())

    @property
    def exited(self):
        return self.worker.finished.is_set()

    def events(self):
        supervisor = self.worker.supervisor
        at_work = (
            self.worker.connected
            and not supervisor.loading
            and (supervisor.held or supervisor.device)
        )
        return super().events() + ([] if at_work or self.stalled else [self._tick])

    def _tick(self):
        self.now += 7


class TrainerProcess(Process):
    """Asks what the training loop asks, in its order. `on_batch` sees what it trains on."""

    def __init__(self, run, on_batch, bit_equal, air):
        super().__init__()
        self.parts = parts = incarnation_of(run)
        self.service, self.journal = parts.trainer, parts.recorder.journal
        self.pool, self.dispatcher = parts.controller.pool, parts.controller.dispatcher
        self.incarnation = self.journal.incarnation
        self.exited = False
        self._run = run
        self._on_batch = on_batch
        self._noise = 0 if bit_equal else self.incarnation
        self._replay_until = self.journal.ledger.batched
        self._step = 0
        self._air = air
        self._form = run.state.read().job.weights.via.replace("disk", "whole")
        self._copy = np.zeros(64, np.uint8)
        self._publishing = self._saving = None
        address = heartbeat.Address(self.incarnation, "", [], 0)
        record = heartbeat.Heartbeat(
            address=address, beat=0, job_id="", trainer=heartbeat.HostProcess("", 0), activity=""
        )
        run.heartbeat.publish(self.incarnation, 0, record)
        self.spawn(self.dispatcher.run())
        self.spawn(parts.evaluations.report_finished(self.pool, self.dispatcher))
        self.spawn(self._train())

    async def accept(self, end):
        with suppress(wire.Disconnected):
            await self.dispatcher.serve_replica(end)
        end.close()

    def kill(self):
        super().kill()
        self.parts.recorder.close()

    async def _train(self):
        await self._restore()
        await self._publish()
        await self._end_step(None)
        while not self.end:
            reply = await self._ask(requests.GetBatch(self._step + 1, None))
            if isinstance(reply, list):
                self._step += 1
                data = [read(self.journal, group.data) for group in reply]
                self._on_batch(self._step, [msgspec.json.decode(d, type=Made) for d in data])
                self.spawn(self.service.likely_batch(self._step + 1))
                await self._publish()
                await self._end_step({"reward": self._step})
            else:
                await self._handle(reply)
        self.exited = True

    async def _end_step(self, metrics):
        plan = await self._ask(requests.ReportStep(self._step, metrics))
        await self._save(plan.checkpoint)
        while plan.is_last and not self.end:
            await self._handle(await self._ask(requests.Finish(self._step)))

    async def _handle(self, result):
        await self._save(result.checkpoint)
        if result.end and self._saving:
            await self._saving
        self.end = result.end
        if result.republish:
            await self._publish(again=True)

    async def _restore(self):
        checkpoint = next(reversed(self.journal.ledger.checkpoints), None)
        if checkpoint:
            self._step = int((self._run.checkpoints / checkpoint.folder / "step").read_text())
        await self._ask(requests.Restored(checkpoint, {}))

    async def _publish(self, again=False):
        if self._step >= self._replay_until and await self._publish_as(self._form, again):
            await self._publish_as("whole", again=True)

    async def _publish_as(self, form, again):
        if self._publishing:
            await self._publishing
        layout = f"layout-{self.incarnation}"
        (self._run.weights / layout).write_text('[[["weights", "uint8", [64]]]]')
        store_address = StoreAddress(self.incarnation, "cpu", layout)
        target = await self._ask(
            requests.BeginPublish(self._step, form, again, store_address=store_address)
        )
        weights = f"{self._step} {self._noise}".ljust(64).encode()
        if target.group_spec:
            self._air[target.group_spec.name, self._step] = weights
        self.spawn(self._deliver(target, self._step, weights))
        self._publishing = self._mains[-1]
        return target.also_whole

    async def _deliver(self, target, version, weights):
        await self.turn("disk")
        folder, changes = self._run.weights / target.folder, delta.Changes(self._copy)
        changes.update(slice(0, 64), np.frombuffer(weights, np.uint8))
        # A successor has cleared it away, if this trainer was replaced.
        self.journal.check_current()
        if target.form == "delta":
            (folder / "weights.delta").write_bytes(changes.encode(0))
        elif target.form == "whole":
            (folder / "weights").write_bytes(weights)
        deltas = ["weights"] if target.form == "delta" else []
        size = 1 if deltas else 3
        probe = LogprobProbe((), "")
        await self._ask(
            requests.SharePublished(version, {"weights": checksum_of(weights)}, deltas, size, probe)
        )

    async def _seal(self, checkpoint):
        await self.turn("disk")
        await self._ask(requests.ShareSaved(checkpoint))

    async def _save(self, name):
        if name:
            if self._saving:
                await self._saving
            (self._run.checkpoints / f".{name}" / "step").write_text(str(self._step))
            self.spawn(self._seal(Checkpointed(self._step, name, 0)))
            self._saving = self._mains[-1]

    async def _ask(self, request):
        await self.turn("training")
        return await self.service.handle(request)
