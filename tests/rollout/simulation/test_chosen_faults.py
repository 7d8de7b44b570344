"""Particular faults of replicas and trainers, in the simulated run."""

import json

import pytest

from hpc_rl.fs.atomic import listing
from hpc_rl.rundir.audit import audit_run
from hpc_rl.rundir.journal.segments import read_tail
from tests.rollout.simulation.test_any_fault import Run


@pytest.fixture
def begin():
    """Whatever the test did, the run must then finish with its promises kept."""
    run = Run()

    def begin(**settings):
        usual = {"seed": 0, "size": 2, "staleness": 1, "concurrent": None, "replicas": 0}
        run.begin(
            **usual | {"evaluate": 0, "save": 2, "keep": 2, "export": 0, "way": "disk"} | settings
        )
        return run

    yield begin
    run.teardown()


def add_replica(run, *stalled):
    run.replica_starts(len(run.replicas), 0)
    run.replicas[-1].stalled = set(stalled)
    return run.replicas[-1]


def until(run, condition):
    for _ in range(3000):
        if condition():
            return
        run.go_on(1)
    pytest.fail(f"It never happened: {run.trainer.service.activity}")


def test_a_replica_that_outlives_the_trainer_makes_none_of_its_groups_again(begin):
    run = begin()
    replica = add_replica(run, "rollout")
    until(run, lambda: len(replica.waits("rollout")) == 4)
    for rollout in replica.waits("rollout")[:2]:
        replica.finish(rollout)
    run.trainer_is_killed(torn=False, events=0)
    replica.stalled.clear()
    until(run, lambda: run.trainer.exited)
    assert next(run.serials) == 7 * 2 and audit_run(run.run).reissued == 0


@pytest.mark.parametrize("staleness", [0, 1, 3])
def test_later_groups_overtake_a_slow_rollout_up_to_the_bound(begin, staleness):
    run = begin(staleness=staleness, size=1)
    slow = add_replica(run, "rollout")
    until(run, lambda: len(slow.waits("rollout")) == staleness + 1)
    slow.worker.drain()
    for rollout in slow.waits("rollout")[1:]:
        slow.finish(rollout)
    add_replica(run)
    until(run, lambda: not run.one_event())
    assert len(run.witness.batches) == staleness
    slow.stalled.clear()
    until(run, lambda: run.trainer.exited)
    assert run.witness.batches[staleness + 1][0].task == 0
    assert audit_run(run.run).staleness_max == staleness


def test_a_replica_that_hangs_in_an_update_serves_nothing_and_holds_up_nobody(begin):
    run = begin()
    hung = add_replica(run, "loading")
    until(run, lambda: hung.waits("loading"))
    add_replica(run)
    until(run, lambda: hung.waits("rollout") or run.trainer.exited)
    assert run.trainer.exited and hung.worker.supervisor.held is None


def test_a_replica_whose_weights_were_deleted_under_it_ends_on_the_current_ones(begin):
    run = begin()
    slow = add_replica(run, "loading")
    until(run, lambda: slow.waits("loading"))
    deleted = slow.worker.supervisor.loading.folder
    run.connection_breaks(events=0)
    add_replica(run)
    until(run, lambda: deleted not in listing(run.run.weights))
    run.trainer.stalled = {"training"}
    slow.stalled.clear()
    until(run, lambda: slow.worker.supervisor.held == run.trainer.pool.newest)


def test_an_evaluations_weights_are_kept_until_its_result_is_on_the_disk(begin):
    run = begin(evaluate=7)
    trainer, ledger = run.trainer, run.trainer.journal.ledger
    slow = add_replica(run, "rollout")
    # The evaluation's two tasks come first.
    until(run, lambda: len(slow.waits("rollout")) == 2 + 4)
    for rollout in slow.waits("rollout")[2:]:
        slow.finish(rollout)
    until(run, lambda: trainer.service.activity == "training step 1")
    trainer.stalled = {"training"}
    until(run, lambda: trainer.waits("training"))
    slow.stalled.clear()
    until(run, lambda: not ledger.evaluations)
    trainer.finish(trainer.waits("training")[0])
    trainer.settle()
    # The latest thread is the quickest.
    trainer.finish(trainer.waits("disk")[-1])
    run.trainer_is_killed(torn=False, events=0)
    until(run, lambda: run.trainer.exited)


@pytest.mark.parametrize("way", ["delta", "broadcast"])
def test_a_run_that_reaches_its_reward_evaluates_and_keeps_that_steps_whole_weights(begin, way):
    run = begin(way=way, goal=3, evaluate=7)
    add_replica(run)
    until(run, lambda: run.trainer.exited)
    # The checks at the end are for a run of all its steps.
    run.healthy = False
    assert (run.run.final / "weights").read_text().split()[0] == "3"
    last = json.loads(run.run.evaluations.read_text().splitlines()[-1])
    assert (last["step"], last["reward"]) == (3, 1)


def notice_during_step_2(run):
    add_replica(run)
    until(run, lambda: run.trainer.service.activity == "training step 2")
    run.trainer.service.ask_to_stop("notice")
    return run.trainer


def test_a_colocated_trainer_that_must_stop_keeps_the_gpus_for_its_checkpoint(begin):
    run = begin(way="colocated", save=0)
    stopping = notice_during_step_2(run)
    until(run, lambda: stopping.journal.ledger.checkpoints)
    assert stopping.pool.is_asleep


def test_after_a_notice_the_checkpoint_comes_first_and_the_resume_exports(begin):
    run = begin(way="broadcast", export=2)
    stopping = notice_during_step_2(run)
    until(run, lambda: stopping.exited)
    assert stopping.pool.newest.form == "broadcast" and not listing(run.run.exports)


@pytest.mark.parametrize("with_notice", [True, False])
def test_a_rollout_goes_on_elsewhere_through_a_restart_and_is_due_as_before(begin, with_notice):
    run = begin(staleness=2, size=1)
    first = add_replica(run, "rollout")
    until(run, lambda: len(first.waits("rollout")) == 3)
    for rollout in first.waits("rollout")[1:]:
        first.finish(rollout)
    until(run, lambda: len(run.witness.batches) == 2 and len(first.waits("rollout")) == 3)
    supervisor = first.worker.supervisor
    if with_notice:
        first.worker.drain()
        supervisor.hand_back()
    else:
        supervisor.save_progress()
    until(run, lambda: len(read_tail(run.run.journal).ledger.progress) == 3)
    run.end(first)
    run.trainer.journal.prepare_commit()()
    run.trainer_is_killed(torn=False, events=0)
    run.release_absent()
    add_replica(run)
    until(run, lambda: run.trainer.exited)
    assert [(made.task, made.version) for made in run.witness.batches[3]] == [(0, 0)]
    assert audit_run(run.run).continued == 3


def test_progress_that_an_attempt_may_act_on_is_given_out_only_once(begin):
    run = begin()
    first = add_replica(run, "rollout")
    until(run, lambda: len(first.waits("rollout")) == 4)
    first.worker.drain()
    first.worker.supervisor.hand_back()
    second = add_replica(run, "rollout")
    until(run, lambda: len(second.waits("rollout")) == 4)
    assert {task.id for task in read_tail(run.run.journal).ledger.progress} == {0, 1, 2}
