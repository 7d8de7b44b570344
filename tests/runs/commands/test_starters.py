"""Every starter passes `hpc-rl check`, and its own code runs, on a tiny model in place of its own.

tests/slurm/test_gsm8k.py does both for gsm8k, which needs a cluster. The reasoning jobs need
GPUs, so tests/launch/test_estimates.py only checks that they fit.
"""

import json
import math
import re

import pytest

from hpc_rl.cli.init import starter_names

EVALUATED = ["calculator", "fan-out", "openai-agent", "judge", "code"]
# By tests/test_install.py, test_training.py and services/test_runs.py.
TRAINED_ELSEWHERE = ["arithmetic", "cartpole", "distill", "game"]
LOCAL = [name for name in starter_names() if not name.startswith(("gsm8k", "reasoning-"))]


@pytest.mark.parametrize("name", LOCAL)
def test_a_starter_is_sound_and_runs(trial_of, smollm, tiny_llama, name):
    trial, job = trial_of({}), f"{name}.yaml"
    trial.cli("init", name)
    if (trial.folder / name / "first.yaml").exists():
        trial.cli("run", f"{name}/first.yaml", "trainer.steps=1", "eval.every=0")
    is_language = "\nmodel:" in (trial.folder / job).read_text()
    own, tiny = ([f"model={model}"] * is_language for model in (smollm, tiny_llama))
    # A served model is downloaded too, unless it is replaced.
    for served in re.findall(r"^serve:\n  (\w+):", (trial.folder / job).read_text(), re.MULTILINE):
        own.append(f"serve.{served}.model={smollm}")
        tiny.append(f"serve.{served}.model={tiny_llama}")
    assert f"{job} is sound" in trial.cli("check", job, *own).stdout

    if name in EVALUATED:
        metrics = json.loads(trial.cli("eval", job, *tiny, "--limit", 2, "--json").stdout)
        assert (metrics["count"], metrics["rejected"]) == (8, 0)
    elif name not in TRAINED_ELSEWHERE:
        trial.cli("run", job, *tiny, "trainer.steps=1", "eval.every=0", "run_dir=run")
        (line,) = trial.lines("metrics")
        assert math.isfinite(line["loss"]) and (trial.run / "final").is_dir()
