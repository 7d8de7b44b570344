import math

import pytest

from hpc_rl.errors import RunError
from hpc_rl.rollout.controller.health import FailureCounter, LogprobGapMonitor


def test_bad_prompts_among_good_ones_never_fail_the_run():
    counter = FailureCounter(batch_size=1)
    for _ in range(1000):
        counter.failed("error")
        counter.rejected("filtered")
        counter.succeeded()
    assert counter.warning == ""


def test_a_batch_of_failures_in_a_row_fails_the_run_with_the_users_error():
    counter = FailureCounter(batch_size=8)
    for _ in range(7):
        counter.failed("earlier")
    with pytest.raises(RunError, match=r"8 tasks in a row(.|\n)*ZeroDivisionError"):
        counter.failed("Traceback: ZeroDivisionError")


def test_a_filter_that_rejects_everything_is_named_and_at_last_fails_the_run():
    counter = FailureCounter(batch_size=4)
    for _ in range(20):
        counter.rejected("all rewards are equal")
    assert counter.warning == "The last 20 tasks were all rejected: all rewards are equal"
    with pytest.raises(RunError, match="all rewards are equal"):
        for _ in range(5000):
            counter.rejected("all rewards are equal")


@pytest.mark.parametrize(
    ("gaps", "alarms"),
    [
        ([1e-6, 2e-6, 1e-6, 5e-4, 0.02, 0.02, 1e-6], [4, 5]),
        ([0.01, 0.02, 0.015, 0.04, 0.2], [4]),
        ([2.0, 2.0, 2.0, 2.0, math.nan], [0, 1, 2, 3, 4]),
    ],
)
def test_a_gap_far_from_the_usual_or_large_from_the_start_is_alarming(gaps, alarms):
    drift = LogprobGapMonitor()
    assert [step for step, gap in enumerate(gaps) if drift.is_alarming(step, gap)] == alarms
    assert bool(drift.warning) == (alarms[-1] == len(gaps) - 1)
