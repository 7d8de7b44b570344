"""Language jobs on real Slurm, served by real SGLang."""

import shutil

import pytest

from tests.conftest import CHECKOUT

pytestmark = [pytest.mark.slurm, pytest.mark.sglang, pytest.mark.timeout(1200)]


def test_gsm8k_trains_on_two_ranks(cluster, tiny_llama, sglang_python, gsm8k_data):
    rows = str(gsm8k_data / "train.jsonl")
    job = {
        "model": str(tiny_llama),
        "data": {"train": rows, "prompt_key": "question", "overlong": "skip"},
        "rollout": {
            "backend": "sglang:d1t1",
            "python": sglang_python,
            "reward": "gsm8k",
            "group_size": 2,
            "sampling": {"max_new_tokens": 16},
        },
        "trainer": {"steps": 3, "batch_size": 2, "zero": 2, "sbatch": {"nodes": 2}},
    }
    trial = cluster.trial(job)
    trial.cli("run", "job.yaml")
    assert trial.events("started")[0]["ranks"] == 2
    assert all(line["tokens"] for line in trial.lines("metrics"))
    trial.assert_completed(3)


def test_the_logprob_gap_is_small_until_updates_are_withheld(cluster, smollm, sglang_python):
    trial = cluster.trial({})
    shutil.copy(CHECKOUT / "jobs/arithmetic.yaml", trial.folder)
    shutil.copytree(CHECKOUT / "jobs/arithmetic", trial.folder / "arithmetic")
    settings = {
        "model": smollm,
        "run_dir": "run",
        "cluster.executor": "slurm",
        "rollout.backend": "sglang:d1t1",
        "rollout.python": sglang_python,
        "trainer.steps": 3,
        "trainer.batch_size": 2,
        # So that every step changes the weights, whatever its rewards.
        "trainer.entropy_weight": 0.01,
        "eval.every": 0,
        "callbacks": "[mine.py:Withhold]",
    }
    trial.cli("run", "arithmetic.yaml", *(f"{key}={value}" for key, value in settings.items()))
    *served, withheld = (line["logprob_gap"] for line in trial.lines("metrics"))
    assert max(served) < 1e-3 < withheld
    trial.assert_completed(3)
