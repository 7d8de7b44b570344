"""The shipped GSM8K job on real Slurm, with real SGLang and two DeepSpeed ranks."""

import json
import re
import subprocess

import pytest

from tests.examples import example, run_shell
from tests.hub import save_data_set, save_parquet, serve_hub
from tests.slurm.cluster import TESTBED

pytestmark = [pytest.mark.slurm, pytest.mark.sglang, pytest.mark.timeout(1200)]

STEPS, BATCH, GROUP = 3, 2, 2
INSTRUCTION = ' Put the final answer after "####".'
# As a lab has it for verl: it knows nothing of hpc-rl.
VERL_REWARD = """
import re


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    if data_source != "openai/gsm8k":
        raise NotImplementedError(data_source)
    stated = re.findall(r"#### (-?[\\d,]+)", solution_str)
    is_right = bool(stated) and stated[-1].replace(",", "") == ground_truth
    score = 1.0 if is_right else -1.0
    return {"score": score, "truth": ground_truth, "question": extra_info["question"]}
"""


@pytest.fixture(scope="module")
def problems(request):
    """By split: GSM8K's own where this machine has them, or else others in the same shape."""
    try:
        folder = request.getfixturevalue("gsm8k_data")
    except pytest.skip.Exception:
        return {"train": list(map(made_up, range(40))), "test": list(map(made_up, range(40, 44)))}
    train, test = (
        list(map(json.loads, (folder / f"{split}.jsonl").read_bytes().splitlines()))
        for split in ("train", "test")
    )
    # The job evaluates on the whole test split, twice.
    return {"train": train, "test": test[:4]}


def made_up(number):
    total = number + 1000
    return {
        "question": f"Ada has {number} nails and buys 1,000 more. How many has she now?",
        "answer": f"She has {number} + 1000 = <<{number}+1000={total}>>{total}.\n#### {total:,}",
    }


def for_verl(problem, split, index):
    number = problem["answer"].rpartition("#### ")[2].replace(",", "")
    return {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": problem["question"] + INSTRUCTION}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": number},
        "extra_info": {"split": split, "index": index, **problem},
    }


@pytest.fixture
def trial(cluster):
    trial = cluster.trial({})
    # A Trial looks for its run under this name.
    (trial.folder / "run").symlink_to("runs/gsm8k")
    return trial


@pytest.fixture
def smaller(tiny_llama, sglang_python):
    """Only the model, the sizes and the resources."""
    settings = {
        "model": tiny_llama,
        # The tiny model has a token for each byte.
        "data.max_prompt_tokens": "null",
        "data.overlong": "skip",
        "rollout.group_size": GROUP,
        "rollout.sampling.max_new_tokens": 16,
        "trainer.steps": STEPS,
        "trainer.batch_size": BATCH,
        "rollout.backend": "sglang:d1t1",
        "rollout.python": sglang_python,
        "trainer.sbatch.nodes": 2,
        "trainer.sbatch.gpus-per-node": 1,
        "trainer.sbatch.mem": "8G",
    }
    return [f"{key}={value}" for key, value in settings.items()]


def assert_trained(trial):
    trial.assert_completed(STEPS)
    assert trial.events("started")[0]["ranks"] == 2
    metrics = trial.lines("metrics")
    # Only the first step is sure to have fresh samples, which the gap is measured on.
    assert all(line["tokens"] for line in metrics) and metrics[0]["logprob_gap"] < 1e-3
    evaluations = [(line["step"], line["count"], line["failed"]) for line in trial.lines("eval")]
    assert evaluations == [(0, 4, 0), (STEPS, 4, 0)]
    assert len(trial.rollouts()) == STEPS * BATCH * GROUP


def test_the_starter_fetches_its_data_by_name_and_trains(
    cluster, trial, smaller, problems, tmp_path
):
    socratic = {
        split: [row | {"answer": f"What is asked? ** {row['answer']}"} for row in rows]
        for split, rows in problems.items()
    }
    save_data_set(tmp_path / "hub/openai/gsm8k", {"main": problems, "socratic": socratic})
    script = example("submitting.md", "hpc-rl init gsm8k").replace("-p gpu", "-p low")
    script = re.sub(r"rollout\.python=\S+", "", script)
    login = [TESTBED, "exec", cluster.folder, "login"]
    with serve_hub(tmp_path / "hub", tmp_path / "cache", login) as variables:
        trial.environment |= variables
        port = variables["HF_ENDPOINT"].rpartition(":")[2]
        connect = ["bash", "-c", f": </dev/tcp/127.0.0.1/{port}"]
        cluster.control("exec", "login", *connect)
        with pytest.raises(subprocess.CalledProcessError):
            cluster.control("exec", "n1", *connect)
        run_shell(trial, script, submit=smaller)
        assert "gsm8k.yaml is sound" in trial.cli("check", "gsm8k.yaml", *smaller).stdout

    assert_trained(trial)
    prompts = {row["question"] for row in problems["train"]}
    assert {rollout["prompt"] for rollout in trial.rollouts()} <= prompts
    fetched = (tmp_path / "cache/hub").rglob("*.parquet")
    assert {file.parent.name for file in fetched} == {"main"}


def test_verls_shards_and_reward_train_unchanged(trial, smaller, problems):
    rows = {
        split: [for_verl(problem, split, index) for index, problem in enumerate(each)]
        for split, each in problems.items()
    }
    for shard in range(3):
        save_parquet(trial.folder / f"verl/train-{shard}.parquet", rows["train"][shard::3])
    save_parquet(trial.folder / "verl/test.parquet", rows["test"])
    (trial.folder / "verl/reward.py").write_text(VERL_REWARD)
    trial.cli("init", "gsm8k")
    theirs = ["data.train=verl/train-*.parquet", "data.eval=verl/test.parquet"]
    theirs += ["rollout.reward=verl/reward.py:compute_score"]
    # The starter's settings for the hub's columns are taken back.
    defaults = ["data.config=null", "data.prompt_key=prompt", "data.template=null"]
    trial.cli("submit", "gsm8k.yaml", *smaller, *theirs, *defaults, "--wait")

    assert_trained(trial)
    by_question = {row["extra_info"]["question"]: row for row in rows["train"]}
    for rollout in trial.rollouts():
        row = by_question[rollout["reward_notes"]["question"]]
        assert rollout["prompt"] == row["prompt"]
        assert rollout["reward_notes"]["truth"] == row["reward_model"]["ground_truth"]
        assert rollout["reward"] == -1
