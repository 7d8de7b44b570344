"""Corners that a random order of faults seldom reaches."""

import random

import pytest

from hpc_rl.errors import RunError
from hpc_rl.rollout.admission import AdmissionWindow
from hpc_rl.rollout.controller.replica_pool import Replica, least_loaded
from hpc_rl.rollout.controller.training.task_scheduler import TaskScheduler
from hpc_rl.rollout.data_order import DataOrder
from hpc_rl.rollout.protocol import messages
from hpc_rl.rundir.journal import records
from hpc_rl.rundir.journal.records import Task, Weights
from hpc_rl.rundir.journal.writer import Journal

OLD, NEW = Weights(0, "old", "0"), Weights(1, "new", "1")
TASK = Task(0, 0)


@pytest.fixture
def journal(tmp_path):
    journal = Journal(tmp_path)
    yield journal
    journal.close()


@pytest.fixture
def dispatcher(journal):
    window = AdmissionWindow(batch_size=1, max_staleness=1, max_concurrent=1, steps=9)
    dispatcher = TaskScheduler(journal, window, DataOrder(None, 0), 1, lambda *_, **__: None)
    dispatcher.publish(OLD)
    dispatcher.publish(NEW)
    return dispatcher


def join(dispatcher, held=NEW, claims=()):
    return dispatcher.join(messages.Hello(0, "", "", 0, "boot", held, claims=dict(claims)))


def orders(dispatcher):
    dispatcher.advance()
    outbox, dispatcher.outbox = dispatcher.outbox, []
    return [
        message
        for _, message in outbox
        if isinstance(message, messages.RunTask | messages.LoadWeights)
    ]


@pytest.mark.parametrize(("claimed", "again"), [(1, []), (0, [messages.RunTask(TASK, 1)])])
def test_a_claim_stands_only_for_the_version_that_the_task_was_last_given(
    dispatcher, claimed, again
):
    join(dispatcher)
    assert orders(dispatcher) == [messages.RunTask(TASK, 1)]
    join(dispatcher, claims={TASK: claimed})
    assert orders(dispatcher) == again


def test_a_replica_goes_back_for_an_evaluation_only_with_no_task_running(journal, dispatcher):
    replica = join(dispatcher)
    orders(dispatcher)
    journal.append(records.EvaluationOpened(OLD, 1))
    assert orders(dispatcher) == []
    dispatcher.receive(replica, messages.TaskDone(TASK, 1), b"")
    assert orders(dispatcher) == [messages.LoadWeights(OLD, "boot")]


def test_weights_with_the_right_number_and_another_checksum_get_no_task(dispatcher):
    join(dispatcher, held=Weights(1, "before the replay", "2"))
    assert orders(dispatcher) == [messages.LoadWeights(NEW, "boot")]


def test_a_task_is_tried_again_then_rejected_and_the_next_takes_its_place(dispatcher):
    replica = join(dispatcher)
    for _ in range(2):
        assert orders(dispatcher) == [messages.RunTask(TASK, 1)]
        dispatcher.receive(replica, messages.TaskFailed(TASK, "timed out"), b"")
    assert orders(dispatcher) == [messages.RunTask(Task(1, 0), 1)]


def test_a_group_from_older_weights_than_were_given_fails_the_run(dispatcher):
    replica = join(dispatcher)
    orders(dispatcher)
    with pytest.raises(RunError, match="older"):
        dispatcher.receive(replica, messages.TaskDone(TASK, 0), b"")


def test_a_replica_that_works_on_one_task_at_a_time_leaves_the_rest_to_whoever_is_free(journal):
    window = AdmissionWindow(batch_size=4, max_staleness=1, max_concurrent=8, steps=9)
    dispatcher = TaskScheduler(journal, window, DataOrder(None, 0), 1, lambda *_, **__: None)
    dispatcher.publish(NEW)
    slow, quick = (dispatcher.join(messages.Hello(n, "", "", 0, "", NEW, width=1)) for n in (0, 1))
    for task in range(1, 4):
        dispatcher.advance()
        assert (slow.training, quick.training) == ({TASK}, {Task(task, 0)})
        dispatcher.receive(quick, messages.TaskDone(Task(task, 0), 1), b"")


def test_turns_are_those_of_a_search_for_the_least_loaded():
    chance = random.Random(0)
    replicas = [Replica(messages.Hello(n, "", "", 0, ""), "", NEW, None, None) for n in range(20)]
    for replica in replicas:
        replica.training = set(range(-chance.randrange(5), 0))

    def takes(replica):
        return replica.load < 2 + replica.index % 4

    for turn, replica in enumerate(least_loaded(replicas, takes), 1):
        assert replica is min(filter(takes, replicas), key=lambda r: (r.load, r.turn, r.index))
        replica.training.add(turn)
        replica.turn = turn
    assert not any(map(takes, replicas))
