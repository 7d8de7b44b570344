import tracemalloc

from hpc_rl.rollout.data_order import DataOrder, shuffled


def rows(order, ids):
    return [order.task(task_id).item for task_id in ids]


def test_each_pass_has_every_row_once_in_an_order_of_its_own():
    orders = [rows(DataOrder(50, seed), range(n, n + 50)) for seed in (0, 1) for n in (0, 50)]
    assert all(sorted(order) == list(range(50)) for order in orders)
    assert len(set(map(tuple, orders))) == 4


def test_a_tasks_row_depends_on_nothing_that_was_asked_before():
    assert rows(DataOrder(7, 3), range(30)) == rows(DataOrder(7, 3), range(29, -1, -1))[::-1]


def test_the_order_never_changes_since_runs_resume_across_upgrades():
    assert rows(DataOrder(5, 0), range(10)) == [0, 3, 4, 1, 2, 3, 1, 2, 0, 4]


def test_the_order_of_a_million_rows_takes_a_few_bytes_a_row():
    shuffled(1, "imports")
    tracemalloc.start()
    order = shuffled(10**6, "0")
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(order) == 10**6 and kept < 5e6 and peak < 25e6


def test_tasks_without_data_differ_by_their_id():
    assert DataOrder(None, 0).task(1) != DataOrder(None, 0).task(2)
