import json
import os
import shlex
import subprocess
import sys

import pytest

from hpc_rl.cluster.job_env import clean_environment
from hpc_rl.launch.dry_run import scripts_for
from hpc_rl.spec.load import load_job

JOB = """\
model: org/model
data: {train: train.jsonl}
rollout: {backend: "sglang:d2t2", reward: gsm8k}
trainer:
  steps: 3
  sbatch: {time: 12:00:00, nodes: 2, gres: "gpu:4", partition: no, exclusive: true}
cluster:
  executor: slurm
  sbatch: {account: 0123}
"""
AWKWARD = """a b'c"d;$(touch ran)`touch ran`#*"""
STAND_IN = """\
#!{python} -S
import json, os, sys
print(json.dumps([sys.argv[1:], os.getcwd(), dict(os.environ)]))
"""


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    (tmp_path / AWKWARD).mkdir()
    monkeypatch.chdir(tmp_path / AWKWARD)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "train.jsonl").touch()

    def dry_run(*overrides, lines=""):
        (tmp_path / "job.yaml").write_text(JOB + lines)
        return scripts_for(load_job(tmp_path / "job.yaml", overrides))

    return dry_run


def options(script):
    lines = (shlex.split(line)[1:] for line in script.splitlines() if line.startswith("#SBATCH"))
    return {name[2:]: value for name, _, value in (word.partition("=") for (word,) in lines)}


def test_options_arrive_as_typed_with_none_that_a_site_might_refuse(dry_run):
    trainer, replicas = map(options, dry_run())
    for each in (trainer, replicas):
        for ours in ("job-name", "output", "open-mode", "comment"):
            del each[ours]
    typed = {"time": "12:00:00", "nodes": "2", "gres": "gpu:4", "partition": "no", "exclusive": ""}
    assert trainer == typed | {"account": "0123", "ntasks-per-node": "4"}
    shape = {"array": "0-1", "nodes": "1", "ntasks": "1", "gpus-per-node": "2"}
    shape |= {"cpus-per-gpu": "4", "mem-per-gpu": "32G"}
    assert replicas == shape | {"account": "0123", "dependency": "after:TRAINER_JOB_ID"}


def test_a_plugins_option_keeps_its_underscores(dry_run):
    assert options(dry_run("trainer.sbatch.gpu_cmode=shared")[0])["gpu_cmode"] == "shared"


def test_a_dry_run_writes_nothing(dry_run):
    dry_run()
    assert os.listdir() == []


@pytest.mark.parametrize("executor", ["slurm", "local"])
def test_shell_characters_in_paths_names_and_values_stay_text(
    dry_run, tmp_path, monkeypatch, executor
):
    for program in ("srun", "python"):
        (tmp_path / program).write_text(STAND_IN.format(python=sys.executable))
        (tmp_path / program).chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    value, quoted = AWKWARD + "\ntouch ran", json.dumps(AWKWARD)
    script, _ = dry_run(
        f"cluster.executor={executor}",
        f"trainer.sbatch.comment={quoted}",
        f"trainer.sbatch.job-name={quoted}",
        lines=f"  env: {{NOTE: {json.dumps(value)}}}\n",
    )
    allocation = {"SLURM_CPUS_ON_NODE": "8", "SLURM_JOB_NUM_NODES": "2"}
    printed = subprocess.check_output(
        ["bash", "-c", script], cwd=tmp_path, env={"PATH": f"{tmp_path}:{os.defpath}", **allocation}
    )
    arguments, folder, environment = json.loads(printed)
    assert arguments[-2:] == ["trainer", str(tmp_path / AWKWARD / "runs/job")]
    assert (folder, environment["NOTE"]) == (str(tmp_path / AWKWARD), value)
    assert list(tmp_path.rglob("ran")) == []
    assert executor == "local" or options(script)["comment"].startswith(f"{AWKWARD} hpc-rl=/")


def test_a_secret_passed_on_by_its_name_is_in_no_script(dry_run, monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", "made-up-token")
    for executor in ("slurm", "local"):
        scripts = dry_run(f"cluster.executor={executor}", lines="  env: {LAB_TOKEN: null}\n")
        assert "made-up-token" not in "".join(scripts)
    assert clean_environment()["LAB_TOKEN"] == "made-up-token"


def test_an_enclosing_allocation_changes_no_jobs_shape(dry_run, monkeypatch):
    def shapes():
        return [options(script) | {"job-name": ""} for script in dry_run()]

    outside = shapes()
    inherited = ["SLURM_JOB_ID", "SLURM_NTASKS", "SBATCH_GRES", "SRUN_CPUS_PER_TASK", "RANK"]
    inherited += ["WORLD_SIZE", "MASTER_PORT", "PMI_RANK", "CUDA_VISIBLE_DEVICES", "TMPDIR"]
    for name in (*inherited, "SLURM_CONF"):
        monkeypatch.setenv(name, "7")
    assert shapes() == outside
    assert clean_environment().keys() & {*inherited, "SLURM_CONF"} == {"SLURM_CONF"}
