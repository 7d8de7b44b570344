"""Rollout settings and functions that could never work are refused before submission."""

import pytest
from transformers import AutoConfig

from hpc_rl.errors import BadInput
from hpc_rl.lm.check.job_checks import check_functions, check_model
from hpc_rl.spec.job import DataSettings, Job
from hpc_rl.spec.load import load_job
from hpc_rl.spec.sections.rollout import RolloutSettings
from tests.lm.agents.conftest import MINE


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("workflow: tools", "needs rollout.tools"),
        ("agent: a.b", "Set rollout.workflow: agent"),
        ("workflow: tools, tools: [a.b], workflow_kwargs: {max_turns: 0}", "max_turns must be"),
        ("filter: mixed_rewards, group_size: 1", "every group of one"),
        ("servers: ['http://a:1', 'http://b:1']", "Set rollout.backend: sglang:d2"),
        ("backend: sglang, servers: ['a:1']", "must be like http"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(tmp_path, settings, message):
    job = tmp_path / "job.yaml"
    (tmp_path / "a.jsonl").touch()
    rest = "model: a/b\ndata: {train: a.jsonl}\ntrainer: {steps: 1}"
    job.write_text(f"rollout: {{reward: gsm8k, {settings}}}\n{rest}")
    with pytest.raises(BadInput, match=f"job.yaml:1: .*{message}"):
        load_job(job)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"workflow": "agent", "agent": f"{MINE}:length"}, r"with \(sample, base_url, api_key\)"),
        ({"filter": "mixed_reward"}, "Did you mean mixed_rewards"),
        ({"tool_parser": f"{MINE}:add"}, "must be a class with the methods"),
        ({"tools": [f"{MINE}:ad"]}, 'defines no "ad"'),
    ],
)
def test_a_function_that_could_never_be_called_is_refused_before_submission(settings, message):
    with pytest.raises(BadInput, match=message):
        check_functions(
            Job(name="a", run_dir="b", data=DataSettings(), rollout=RolloutSettings(**settings))
        )


def test_heads_are_checked_for_each_layer_of_a_model_whose_layers_differ():
    config = AutoConfig.for_model(
        "gemma4_text", num_key_value_heads=4, attention_k_eq_v=True, num_global_key_value_heads=2
    )
    check_model(Job(name="a", run_dir="b", rollout=RolloutSettings(backend="sglang:t2")), config)
    with pytest.raises(BadInput, match="Use t1 or t2"):
        check_model(
            Job(name="a", run_dir="b", rollout=RolloutSettings(backend="sglang:t3")), config
        )
