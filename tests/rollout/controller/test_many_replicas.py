"""A real controller's process under the benchmark's simulated replicas. Nothing here is timed."""

import random
import resource

import pytest

from benchmarks.speed.simulated import new_run, replicas, trainer_of
from hpc_rl.rollout.protocol.wire import CHUNK_BYTES
from hpc_rl.rundir.audit import audit_run
from hpc_rl.rundir.journal.records import IssuedTask
from hpc_rl.rundir.journal.segments import history

SIZES = [1, 8192, CHUNK_BYTES, CHUNK_BYTES + 1, 3 * CHUNK_BYTES]


def data_of(task):
    return random.Random(task).randbytes(SIZES[task % len(SIZES)])


class Varied:
    def make(self, task, hand_in):
        hand_in(data_of(task.id))

    def load(self, done):
        done()


@pytest.fixture
def few_files():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_more_replicas_than_a_process_has_files_all_deliver_every_byte(tmp_path, few_files):
    run, received = new_run(tmp_path, "trainer.batch_size=150", "rollout.max_staleness=0"), []
    with trainer_of(run) as trainer, replicas(trainer, 150, Varied):
        for _ in range(2):
            trainer.train(received.extend)
    assert received == [data_of(task) for task in range(300)]
    assert (
        len({each.replica for each in history(run.journal) if isinstance(each, IssuedTask)}) == 150
    )
    assert audit_run(run).ok
