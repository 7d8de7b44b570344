"""A user's own loss and advantage function."""

import pytest

from hpc_rl.errors import RunError
from tests.lm.training.plain_grpo import random_groups
from tests.lm.training.test_advantages import turns
from tests.lm.training.test_objective import backward, objective_for

OWN = "tests.algorithms.user_functions"


def test_a_users_functions_decide_the_reported_reward_and_add_metrics(tiny_llama):
    objective = objective_for(tiny_llama, advantage=f"{OWN}:best_wins", loss=f"{OWN}:reinforce")
    _, metrics = backward(objective, [[turns(0, 1.0, 2), turns(1, 0.0, 2)]])
    assert metrics["reward"] == 5 and metrics["surprise"] > 0


@pytest.mark.parametrize(
    ("key", "name", "rule"),
    [
        ("loss", "averaged", "one loss for each action"),
        ("loss", "detached", "with a gradient"),
        ("loss", "plain_figure", "hpc_rl.stats.Mean"),
        ("loss", "taken_name", "Rename loss"),
        ("advantage", "only_advantages", r"\(rewards, advantages\)"),
        ("advantage", "not_finite", "3 samples of group 0 it returned .*nan"),
    ],
)
def test_a_users_function_that_returns_the_wrong_thing_is_named(tiny_llama, key, name, rule):
    objective = objective_for(tiny_llama, **{key: f"{OWN}:{name}"})
    with pytest.raises(RunError, match=f"trainer.{key} {OWN}:{name} must return .*{rule}"):
        backward(objective, random_groups(1))
