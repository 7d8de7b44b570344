import pytest

from hpc_rl.spec.sections.trainer import TrainerSettings, lr_factor


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.7, 0.4, 0.1, 0.1]),
        ("cosine", [0.5, 1, 1, 0.775, 0.325, 0.1, 0.1]),
    ],
)
def test_the_rate_warms_up_decays_and_stays_at_its_floor(schedule, shares):
    settings = TrainerSettings(lr_schedule=schedule, warmup_steps=2, decay_until=5)
    assert [lr_factor(step, settings) for step in range(1, 8)] == pytest.approx(shares)
