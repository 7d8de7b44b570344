import statistics

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpc_rl.stats import Count, Distribution, Mean, Stats, merge, metrics_of


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.lists(st.integers(-99, 99), min_size=1), min_size=1))
def test_merged_metrics_do_not_depend_on_how_the_values_were_split(parts):
    sent = msgspec.msgpack.encode(
        [{"n": Count(len(p)), "x": Mean(sum(p), len(p)), "d": Distribution.of(p)} for p in parts]
    )
    values = [value for part in parts for value in part]
    mean = pytest.approx(statistics.fmean(values))
    assert metrics_of(merge(msgspec.msgpack.decode(sent, type=list[Stats]))) == {
        "n": len(values),
        "x": mean,
        "d_mean": mean,
        "d_min": min(values),
        "d_max": max(values),
    }


def test_a_metric_that_only_some_parts_have_is_kept():
    assert metrics_of(merge([{"a": Count(1)}, {}, {"b": Mean(3)}])) == {"a": 1, "b": 3}


def test_a_mean_of_nothing_is_none_and_not_zero():
    assert metrics_of({"gap": Mean(0, 0)}) == {"gap": None}
