"""The real controller's usage records, with scripted replicas and a clock of our own."""

import asyncio
import time
from contextlib import ExitStack, closing

import pytest
from msgspec.structs import replace

from hpc_rl.cluster.reconcile import RunSnapshot
from hpc_rl.cluster.resources import GpuCounts, gpu_counts
from hpc_rl.monitor.status import status_of
from hpc_rl.rollout.protocol import messages
from hpc_rl.rundir.heartbeat import GpuTime, RecentLoad
from hpc_rl.rundir.journal.records import Weights
from hpc_rl.rundir.state import SubmitOrigin
from hpc_rl.spec.sections.cluster import ClusterSettings
from hpc_rl.spec.sections.rollout import RolloutSettings
from hpc_rl.spec.sections.trainer import TrainerSettings
from tests.monitor.tools import live_run
from tests.rollout.controller.building import incarnation_of
from tests.rundir.builders import make_state

WEIGHTS = Weights(0, "sum", "v0")
SHAPE = {
    "trainer": TrainerSettings(batch_size=1, sbatch={"nodes": "2", "gpus-per-node": "4"}),
    "rollout": RolloutSettings(backend="sglang:d2t2"),
    "cluster": ClusterSettings(executor="slurm"),
}


class Tracked:
    def __init__(self, run, now):
        self.now = now
        self.parts = incarnation_of(run)
        self.pool, self.close = self.parts.controller.pool, self.parts.recorder.close

    def join(self, boot, held=WEIGHTS):
        return self.pool.join(messages.Hello(0, "8_0", "n2", 1, boot, held))

    def spend(self, seconds, phase):
        self.parts.trainer.phase = phase
        self.now += seconds
        self.parts.usage.count(seconds, self.now)
        asyncio.run(self.parts.recorder.write_events())
        asyncio.run(self.parts.usage.publish())


@pytest.fixture
def run(tmp_path):
    return live_run(tmp_path, "waiting for the rollouts of step 1", items=9, **SHAPE)


@pytest.fixture
def begin(run):
    with ExitStack() as stack:
        yield lambda now: stack.enter_context(closing(Tracked(run, now)))


def test_gpu_time_is_used_idle_or_lost_and_outlives_a_trainer(run, begin):
    first = begin(1000)
    first.spend(10, "starting")
    first.spend(20, "waiting")
    first.join("a")
    first.spend(40, "training")
    assert run.usage.resolve().gpu_time == GpuTime(8 * 70 + 2 * 40, 8 * 20 + 2 * 40, 0)

    second = begin(first.now + 100)
    second.join("a")
    second.spend(5, "starting")
    second.join("b", held=None)
    second.spend(7, "replaying")
    usage = run.usage.resolve()
    assert usage.replicas == {"waiting": 45, "stranded": 100, "restarting": 7}
    assert usage.gpu_time.lost == 8 * (5 + 7) + 2 * (100 + 7)
    assert (usage.gpus, usage.idle_gpus) == (10, 0)


def test_status_names_what_holds_a_step_up(run, begin):
    life = begin(time.time() - 1)
    replica = life.join("a")
    life.parts.recorder.record_published(WEIGHTS, again=False)
    life.pool.set_newest(WEIGHTS)
    life.pool.dispatch()
    life.spend(0, "waiting")
    assert "No progress" not in status_of(run, RunSnapshot(run.state.read(), {})).reason

    error = "Traceback (most recent call last):\n  File mine.py\nKeyError: 'down'"
    life.pool.receive(replica, messages.TaskFailed(min(replica.training, key=str), error), b"")
    life.spend(300, "waiting")
    reason = status_of(run, RunSnapshot(run.state.read(), {})).reason
    assert "No progress for 5m. 0 group(s) are finished, of 1 a step, and 1 task(s) run" in reason
    assert "the oldest for 5m" in reason and reason.endswith("The last: KeyError: 'down'")
    assert run.usage.resolve().recent == RecentLoad(300, 0, 300, 300)


@pytest.mark.parametrize(
    ("cluster", "gpus"),
    [
        ({"layout": "het"}, GpuCounts(8, 2)),
        ({"replicas_per_node": 2, "gpu_option": "gres"}, GpuCounts(8, 2)),
        ({"layout": "colocated"}, GpuCounts(8, 0, shared=True)),
        ({"executor": "local"}, GpuCounts(8, 0, shared=True)),
    ],
)
def test_no_layout_counts_a_gpu_twice(cluster, gpus):
    state = make_state(**SHAPE | {"cluster": replace(SHAPE["cluster"], **cluster)})
    assert gpu_counts(replace(state, origin=SubmitOrigin("", "", 1, list("01234567")))) == gpus
