"""A RolloutController before it has replicas."""

import pytest

from hpc_rl import RolloutController
from hpc_rl.errors import BadInput, RunError


def controller_of(batch_size, **rollout):
    trainer = {"batch_size": batch_size}
    return RolloutController({"model": "a/b", "trainer": trainer, "rollout": rollout})


def test_work_is_refused_before_initialize():
    controller = controller_of(4)
    assert (controller.workers, controller.get_version()) == ([], 0)
    for work in (controller.submit, controller.rollout_batch, controller.prepare_batch):
        with pytest.raises(RunError, match="initialize"):
            work(["hello"])
    controller.destroy()
    controller.destroy()


@pytest.mark.parametrize(
    ("batch_size", "max_concurrent", "version", "capacity"),
    [(16, 32, 0, 32), (32, 64, 0, 64), (8, 100, 0, 24), (8, 20, 0, 20), (8, 1000, 5, 64)],
)
def test_capacity_is_the_lesser_of_the_two_limits(batch_size, max_concurrent, version, capacity):
    controller = controller_of(batch_size, max_staleness=2, max_concurrent=max_concurrent)
    controller.set_version(version)
    assert (controller.get_capacity(), controller.get_version()) == (capacity, version)


def test_the_limits_follow_the_batch_size_unless_set():
    plain, limited = controller_of(12), controller_of(12, max_concurrent=5)
    assert (plain.max_concurrent, plain.queue_size) == (12, 192)
    assert (limited.max_concurrent, limited.queue_size) == (5, 80)


@pytest.mark.parametrize(
    ("job", "words"),
    [
        ({"model": "a/b", "rollout": {"backend": "sglang:2d"}}, "rollout.backend"),
        ({"model": "a/b", "rolout": {}}, "rollout"),
        ({"env": {"id": "CartPole-v1"}}, "language model"),
    ],
)
def test_a_wrong_job_is_refused(job, words):
    with pytest.raises(BadInput, match=words):
        RolloutController(job)
