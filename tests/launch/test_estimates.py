import json
import re
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest

from hpc_rl.errors import BadInput
from hpc_rl.launch.dry_run import scripts_for
from hpc_rl.launch.estimates import describe_needs, disk_needed
from hpc_rl.launch.inputs import stage_inputs
from hpc_rl.spec.load import SHIPPED_JOBS, job_layers, load_job
from tests.lm.model.configs import QWEN3_8B, QWEN3_30B_A3B

BILLION = 10**9


def job(*settings):
    return job_layers({}, ["trainer.sbatch.gpus-per-node=8", *settings]).to_job()


@pytest.fixture
def plan_of(tmp_path):
    def plan_of(name, config, *settings):
        (tmp_path / "config.json").write_text(json.dumps(config))
        settings = [f"model={tmp_path}", "cluster.executor=slurm", *settings]
        return list(describe_needs(load_job(SHIPPED_JOBS / f"{name}.yaml", settings)))[-1]

    return plan_of


def test_the_disk_holds_each_checkpoint_and_export_that_is_kept():
    more = job("trainer.steps=100", "checkpoint.keep=3", "checkpoint.export_every=50")
    assert disk_needed(more, BILLION) - disk_needed(job(), BILLION) == (12 + 2 * 2) * BILLION


@pytest.mark.parametrize(
    ("name", "config"), [("reasoning-8b", QWEN3_8B), ("reasoning-30b-a3b", QWEN3_30B_A3B)]
)
def test_the_reasoning_jobs_fit_80_gigabytes_by_their_configs_alone(plan_of, name, config):
    plan = plan_of(name, config)
    assert "16,896 tokens, with activation checkpointing" in plan and "WARNING" not in plan


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        (["trainer.activation_checkpointing=false"], "trainer.activation_checkpointing=true"),
        (["trainer.sbatch.gpus-per-node=1"], "trainer.offload=optimizer"),
        (["cluster.gpu_memory=40G", "trainer.zero=1"], "trainer.zero=3"),
        (["cluster.gpu_memory=28G", "trainer.zero=3"], "trainer.sequence_parallel=2"),
        (["trainer.micro_batch_tokens=200000"], "trainer.micro_batch_tokens=16896"),
    ],
)
def test_a_trainer_that_cannot_fit_is_refused_with_settings_that_do(plan_of, settings, fix):
    with pytest.raises(BadInput, match=f"does not fit.*would fit with {fix}.$"):
        plan_of("reasoning-8b", QWEN3_8B, *settings)
    assert "WARNING" not in plan_of("reasoning-8b", QWEN3_8B, *settings, fix)


def test_a_range_of_nodes_begins_where_the_model_fits(plan_of, tmp_path):
    settings = ["trainer.sbatch.gpus-per-node=1", "trainer.sbatch.nodes=1-8"]
    assert "WARNING" not in plan_of("reasoning-8b", QWEN3_8B, *settings)
    settings += [f"model={tmp_path}", "cluster.executor=slurm"]
    script = scripts_for(load_job(SHIPPED_JOBS / "reasoning-8b.yaml", settings))[0]
    least = int(re.search(r"--nodes=(\d)-8", script)[1])
    assert "WARNING" not in plan_of(
        "reasoning-8b", QWEN3_8B, *settings, f"trainer.sbatch.nodes={least}"
    )
    assert least > 1


def test_a_model_that_will_not_fit_is_refused_before_it_is_downloaded(tmp_path, monkeypatch):
    said, size = [], shutil.disk_usage(tmp_path).total * 1000
    files = [SimpleNamespace(rfilename="model.safetensors", size=size)]
    listed = SimpleNamespace(siblings=files, safetensors=None)
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: listed)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: tmp_path / name)
    monkeypatch.delattr("hpc_rl.lm.prepare.fetch_model")
    settings = ["model=lab/giant", "data.train=lab/rows", "cluster.gpu_memory=80G"]

    with pytest.raises(BadInput, match="does not fit"):
        stage_inputs(job(*settings, f"run_dir={tmp_path}/run"), tmp_path, said.append)

    warnings = [line for line in said if line.startswith("WARNING")]
    fixes = ["checkpoint.keep", "cluster.cache", "t of rollout.backend"]
    assert all(fix in line for fix, line in zip(fixes, warnings, strict=True))
