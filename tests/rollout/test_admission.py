import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpc_rl.algorithms.balance import balance_by_cost
from hpc_rl.rollout.admission import AdmissionWindow

quick = settings(derandomize=True, database=None, deadline=None)


@pytest.mark.parametrize(
    ("batch_size", "concurrent", "version", "capacity"),
    [(16, 32, 0, 32), (32, 64, 0, 64), (8, 100, 0, 24), (8, 20, 0, 20), (8, 1000, 5, 64)],
)
def test_capacity_is_the_window_or_the_limit(batch_size, concurrent, version, capacity):
    assert AdmissionWindow(batch_size, 2, concurrent, 100).capacity(version, 0, 0) == capacity


def test_a_lagging_replica_gets_nothing_and_no_task_is_for_a_step_after_the_last():
    window = AdmissionWindow(batch_size=4, max_staleness=1, max_concurrent=99, steps=5)
    assert window.capacity(1, accepted=12, running=2) == 0
    assert window.capacity(2, accepted=12, running=2) == 2
    assert window.capacity(4, accepted=16, running=1) == 3


def test_later_groups_overtake_a_slow_one_until_it_is_due():
    window = AdmissionWindow(batch_size=1, max_staleness=2, max_concurrent=9, steps=9)
    batches = [window.choose_batch(step, {"quick": step - 1}, running=[0]) for step in (1, 2, 3)]
    assert batches == [["quick"], ["quick"], None]
    assert window.choose_batch(3, {"quick": 2, "slow": 0}, running=[]) == ["slow"]


@quick
@given(st.integers(1, 2), st.integers(0, 2), st.data())
def test_a_step_waits_only_if_no_batch_leaves_the_rest_a_step_in_time(size, staleness, data):
    step, versions = 3, st.integers(2 - staleness, 2)
    finished = dict(enumerate(data.draw(st.lists(versions, max_size=4))))
    running = data.draw(st.lists(versions, max_size=2))

    def rest_fits(batch):
        rest = [v for key, v in finished.items() if key not in batch] + running
        return any(
            all(step + place // size - v <= staleness for place, v in enumerate(order))
            for order in itertools.permutations(rest)
        )

    preferred = data.draw(st.lists(st.integers(0, 4), min_size=size, max_size=size, unique=True))
    window = AdmissionWindow(size, staleness, 99, 99)
    batch = window.choose_batch(step, finished, running, preferred)
    if finished.keys() >= set(preferred) and rest_fits(preferred):
        assert batch == preferred
    if batch is None:
        assert not any(map(rest_fits, itertools.combinations(finished, size)))
    else:
        assert len(set(batch)) == size and rest_fits(batch)


@quick
@given(st.integers(1, 3), st.integers(0, 3), st.lists(st.integers(0, 99), max_size=120))
def test_a_task_may_wait_with_its_progress_for_any_time_and_still_be_in_time(
    size, staleness, moves
):
    window = AdmissionWindow(size, staleness, 99, 99)
    # By task, the version of its oldest token. One that has progress keeps it when it is lost.
    unfinished, finished, step, numbers = {}, {}, 0, itertools.count()
    for move in moves:
        accepted = step * size + len(finished)
        for _ in range(window.capacity(step, accepted, len(unfinished)) if move % 2 else 0):
            unfinished[next(numbers)] = step
        if unfinished:
            task = sorted(unfinished)[-1 - move % len(unfinished)]
            version = unfinished.pop(task)
            if move % 5:
                finished[task] = version
            elif move % 3:
                unfinished[task] = version
        if batch := window.choose_batch(step + 1, finished, unfinished.values()):
            assert all(step - finished.pop(task) <= staleness for task in batch)
            step += 1
    finished |= unfinished
    while batch := window.choose_batch(step + 1, finished, []):
        assert all(step - finished.pop(task) <= staleness for task in batch)
        step += 1
    assert len(finished) < size and all(step - each <= staleness for each in finished.values())


@quick
@given(st.lists(st.integers(0, 100), min_size=1), st.integers(1, 8))
def test_each_group_goes_to_one_rank_and_no_rank_leads_by_more_than_a_group(costs, ranks):
    shares = balance_by_cost(costs, ranks)
    assert sorted(itertools.chain(*shares)) == list(range(len(costs)))
    loads = [sum(costs[index] for index in share) for share in shares]
    assert len(loads) == ranks and max(loads) - min(loads) <= max(costs)
