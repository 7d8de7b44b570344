import pytest

from hpc_rl.errors import RunError
from hpc_rl.rollout.controller.failure_counter import FailureCounter
from hpc_rl.rundir.journal.records import Task

TASK, EVALUATION = Task(0, 0), Task(0, 0, eval_step=0)


def test_bad_prompts_among_good_ones_never_fail_the_run():
    streaks = FailureCounter(batch_size=1)
    for _ in range(1000):
        streaks.failed(TASK, "error")
        streaks.declined(TASK, "filtered")
        streaks.succeeded(TASK)
    assert streaks.warnings() == []


def test_a_batch_of_failures_in_a_row_fails_the_run_with_the_users_error():
    streaks = FailureCounter(batch_size=8)
    for _ in range(7):
        streaks.failed(TASK, "earlier")
        streaks.failed(EVALUATION, "counted apart")
        streaks.succeeded(EVALUATION)
    with pytest.raises(RunError, match=r"8 tasks in a row(.|\n)*ZeroDivisionError"):
        streaks.failed(TASK, "Traceback: ZeroDivisionError")


def test_a_filter_that_rejects_everything_is_named_and_at_last_fails_the_run():
    streaks = FailureCounter(batch_size=4)
    for _ in range(20):
        streaks.declined(TASK, "all rewards are equal")
    assert streaks.warnings() == ["The last 20 tasks were all rejected: all rewards are equal"]
    with pytest.raises(RunError, match="all rewards are equal"):
        for _ in range(5000):
            streaks.declined(TASK, "all rewards are equal")
