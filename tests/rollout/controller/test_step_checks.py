import math

import pytest

from hpc_rl.rollout.controller.training.step_checks import LogprobGapMonitor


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
