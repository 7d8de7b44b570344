"""Loading a job, with its defaults and its site profile."""

import subprocess
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest

from hpc_rl.errors import BadInput
from hpc_rl.spec.job import Job
from hpc_rl.spec.load import load_job
from tests.spec.conftest import CONTROL, MINIMAL


def test_four_keys_make_a_language_job(read, folder):
    job = read()
    assert (job.family, job.name, job.run_dir) == ("lm", "job", str(folder.parent / "runs/job"))
    assert (job.model, job.data.train) == ("org/model", str(folder / "train.jsonl"))
    assert msgspec.json.decode(msgspec.json.encode(job), type=Job) == job


def test_two_keys_make_a_ppo_job(read):
    job = read(base=CONTROL)
    assert (job.trainer.algorithm, list(job.modules)) == ("ppo", ["default"])


def test_named_modules_replace_the_default_one(read):
    assert list(read("modules: {mine: {hidden: [8]}}", base=CONTROL).modules) == ["mine"]


def test_default_name_is_safe(folder):
    (folder / "-my job's $v1.2.yaml").write_text(MINIMAL)
    assert load_job(folder / "-my job's $v1.2.yaml").name == "my-job-s-v1.2"


def test_site_lies_beneath_the_file_for_both_families(read, folder):
    (folder / "site.yaml").write_text(
        f"rollout: {{python: {sys.executable}}}\n"
        "cluster: {sbatch: {A: lab, partition: gpu, mem: 4G}, setup: [module load cuda]}"
    )
    lines = "cluster: {site: site.yaml, sbatch: {p: debug, mem: false}}"
    for job in (read(lines), read(lines, base=CONTROL)):
        assert job.cluster.sbatch == {"account": "lab", "partition": "debug", "mem": False}
        assert job.cluster.setup == ["module load cuda"]
        assert job.rollout.python == (sys.executable if job.model else None)


def test_eval_sampling_takes_the_rest_from_training(read):
    job = read("eval: {sampling: {temperature: 0}}", "rollout.sampling.max_new_tokens=12")
    assert (job.eval.sampling.temperature, job.eval.sampling.max_new_tokens) == (0, 12)


def test_missing_file_points_to_the_starters(folder):
    with pytest.raises(BadInput, match="hpc-rl init arithmetic"):
        load_job("jobs/arithmetic.yaml")


def test_loading_imports_nothing_heavy():
    code = "import sys, hpc_rl.spec.overrides; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_mapping_loads_as_the_file_with_the_same_keys_does(read, folder, monkeypatch):
    job = read("  lr: 3e-6", "trainer.sbatch.time=12:00:00", "data.system=null", "name=no")
    monkeypatch.chdir(folder)
    mapping = {
        "name": "no",
        "run_dir": Path(job.run_dir),
        "model": job.model,
        "data": {"train": Path(job.data.train).name, "system": None},
        "rollout.reward": job.rollout.reward,
        "trainer": {"steps": np.int64(job.trainer.steps), "sbatch": {"time": "12:00:00"}},
    }
    assert load_job(mapping, ["trainer.lr=3e-6"]) == job
    looped = {}
    looped["self"] = looped
    for change, words in [
        ({"rollout.reward": len}, "rollout.reward is a builtin_function_or_method"),
        ({"trainer.lr": float("nan")}, "trainer.lr is"),
        ({"trainer.lrr": 1}, "Did you mean trainer.lr?$"),
        ({"trainer.clip": 0.1}, "trainer.clip does nothing"),
        ({"rollout.reward_kwargs": looped}, "nested at most"),
    ]:
        with pytest.raises(BadInput, match=f"^the job's mapping: .*{words.replace('?', '.')}"):
            load_job(mapping | change)
