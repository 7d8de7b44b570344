"""Language jobs on real Slurm, served by real SGLang."""

import shutil

import pytest

from tests.conftest import CHECKOUT

pytestmark = [pytest.mark.slurm, pytest.mark.sglang, pytest.mark.timeout(1200)]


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
