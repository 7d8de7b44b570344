"""Corners that a random order of faults seldom reaches."""

import asyncio
import random
from contextlib import ExitStack

import pytest

from hpc_rl.errors import RunError
from hpc_rl.rollout.controller.replica_pool import Replica, least_loaded
from hpc_rl.rollout.protocol import messages
from hpc_rl.rundir.journal.records import Task, Weights
from hpc_rl.spec.sections.cluster import ClusterSettings
from hpc_rl.spec.sections.rollout import RolloutSettings
from hpc_rl.spec.sections.trainer import TrainerSettings
from tests.rollout.controller.building import incarnation_of
from tests.rundir.builders import make_run

OLD, NEW = Weights(0, "old", "0"), Weights(1, "new", "1")
TASK = Task(0, 0)


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:

        def start(batch_size=1, max_concurrent=1, retries=1):
            run = make_run(
                tmp_path,
                steps=9,
                items=1,
                cluster=ClusterSettings(executor="local"),
                trainer=TrainerSettings(batch_size=batch_size),
                rollout=RolloutSettings(
                    max_staleness=1, max_concurrent=max_concurrent, retries=retries
                ),
            )
            parts = incarnation_of(run)
            stack.callback(parts.recorder.close)
            for weights in (OLD, NEW):
                parts.recorder.record_published(weights, again=False)
                parts.controller.pool.set_newest(weights)
            return parts

        yield start


@pytest.fixture
def pool(start):
    return start().controller.pool


def join(pool, held=NEW, claims=()):
    return pool.join(messages.Hello(0, "", "", 0, "boot", held, claims=dict(claims)))


def commands(pool):
    pool.dispatch()
    kinds = messages.RunTask | messages.LoadWeights
    return [message for _, message in pool.take_outbox() if isinstance(message, kinds)]


@pytest.mark.parametrize(("claimed", "again"), [(1, []), (0, [messages.RunTask(TASK, 1)])])
def test_a_claim_stands_only_for_the_version_that_the_task_was_last_given(pool, claimed, again):
    join(pool)
    assert commands(pool) == [messages.RunTask(TASK, 1)]
    join(pool, claims={TASK: claimed})
    assert commands(pool) == again


def test_a_replica_goes_back_for_an_evaluation_only_with_no_task_running(start):
    parts = start()
    pool = parts.controller.pool
    replica = join(pool)
    commands(pool)
    parts.evaluations.open(OLD, 1)
    assert commands(pool) == []
    pool.receive(replica, messages.TaskDone(TASK, 1), b"")
    assert commands(pool) == [messages.LoadWeights(OLD, "boot")]


def test_weights_with_the_right_number_and_another_checksum_get_no_task(pool):
    join(pool, held=Weights(1, "before the replay", "2"))
    assert commands(pool) == [messages.LoadWeights(NEW, "boot")]


def test_a_task_is_tried_again_then_rejected_and_the_next_takes_its_place(pool):
    replica = join(pool)
    for _ in range(2):
        assert commands(pool) == [messages.RunTask(TASK, 1)]
        pool.receive(replica, messages.TaskFailed(TASK, "timed out"), b"")
    assert commands(pool) == [messages.RunTask(Task(1, 0), 1)]


def test_a_group_from_older_weights_than_were_given_fails_the_run(pool):
    replica = join(pool)
    commands(pool)
    with pytest.raises(RunError, match="older"):
        pool.receive(replica, messages.TaskDone(TASK, 0), b"")


def test_a_replica_that_works_on_one_task_at_a_time_leaves_the_rest_to_whoever_is_free(start):
    pool = start(batch_size=4, max_concurrent=8).controller.pool
    slow, quick = (pool.join(messages.Hello(n, "", "", 0, "", NEW, width=1)) for n in (0, 1))
    for task in range(1, 4):
        pool.dispatch()
        assert (slow.training, quick.training) == ({TASK}, {Task(task, 0)})
        pool.receive(quick, messages.TaskDone(Task(task, 0), 1), b"")


def test_turns_are_those_of_a_search_for_the_least_loaded():
    chance = random.Random(0)
    replicas = [Replica(messages.Hello(n, "", "", 0, ""), "", NEW, None, None) for n in range(20)]
    for replica in replicas:
        replica.training = set(range(-chance.randrange(5), 0))

    def takes(replica):
        return replica.task_count < 2 + replica.index % 4

    for turn, replica in enumerate(least_loaded(replicas, takes), 1):
        assert replica is min(
            filter(takes, replicas), key=lambda r: (r.task_count, r.turn, r.index)
        )
        replica.training.add(turn)
        replica.turn = turn
    assert not any(map(takes, replicas))


def test_an_evaluation_whose_tasks_all_fail_is_not_taken_for_failing_training(start):
    parts = start(retries=0)
    pool = parts.controller.pool
    replica = join(pool)
    parts.evaluations.open(NEW, 9)
    commands(pool)
    for task in list(replica.evaluating):
        pool.receive(replica, messages.TaskFailed(task, "the judge is down"), b"")
    with pytest.raises(RunError, match="evaluation at step 1 failed:\nthe judge is down"):
        asyncio.run(parts.evaluations.report_finished(pool, parts.controller.dispatcher))
