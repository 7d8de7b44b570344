"""`hpc-rl doctor` and `hpc-rl init site` on real Slurm."""

import re

import pytest
import yaml

from tests.runs.trial import CARTPOLE

SETTINGS = [
    *("--conf", "PreemptMode=REQUEUE,GANG"),
    *("--conf", "PartitionName=frozen Nodes=ALL PriorityTier=1 PreemptMode=SUSPEND"),
    *("--conf", "PartitionName=small Nodes=n4 MaxTime=30 OverSubscribe=EXCLUSIVE"),
]

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.timeout(600),
    pytest.mark.parametrize("cluster", [SETTINGS], ids=["more partitions"], indirect=True),
]


def verdicts(trial, *arguments, status):
    """By verdict, what was said of each topic."""
    shown, found = trial.cli("doctor", *arguments, status=status).stdout, {}
    print(shown)
    for verdict, topic, text in re.findall(r"^(ok|note|FAIL) +(\w+): (.*(?:\n  .*)*)", shown, re.M):
        found.setdefault(verdict, {})[topic] = text
    assert not list(trial.folder.glob("**/.doctor-*"))
    return found


def test_a_sound_cluster_passes(cluster):
    found = verdicts(cluster.trial(CARTPOLE), "job.yaml", status=0)
    tried = {"interpreter", "scratch", "sbatch", "filesystem", "locks", "network", "collective"}
    assert found["ok"].keys() >= tried and "FAIL" not in found
    assert "5 s of notice" in found["note"]["preemption"]


def test_each_fault_is_named_with_a_fix(cluster):
    trial = cluster.trial({})
    (trial.folder / "sbatch").write_text("#!/bin/sh\necho not from here >&2; exit 1\n")
    (trial.folder / "sbatch").chmod(0o755)
    faults = [
        "cluster.interface=lo",
        'cluster.setup=[PATH="$PWD:$PATH"]',
        "cluster.sbatch.partition=frozen",
        "cluster.sbatch.gres=gpu:4",
        "rollout.python=/bin/false",
        "weights.scratch=$NO_SUCH_DISK/weights",
    ]
    said = verdicts(trial, *faults, status=1)
    assert "with bubblewrap" in said["ok"]["sandbox"]
    found = said["FAIL"]
    fixes = {topic: text.partition("->")[2] for topic, text in found.items()}
    expected = {
        "network": "cluster.interface",
        "sbatch": "cluster.jobs_may_submit",
        "preemption": "Use a partition that requeues",
        "GPUs": "Install a torch",
        "SGLang": "rollout.python",
        "scratch": "weights.scratch",
    }
    assert fixes.keys() == expected.keys()
    assert all(expected[topic] in fix for topic, fix in fixes.items())


def test_a_job_that_is_refused_or_never_gets_to_its_checks_is_explained(cluster):
    trial = cluster.trial({})
    broken = ["trainer.sbatch.partition=nowhere", "cluster.setup=[module load cuda || exit]"]
    found = verdicts(trial, *broken, status=1)["FAIL"]
    assert "invalid partition" in found["submission"]
    assert "module: command not found" in found["interpreter"]

    (private := cluster.folder / "private").mkdir()
    cluster.run("mount", "-t", "tmpfs", "tmpfs", private)
    found = verdicts(trial, f"cluster.runs={private}", "cluster.sbatch.partition=small", status=1)
    assert "compute nodes share" in found["FAIL"]["filesystem"]
    assert "one node" in found["note"]["network"]


def test_a_drafted_profile_is_the_default_and_slurm_takes_it(cluster):
    trial = cluster.trial(CARTPOLE)
    trial.cli("init", "site")
    print(text := (trial.folder / "site.yaml").read_text())
    share = {"cpus-per-gpu": "4", "mem-per-gpu": "64000M"}
    assert yaml.safe_load(text)["trainer"]["sbatch"] == share | {
        "partition": "high",
        "gpus-per-node": "1",
    }
    assert yaml.safe_load(text)["rollout"]["sbatch"] == share | {"partition": "low"}
    trial.cli("init", "site", status=2)

    trial.environment["HPC_RL_SITE"] = str(trial.workdir / "site.yaml")
    trainer, replicas = trial.cli("submit", "job.yaml", "--test-only").stdout.splitlines()
    assert trainer.endswith("partition high") and replicas.endswith("partition low")
