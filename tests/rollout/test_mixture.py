from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from hpc_rl.rollout.data_order import DataOrder, Mixture, shares_of

sets = st.lists(st.tuples(st.integers(1, 30), st.floats(0.01, 100)), min_size=1, max_size=5)


def test_shares_follow_the_weights_and_none_is_empty():
    assert shares_of(100, [1, 3]) == [25, 75]
    assert shares_of(10, [1000, 1, 1]) == [8, 1, 1]


@settings(derandomize=True, deadline=None)
@given(sets, st.integers(1, 40))
def test_no_row_of_a_set_is_repeated_before_its_others_have_had_their_turn(sets, passes):
    sizes, weights = zip(*sets, strict=True)
    mixture, order = Mixture(sizes, weights, seed=0), DataOrder(sum(sizes), seed=0)
    visits = {mixture.visit(order.task(n)) for n in range(passes * sum(sizes))}
    counts = Counter(visit.row for visit in visits)
    assert counts.total() == passes * sum(sizes) and all(n < counts[row] for row, n in visits)
    first = 0
    for size in sizes:
        turns = [counts.pop(row, 0) for row in range(first, first + size)]
        assert max(turns) - min(turns) <= 1 <= sum(turns)
        first += size
    assert not counts
