import pytest

from hpc_rl.rollout.controller.job_monitor import must_drain
from hpc_rl.rollout.controller.training import schedule
from hpc_rl.rundir.heartbeat import Usage
from hpc_rl.rundir.journal.ledger import Ledger
from hpc_rl.rundir.journal.records import Checkpointed
from hpc_rl.rundir.journal.writer import Journal
from hpc_rl.spec.job import CheckpointSettings, EvalSettings
from hpc_rl.spec.sections.trainer import TrainerSettings
from tests.rundir.builders import commit, make_state


@pytest.mark.parametrize("saving", [1, 60, 900])
@pytest.mark.parametrize("stepping", [1, 45, 600])
def test_the_last_checkpoint_begins_early_enough_judged_by_the_one_before(stepping, saving):
    ledger = Ledger(checkpoints=[Checkpointed(1, "", 5000), Checkpointed(2, "", saving)])
    left = 7200
    while not schedule.out_of_time(left, stepping, ledger):
        left -= stepping
    assert saving < left < 2 * (stepping + saving) + 30


def test_checkpoints_fall_due_by_steps_or_by_time_and_zero_is_never():
    def due(since, **settings):
        settings = CheckpointSettings(**settings)
        return [n for n in range(1, 7) if schedule.checkpoint_due(n, settings, Ledger(), since)]

    assert due(59, every=3, interval=60) == [3, 6]
    assert due(60, every=3, interval=60) == [1, 2, 3, 4, 5, 6]
    assert due(10**6, every=0, interval=0) == []


def test_incarnations_that_save_nothing_are_noticed_and_save_at_once(tmp_path):
    noticed = []
    for _ in range(4):
        journal = Journal(tmp_path)
        noticed.append(schedule.saves_nothing(journal.ledger))
    assert noticed == [False, False, False, True]
    assert schedule.checkpoint_due(1, CheckpointSettings(), journal.ledger, since_last=0)
    journal.append(Checkpointed(1, "", 0))
    commit(journal)
    assert not schedule.saves_nothing(Journal(tmp_path).ledger)


@pytest.mark.parametrize(
    ("every", "items", "done", "steps"),
    [
        (2, 9, -1, [0, 2, 4, 5]),
        (2, 9, 2, [4, 5]),
        (None, 9, -1, [0, 5]),
        (0, 9, -1, []),
        (2, 0, -1, []),
    ],
)
def test_evaluations_fall_at_the_start_the_end_and_between_once_each(every, items, done, steps):
    state = make_state(steps=5, eval_items=items, eval=EvalSettings(every=every))
    ledger = Ledger(last_evaluation=done)
    assert [n for n in range(6) if schedule.evaluation_due(n, state, ledger)] == steps


def test_a_replay_does_not_stop_at_a_reward_that_a_later_step_reached():
    state = make_state(steps=9, trainer=TrainerSettings(stop_at_reward=450))
    ledger = Ledger(batched=3, trained=3, metrics={"reward": 450})
    assert [schedule.is_last(step, state, ledger) for step in (2, 3)] == [False, True]
    assert not schedule.is_last(3, state, Ledger(batched=3, trained=3, metrics={"reward": None}))


def test_a_replica_drains_in_time_for_a_long_task_but_not_as_soon_as_it_starts():
    assert must_drain(seconds_left=100, longest_task=80, lifetime=3600)
    assert not must_drain(seconds_left=200, longest_task=80, lifetime=3600)
    assert not must_drain(seconds_left=1790, longest_task=1260, lifetime=1800)


def test_the_interval_grows_with_a_checkpoints_cost_and_falls_with_deaths():
    def interval(cost, replays):
        usage = Usage(trainer={"training": 18 * 3600}, replays=replays)
        return schedule.best_interval(Ledger(checkpoints=[Checkpointed(1, "", cost)]), usage)

    assert (interval(12, 0), interval(48, 0), interval(48, 15)) == (1440, 2880, 720)
    assert (interval(0.01, 0), interval(900, 0)) == (120, 3600)
