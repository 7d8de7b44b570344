"""A batch that can't be trained on is stepped round, recorded and shown."""

import pytest

REWARD = """
def score(sample):
    return 1e30 if sample.index in {} else sample.index % 2
"""
ENVIRONMENT = """
import gymnasium

class Spiked(gymnasium.RewardWrapper):
    steps = 0

    def reward(self, reward):
        Spiked.steps += 1
        return {} if Spiked.steps == 70 else reward

def make():
    return Spiked(gymnasium.make("CartPole-v1"))
"""


def test_one_wild_reward_skips_one_update_and_names_its_sample(llama):
    rollout = {"reward": "own.py:score", "max_staleness": 0}
    trial = llama(rollout=rollout, trainer={"algorithm": "dr_grpo", "stop_at_reward": 5})
    (trial.folder / "own.py").write_text(REWARD.format("[5]"))
    shown = trial.cli("run", "job.yaml").stderr
    assert "Step 2 skipped an update" in shown and "1e+30, of rollout 5 in task 2" in shown
    assert trial.assert_completed(3)["skipped_updates"] == 1
    lines = trial.lines("metrics")
    assert [line["skipped_updates"] for line in lines] == [0, 1, 0]
    assert lines[1]["grad_norm"] is None and 0 < lines[2]["grad_norm"] < 100


def test_skips_in_a_row_fail_the_run_and_it_goes_on_after_the_fix(llama):
    trial = llama(rollout={"reward": "own.py:score"}, trainer={"algorithm": "dr_grpo", "steps": 10})
    (trial.folder / "own.py").write_text(REWARD.format("range(0, 999, 2)"))
    assert "5 steps in a row skipped" in trial.cli("run", "job.yaml", status=1).stderr
    (trial.folder / "own.py").write_text(REWARD.format("[]"))
    trial.cli("run", "job.yaml", "--accept-changes")
    assert 5 <= trial.assert_completed(10)["skipped_updates"] <= 7
    assert trial.lines("metrics")[-1]["grad_norm"] > 0


@pytest.mark.parametrize("size", [1e12, 1e30])
def test_a_wild_reward_leaves_a_control_jobs_statistics_alone(cartpole, size):
    from safetensors.numpy import load_file

    trial = cartpole(env={"id": "own.py:make"}, eval={"every": 0})
    (trial.folder / "own.py").write_text(ENVIRONMENT.format(size))
    trial.cli("run", "job.yaml")
    assert trial.assert_completed(12)["skipped_updates"] == 1
    assert "Task 4 has rewards of about" in trial.events("update_skipped")[0]["reason"]
    assert load_file(trial.run / "final/default/model.safetensors")["earned.variance"] < 1000
    assert trial.lines("metrics")[-1]["reward"] < 500
