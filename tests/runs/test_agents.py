"""Runs with tools, replay, fan-out and agents. In each, the trainer is killed once."""

import shutil
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest

from tests.lm.tiny_moe import ALL_LAYERS, save_tiny_moe


def run_past_a_kill(trial, step):
    shutil.copy(Path(__file__).with_name("my_agents.py"), trial.folder)
    trial.pace(f"hold-{step}")
    trial.follow()
    trial.until(lambda: trial.step >= step, limit=600)
    trial.kill("trainer")
    trial.finish()
    assert trial.events("resumed")


@pytest.mark.timeout(900)
@pytest.mark.parametrize("engine", ["torch", pytest.param("sglang", marks=pytest.mark.sglang)])
def test_the_trainer_sees_what_the_sampler_did_over_tool_turns(llama, tmp_path, request, engine):
    rollout = {
        "backend": engine,
        "python": request.getfixturevalue("sglang_python") if engine == "sglang" else None,
        "workflow": "my_agents.py:by_turns",
        "tools": ["my_agents.py:count_letters"],
        "tool_parser": "my_agents.py:EveryReplyIsACall",
        "reward": "my_agents.py:in_parts",
        "filter": "mixed_rewards",
        "group_size": 3,
        "max_staleness": 0,
        "routing_replay": True,
        "sampling": {"temperature": 0.7, "top_p": 0.8, "max_new_tokens": 40},
    }
    model = save_tiny_moe(tmp_path / "model", stop_logit=4.5, sparse_layers=ALL_LAYERS)
    divided = {"sequence_parallel": 2, "expert_parallel": 2, "sbatch": {"ntasks-per-node": 2}}
    trainer = {"lr": 1e-4} | (divided if engine == "sglang" else {})
    trial = llama(model=str(model), rollout=rollout, trainer=trainer)
    run_past_a_kill(trial, step=2)

    for line in trial.lines("metrics"):
        assert line["logprob_gap"] < 1e-3 and line["grad_norm"] > 0
        assert 1 < line["top_p_kept_vocab_per_token"] < 200
    assert {"results": 3, "routed": True} in trial.notes("scored")
    assert len(trial.rollouts()) == 3 * 2 * 3
    trial.assert_completed(3)


def test_two_ranks_train_on_one_two_and_three_siblings_of_rollouts_made_once(llama):
    rollout = {"workflow": "my_agents.py:fan_out", "group_size": 3}
    trial = llama(rollout=rollout, trainer={"sbatch": {"ntasks-per-node": 2}})
    run_past_a_kill(trial, step=2)

    assert sorted(trial.notes("called")) == [[index // 3, index] for index in range(18)]
    trained = Counter((each["rollout_id"], each["step"]) for each in trial.rollouts())
    siblings = sorted((rollout, count) for (rollout, _), count in trained.items())
    assert siblings == [(index, 1 + index % 3) for index in range(18)]
    assert all(line["grad_norm"] > 0 for line in trial.lines("metrics"))
    trial.assert_completed(3)


def test_an_agent_that_uses_only_the_openai_client_learns(llama):
    rollout = {
        "workflow": "agent",
        "agent": "my_agents.py:chatty_agent",
        "reward": None,
        "group_size": 4,
        "max_staleness": 0,
    }
    trial = llama(rollout=rollout, trainer={"steps": 24, "lr": 1e-2})
    run_past_a_kill(trial, step=5)

    rewards = [line["reward"] for line in trial.lines("metrics")]
    assert fmean(rewards[-4:]) > fmean(rewards[:4]) + 0.2, rewards
    assert all(line["logprob_gap"] < 1e-3 for line in trial.lines("metrics"))
    assert len(trial.rollouts()) == 24 * 2 * 4
    trial.assert_completed(24)
