import pytest

from hpc_rl.errors import RunError
from hpc_rl.rollout.controller.failure_counter import FailureCounter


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
