"""A run keeps its promises through any order of events and faults, and can always be finished.

HPC_RL_TEST_EXAMPLES=5000 searches for longer, and at random.
"""

import asyncio
import itertools
import os
import random
import shutil
import tempfile
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    rule,
    run_state_machine_as_test,
)

from hpc_rl.errors import RunError
from hpc_rl.rollout.actor import ActorBroken, RolloutRejected
from hpc_rl.rollout.protocol import wire
from hpc_rl.rollout.replica import actor_supervisor, weight_loader
from hpc_rl.rundir.audit import audit_run
from hpc_rl.rundir.journal import group_files, writer
from hpc_rl.rundir.state import Ending
from hpc_rl.spec.job import CheckpointSettings, EvalSettings, WeightsSettings
from hpc_rl.spec.sections.cluster import ClusterSettings
from hpc_rl.spec.sections.rollout import RolloutSettings
from hpc_rl.spec.sections.trainer import TrainerSettings
from hpc_rl.weights.broadcast.group_spec import BroadcastFailed
from tests.rollout.simulation.event_loop import connect
from tests.rollout.simulation.processes import Engine, ReplicaProcess, TrainerProcess
from tests.rollout.simulation.promises import Witness
from tests.rundir.builders import make_run

EXAMPLES = int(os.environ.get("HPC_RL_TEST_EXAMPLES", "0"))
KINDS = ["disk", "network", "sending", "loading", "rollout", "training", "broadcast", "probe"]
# How many events follow a fault.
then = st.sampled_from([0, 3, 10, 30, 60])


async def unreachable(engine, member):
    raise BroadcastFailed("on purpose")


class Run(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.replicas, self.frozen, self.trainer = [], [], None
        self.serials = itertools.count()
        self.patches = pytest.MonkeyPatch()
        self.patches.setattr(wire, "dial", self.dial)
        self.patches.setattr(writer, "LEDGER_SEGMENT_BYTES", 400)
        self.patches.setattr(group_files, "SEGMENT_BYTES", 100)
        self.patches.setattr(os, "fsync", lambda descriptor: None)
        clock = SimpleNamespace(monotonic=lambda: asyncio.get_running_loop().time())
        self.patches.setattr(actor_supervisor, "time", clock)
        self.patches.setattr(weight_loader, "time", clock)
        self.air = {}
        self.healthy = False

    @initialize(
        seed=st.integers(0, 2**16),
        size=st.integers(1, 3),
        staleness=st.integers(0, 3),
        concurrent=st.sampled_from([None, 1, 2, 20]),
        replicas=st.integers(1, 3),
        evaluate=st.integers(0, 3),
        save=st.integers(0, 3),
        keep=st.integers(1, 2),
        export=st.sampled_from([0, 2]),
        way=st.sampled_from(["disk", "delta", "broadcast", "broadcast", "colocated"]),
    )
    def begin(
        self,
        seed,
        size,
        staleness,
        concurrent,
        replicas,
        evaluate,
        save,
        keep,
        export,
        way,
        goal=None,
    ):
        self.colocated = way == "colocated"
        self.random = random.Random(seed)
        self.run = make_run(
            self.folder,
            steps=7,
            items=5,
            eval_items=2,
            rollout=RolloutSettings(
                max_staleness=staleness, max_concurrent=concurrent, retries=1, restarts=-1
            ),
            trainer=TrainerSettings(batch_size=size, stop_at_reward=goal),
            weights=WeightsSettings(
                via=way.replace("colocated", "delta"), scratch=str(self.folder / "node")
            ),
            cluster=ClusterSettings(
                executor="local", layout="colocated" if way == "colocated" else "array"
            ),
            eval=EvalSettings(every=evaluate),
            checkpoint=CheckpointSettings(
                every=save, keep=keep, keep_best=1, keep_rollouts=0, export_every=export
            ),
        )
        self.witness = Witness(self.run)
        self.start_trainer()
        for index in range(replicas):
            self.replica_starts(index, 0)
        self.go_on(40)

    @rule(events=then)
    def go_on(self, events):
        self.healthy = False
        for process in self.processes():
            self.settle(process)
        for _ in range(events):
            self.one_event()
        self.healthy = True

    @rule(kind=st.sampled_from(KINDS), events=then)
    def something_lags_or_catches_up(self, kind, events):
        self.random.choice(self.processes()).stalled ^= {kind}
        self.go_on(events)

    @rule(index=st.integers(0, 2), events=then)
    def replica_starts(self, index, events):
        """Perhaps beside one of the same index that was taken for dead."""
        self.replicas.append(ReplicaProcess(self.run, index, self.serials, self.air))
        self.go_on(events)

    @rule(replaced=st.booleans(), events=then)
    def replica_dies(self, replaced, events):
        for replica in self.one_of(self.replicas):
            self.end(replica)
            if replaced:
                self.replica_starts(replica.index, 0)
        self.go_on(events)

    @rule(events=then)
    def replica_gets_notice(self, events):
        for replica in self.one_of(self.replicas):
            replica.worker.drain()
        self.go_on(events)

    @rule(events=then)
    def replicas_save_their_progress(self, events):
        for replica in self.replicas:
            replica.worker.supervisor.save_progress()
        self.go_on(events)

    @rule(events=then)
    def replica_hands_back_its_tasks(self, events):
        for replica in self.one_of(self.replicas):
            replica.worker.drain()
            replica.worker.supervisor.hand_back()
        self.go_on(events)

    @rule(error=st.sampled_from([RolloutRejected, ValueError, ActorBroken]), events=then)
    def rollout_raises(self, error, events):
        for rollout in self.one_of([f for each in self.replicas for f in each.waits("rollout")]):
            rollout.set_exception(error("on purpose"))
        self.go_on(events)

    @rule(events=then)
    def broadcast_fails(self, events):
        for replica in self.replicas:
            for waiting in replica.waits("broadcast"):
                waiting.set_exception(BroadcastFailed("on purpose"))
        self.go_on(events)

    @rule(events=then)
    def no_broadcast_ever_arrives_again(self, events):
        self.patches.setattr(Engine, "join_group", unreachable)
        self.go_on(events)

    @rule(events=then)
    def probe_fails(self, events):
        for replica in self.replicas:
            for waiting in replica.waits("probe"):
                for rollout in replica.waits("rollout"):
                    replica.finish(rollout)
                replica.settle()
                self.witness.tainted.update(replica.unverified)
                waiting.set_exception(ActorBroken("on purpose"))
        self.go_on(events)

    @rule(events=then)
    def published_file_is_damaged(self, events):
        """Not the last version's: nobody need read that before it becomes `final/`."""
        for file in self.one_of(sorted(self.run.weights.glob("version-0000000[0-6]*/weights*"))):
            content = file.read_bytes()
            file.unlink()
            file.write_bytes(content[:-1] + b"!")
        self.go_on(events)

    @rule(events=then)
    def connection_breaks(self, events):
        for end in self.one_of(self.open_ends()):
            end.cut()
        self.go_on(events)

    @rule(events=then)
    def late_duplicate_arrives(self, events):
        for end in self.one_of(self.open_ends()):
            for frame in self.one_of(list(self.witness.acknowledged.values())):
                end.repeat(frame)
        self.go_on(events)

    @rule(events=then)
    def absent_replicas_are_given_up(self, events):
        self.release_absent()
        self.go_on(events)

    @rule(events=then)
    def trainer_gets_notice(self, events):
        self.trainer.service.ask_to_stop("notice")
        self.go_on(events)

    @rule(torn=st.booleans(), events=then)
    def trainer_is_killed(self, torn, events):
        if torn:
            self.tear_a_write()
        self.end(self.trainer)
        self.go_on(events)

    @rule(events=then)
    def trainer_freezes_and_is_replaced(self, events):
        self.frozen.append(self.trainer)
        self.start_trainer()
        for end in self.frozen[-1].ends:
            if self.random.random() < 0.7:
                end.cut()
        self.go_on(events)

    @rule(events=then)
    def replaced_trainer_wakes(self, events):
        for woken in self.one_of(self.frozen):
            for _ in range(20):
                for event in self.one_of(woken.events() if woken in self.frozen else []):
                    event()
                    self.settle(woken)
        self.go_on(events)

    def teardown(self):
        try:
            if self.healthy:
                self.finish_without_faults()
        finally:
            for process in filter(None, [*self.processes(), *self.frozen]):
                process.kill()
            self.patches.undo()
            shutil.rmtree(self.folder)

    def finish_without_faults(self):
        assert audit_run(self.run).problems == []
        while self.frozen:
            self.end(self.frozen[0])
        for process in self.processes():
            process.stalled.clear()
        for count in itertools.count():
            if self.trainer.end == "completed":
                break
            assert count < 5000, f"stuck {self.trainer.service.activity}"
            if not self.replicas:
                self.replica_starts(0, 0)
            if not self.one_event():
                assert self.release_absent(), f"deadlock {self.trainer.service.activity}"
        self.run.end(Ending("completed", ""))
        self.witness.check_completed()
        assert audit_run(self.run).problems == []

    def one_event(self):
        events = [(process, event) for process in self.processes() for event in process.events()]
        for process, event in self.one_of(events):
            event()
            self.settle(process)
            # A replica's event may be to dial.
            self.settle(self.trainer)
        return bool(events)

    def settle(self, process):
        try:
            process.settle()
        except writer.Superseded:
            assert process in self.frozen
            self.end(process)
        except RunError as error:
            # Too many rollouts have raised. A person resumes the run.
            if "on purpose" not in str(error):
                raise
            self.end(process)
        else:
            if process.exited and process.end != "completed":
                self.end(process)

    def end(self, process):
        process.kill()
        if process is self.trainer:
            self.start_trainer()
        else:
            (self.frozen if process in self.frozen else self.replicas).remove(process)

    def start_trainer(self):
        self.trainer = None
        self.trainer = TrainerProcess(
            self.run, self.witness.see_batch, self.random.random() < 0.5, self.air
        )
        turns = self.trainer.service._gpus
        turns.give_to_trainer = partial(self.give_gpus_to, self.trainer, turns.give_to_trainer)
        self.trainer.settle()

    async def give_gpus_to(self, trainer, give):
        await give()
        known = {replica.boot for replica in trainer.pool.replicas.values()}
        linked = [r for r in self.replicas if any(not end.closed for end in r.ends)]
        if self.colocated and trainer is self.trainer:
            assert not any(r.awake for r in linked if r.worker.supervisor.boot in known)

    def release_absent(self):
        self.trainer.pool.requeue_absent()
        released = self.trainer.journal.has_pending()
        self.trainer.dispatcher.wake()
        self.settle(self.trainer)
        return released

    def tear_a_write(self):
        """The write that is under way gets only so far."""
        before = {path: path.stat().st_size for path in self.run.journal.glob("*/*.ledger")}
        results = {path: path.stat().st_size for path in (self.run.metrics, self.run.evaluations)}
        for write in self.trainer.waits("disk"):
            self.trainer.finish(write)
        sizes = {path: path.stat().st_size for path in self.run.journal.glob("*/*.ledger")}
        if grown := sorted(path for path in sizes if sizes[path] != before.get(path)):
            torn = self.random.choice(grown)
            os.truncate(torn, self.random.randint(before.get(torn, 0), sizes[torn]))
            for later in grown[grown.index(torn) + 1 :]:
                later.unlink()
            # They are written after the journal.
            for path, size in results.items():
                os.truncate(path, size)

    @asynccontextmanager
    async def dial(self, address, route, secret):
        trainer, handed_in = self.trainer, {}
        if address.incarnation != trainer.incarnation:
            raise wire.Disconnected("no answer")

        def overhear(frame):
            self.witness.overhear(handed_in, trainer is self.trainer, frame)

        ours, theirs = connect(asyncio.get_running_loop(), trainer, overhear)
        trainer.spawn(trainer.accept(theirs))
        try:
            yield ours
        finally:
            ours.close()

    def processes(self):
        return [self.trainer, *self.replicas]

    def open_ends(self):
        return [end for replica in self.replicas for end in replica.ends if not end.closed]

    def one_of(self, things):
        return [self.random.choice(things)] if things else []


@pytest.mark.timeout(0 if EXAMPLES else 300)
def test_no_order_of_faults_loses_repeats_or_outdates_a_group_or_blocks_the_run():
    search = settings(
        max_examples=EXAMPLES or 80,
        derandomize=not EXAMPLES,
        stateful_step_count=25,
        deadline=None,
        database=None,
        # Any change to an example reorders all its later events, so shrinking gets nowhere.
        phases=[Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Run, settings=search)
