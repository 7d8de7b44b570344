"""The real scheduler and journal, with a replica whose rewards are drawn at random."""

import random
from collections import Counter
from contextlib import closing

import pytest

from hpc_rl.rollout.protocol import messages
from hpc_rl.rundir.audit import audit_run
from hpc_rl.rundir.journal import records
from hpc_rl.rundir.journal.records import GroupSummary, Weights
from hpc_rl.rundir.journal.segments import history
from hpc_rl.rundir.journal.writer import Journal
from hpc_rl.spec.sections.cluster import ClusterSettings
from hpc_rl.spec.sections.data import DataSettings
from hpc_rl.spec.sections.rollout import RolloutSettings
from hpc_rl.spec.sections.trainer import TrainerSettings
from tests.rollout.controller.building import incarnation_of
from tests.rundir.builders import commit, make_run

ROWS, GROUP_SIZE, BATCH = 100, 8, 8
# Of five rows, two are never solved, two always, and one half of the time.
CHANCES = [0, 1, 0.5, 0, 1]


def run_with(path, curriculum):
    return make_run(
        path,
        steps=10_000,
        items=ROWS,
        data=DataSettings(train="rows", curriculum=curriculum),
        cluster=ClusterSettings(executor="local"),
        trainer=TrainerSettings(batch_size=BATCH),
        rollout=RolloutSettings(max_staleness=0),
    )


def train(run, steps, filters=False, chance=lambda row: CHANCES[row % 5]):
    """One incarnation. Returns the groups' summaries."""
    parts, made = incarnation_of(run), []
    pool, journal = parts.controller.pool, parts.recorder.journal
    with closing(parts.recorder):
        for step in range(journal.ledger.trained + 1, journal.ledger.trained + steps + 1):
            weights = Weights(step - 1, "", "")
            parts.recorder.record_published(weights, again=True)
            pool.set_newest(weights)
            replica = pool.join(messages.Hello(0, "", "", 0, "", weights))
            while not parts.scheduler.batch_for(step):
                pool.dispatch()
                for task in sorted(replica.training, key=lambda task: task.id):
                    draws = random.Random(task.id)
                    rewards = [draws.random() < chance(task.item) for _ in range(GROUP_SIZE)]
                    mixed = len(set(rewards)) > 1
                    made.append(
                        group := GroupSummary(task.item, "", GROUP_SIZE, 0, 1, 0, is_mixed=mixed)
                    )
                    outcome = messages.TaskDone(task, step - 1, summary=group)
                    if filters and not mixed:
                        outcome = messages.TaskRejected(task, "flat", group)
                    pool.receive(replica, outcome, b"data")
            journal.append(records.Trained(step, {}))
        commit(journal)
    return made


def groups_until(made, wanted):
    """How many groups it took to get that many with a gradient."""
    return [number for number, group in enumerate(made, 1) if group.is_mixed][wanted - 1]


@pytest.mark.parametrize("filters", [False, True])
def test_it_needs_under_half_the_rollouts_of_the_filter(tmp_path, filters):
    filtered = train(run_with(tmp_path / "filter", False), 20, filters=True)
    chosen = train(run := run_with(tmp_path / "curriculum", True), 50, filters)
    assert groups_until(chosen, 160) <= groups_until(filtered, 160) / 2
    audit = audit_run(run)
    assert audit.ok and audit.rested > 500


def test_a_restart_changes_no_choice(tmp_path):
    at_once = train(run_with(tmp_path / "one", True), 40)
    run = run_with(tmp_path / "many", True)
    assert [group for steps in (7, 13, 1, 19) for group in train(run, steps)] == at_once


def test_resting_rows_are_tried_again_and_come_back_once_they_can_be_solved(tmp_path):
    run = run_with(tmp_path, True)
    train(run, 40)
    later = Counter(group.row for group in train(run, 400, chance=lambda row: 0.5))
    assert len(later) == ROWS and min(later.values()) > 5


def test_a_run_in_which_every_row_rests_goes_on(tmp_path):
    run = run_with(tmp_path, True)
    assert len(train(run, 40, chance=lambda row: 0)) == 40 * BATCH and audit_run(run).ok


def test_the_audit_counts_a_row_that_rests_without_cause_as_skipped(tmp_path):
    run = run_with(tmp_path, True)
    mixed = next(group.row for group in train(run, 3) if group.is_mixed)
    assert not any(isinstance(each, records.TasksRested) for each in history(run.journal))
    with closing(Journal(run.journal)) as journal:
        journal.append(records.TasksRested(journal.ledger.cursor, [mixed]))
        commit(journal)
    assert audit_run(run).problems == ["1 tasks were skipped."]
