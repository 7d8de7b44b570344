"""A wrong job is refused with its place and the fix."""

import pytest

from tests.spec.conftest import CONTROL


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("  batch_sise: 4", "Did you mean trainer.batch_size?"),
        ("  batch-size: 4", "Did you mean trainer.batch_size?"),
        ("  group_size: 4", "Did you mean rollout.group_size?"),
        ("  partition: gpu", "Did you mean trainer.sbatch.partition?"),
        ("trainer.lr: 1", "trainer: {lr: ...}"),
        ("zzz: 1", "The keys here are name, run_dir"),
        ("  steps: 4", "given twice, first at my jobs/job.yaml:7"),
        ("  batch_size: 1.5", 'trainer.batch_size is "1.5", but must be a whole number'),
        ("  batch_size: 0", "at least 1"),
        ("  batch_size:", "has no value"),
        ("  lr: .nan", "a number"),
        ("  lr: 1e999", "a number"),
        ("  lr: [1]", "one value"),
        ("  zero: 7", "0 or 1 or 2"),
        ("  step_timeout: soon", "30m"),
        ("  step_timeout: 0", "above 0"),
        ("  epochs: 2", "both set"),
        ("  algorithm: dpo", "dr_grpo or grpo or gspo"),
        ("  loss: gpso", "Did you mean gspo"),
        ("  advantage: mine.py:ranks", "mine.py, which does not exist"),
        ("  gamma: 0.9", "does nothing without a critic"),
        ("  decay_until: 2", "does nothing without trainer.lr_schedule"),
        ("  minibatches: 65", "a batch has 64 rollouts"),
        ("\tlr: 1", "Indent with spaces"),
        ("name: \x01", "control character"),
        ("name: ../up", "Use up"),
        ("name: !!python/object/apply:os.getcwd []", "tag"),
        ("name: *nothing", "&nothing"),
        ("env: {id: CartPole-v1}", "either model and data, or env"),
        ("modules: {a: {}}", "no meaning in a language job"),
        ("eval: {every: 5}", "data.eval"),
        ("checkpoint: 5", "keys with values"),
        ("callbacks: [hooks.py:Notify]", "hooks.py, which does not exist"),
        ("callbacks: [hooks.py]", "hooks.py:name"),
        ("cluster: {site: absent.yaml}", "does not exist"),
        ("cluster: {env: {A-B: x}}", "not a variable's name"),
        ("run_dir: train.jsonl/run", "is a file"),
        ("run_dir: $NO_SUCH_VARIABLE/run", "not set"),
    ],
)
def test_error_names_the_line_and_the_fix(refusal, line, message):
    text = refusal(line)
    assert text.startswith("my jobs/job.yaml:8: ")
    assert message in text


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.lrr=1", "command line: there is no key trainer.lrr. Did you mean trainer.lr?"),
        ("lr=1", "Did you mean trainer.lr?"),
        ("trainer.lr", "key=value"),
        ("rollout.backend=sglang:4", "command line: rollout.backend"),
        ("rollout.sampling.temperature=0", "above 0"),
        ("rollout.reward=null", "rollout.reward is missing"),
        ("trainer.steps=null", "trainer.steps is missing"),
        ("model=null", "model is missing"),
        ("data.train=my jobs/trian.jsonl", "Did you mean train.jsonl?"),
        ("data={chat: false, system: Hi}", "data.template"),
        ("rollout.python=my jobs", "can't be run"),
        ("data.train=my jobs/*.parquet", "does not exist"),
        ("data.train=[my jobs/train.jsonl, my jobs/*.jsonl]", "train.jsonl twice"),
        ("data.eval=[]", "empty list"),
        ("rollout.reward=[a.b:score, c.d:score]", "two functions of one name"),
        ("rollout.reward={a: {function: math, weight: 0}}", "weight 0"),
        ("rollout.reward={a: {weight: 2}}", "function is missing"),
        ("rollout.sampling.top_k=1", "all alike"),
        ("rollout.reward_kwargs.x=.inf", "finite"),
    ],
)
def test_wrong_override_is_named(refusal, override, message):
    assert message in refusal("", override)


def test_control_job_refuses_what_it_would_ignore(refusal):
    assert "job.yaml:4: rollout.reward has no" in refusal("rollout: {reward: x}", base=CONTROL)
    assert "Use torch:d2" in refusal("rollout: {backend: 'sglang:d2'}", base=CONTROL)


def test_control_job_needs_an_environment_id(refusal):
    assert "env.id is missing" in refusal(base="env: {}")


def test_own_workflow_needs_no_reward(read):
    assert read("", "rollout.reward=null", "rollout.workflow=pkg.mod:run").rollout.reward is None


def test_secret_is_passed_by_name_and_never_echoed(read, refusal):
    message = refusal("", "cluster.env.HF_TOKEN=hunter2")
    assert "Export HF_TOKEN" in message
    assert "hunter2" not in message
    job = read("cluster: {env: {HF_TOKEN: , TOKENIZERS_PARALLELISM: false, NCCL_IB_PKEY: 1}}")
    assert job.cluster.env["HF_TOKEN"] is None
