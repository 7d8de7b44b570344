"""Headers as people write them at computing centres, beside what plain sbatch makes of them.

They are cut down to the testbed's nodes of 16 CPUs and 4 GPUs. Our scripts run as they are, but
with a program in Python's place that says where its task is.
"""

import re
import sys
import time

import pytest

from hpc_rl.launch.dry_run import scripts_for
from hpc_rl.rundir.layout import RunDir
from hpc_rl.spec.load import job_layers

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(300)]

HEADERS = {
    "torchrun, as on LUMI": "nodes=2 ntasks-per-node=1 gpus-per-node=4 cpus-per-task=12 mem=48G",
    "whole nodes, as on LUMI": "nodes=1 ntasks=1 gpus-per-task=4 cpus-per-task=8 exclusive mem=0",
    "a local disk, as on Puhti": "nodes=2 ntasks-per-node=1 cpus-per-task=8 gres=gpu:4,nvme:35",
    "a total of tasks, as on Puhti": "nodes=3 ntasks=12 cpus-per-task=2 gres=gpu:4,nvme:200",
    "GPU memory, as on Euler": "ntasks=1 cpus-per-task=4 mem-per-cpu=2G gpus=1 gres=gpumem:20g",
    "tasks for cores, as on Euler": "ntasks=10 mem-per-cpu=1G gpus=1 gres=gpumem:20g",
    "a task a GPU, as on Perlmutter": "nodes=2 ntasks-per-gpu=1 gpus-per-node=4",
    "a task a GPU, as on Isambard": "gpus=2 ntasks-per-gpu=1 cpus-per-gpu=3",
    "a GPU a task, as on Alps": "nodes=2 ntasks-per-node=4 gpus-per-task=1",
    "a total on two nodes, as on Bridges-2": "nodes=2 gpus=8",
    "a total that no node holds": "gpus=8",
    "a total that fills no two nodes": "gpus=6 cpus-per-gpu=2 mem-per-gpu=1G",
    "a rank a GPU, as on Setonix": "nodes=1 exclusive ntasks-per-node=4 gpus-per-node=4",
    "nodes by their tasks": "ntasks=4 ntasks-per-node=2 gres=gpu:2 cpus-per-task=4 mem=6G",
    "CPUs by the GPU, and a local disk": "nodes=2 gres=gpu:2,nvme:35 cpus-per-gpu=3",
    "nodes by their names": "nodelist=n[2-3] gres=gpu:2",
}
SHOW = "scontrol --details show job $SLURM_JOB_ID"
TASK = '#!/bin/sh\necho "task on $SLURMD_NODENAME sees $CUDA_VISIBLE_DEVICES"\n'


@pytest.fixture
def scripts(tmp_path, monkeypatch):
    (python := tmp_path / "python").write_text(TASK)
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    RunDir(tmp_path / "run").make_folders()

    def scripts(*settings, **headers):
        for role, header in headers.items():
            words = (word if "=" in word else f"{word}=true" for word in header.split())
            settings += tuple(f"{role}.sbatch.{word}" for word in words)
        common = ["cluster.executor=slurm", f"run_dir={tmp_path}/run", f"cluster.setup=['{SHOW}']"]
        return scripts_for(job_layers({}, [*common, *settings]).to_job())

    return scripts


def printed_by(cluster, folder, script):
    """All the job's logs, once it has ended."""
    (folder / "script").write_text(re.sub(r"#SBATCH --dependency.*\n", "", script))
    job = cluster.run("sbatch", "--parsable", folder / "script")
    while cluster.run("squeue", "--noheader", "--jobs", job):
        time.sleep(0.1)
    return "".join(log.read_text() for log in folder.glob(f"run/logs/*/{job}_*"))


def plain(folder, header):
    """With our defaults, unless the header names memory or CPUs, which ten tasks do too."""
    defaults = {"cpus-per-|ntasks=10": "cpus-per-gpu=4", "mem[-=]": "mem-per-gpu=32G"}
    added = [each for sign, each in defaults.items() if not re.search(f"{sign}|exclusive", header)]
    options = [*header.split(), *added, f"output={folder}/run/logs/trainer/%j_plain"]
    return "\n".join(["#!/bin/sh", *(f"#SBATCH --{option}" for option in options), SHOW, ""])


def allocation(printed):
    figures = dict(re.findall(r"\b(NumNodes|NumCPUs|JOB_GRES)=(\S+)", printed))
    return {
        "nodes": int(figures["NumNodes"]),
        "cpus": int(figures["NumCPUs"]),
        "gres": figures["JOB_GRES"],
        "memory": re.search(r"TRES=.*?mem=(\w+)", printed)[1],
    }


@pytest.mark.parametrize("header", HEADERS.values(), ids=HEADERS)
def test_the_trainer_gets_what_sbatch_would_and_each_gpu_has_a_rank(
    cluster, scripts, tmp_path, header
):
    expected = allocation(printed_by(cluster, tmp_path, plain(tmp_path, header)))
    printed = printed_by(cluster, tmp_path, scripts(trainer=header)[0])
    gpus = int(re.search(r"\bgpu:(\d+)", expected["gres"])[1])
    assert allocation(printed) == expected

    tasks = re.findall(r"task on (\w+) sees (\S+)", printed)
    held = {(node, gpu) for node, seen in tasks for gpu in seen.split(",")}
    assert sorted(node for node, _ in tasks) == sorted(node for node, _ in held)
    assert len(tasks) == gpus
    if "gpus-per-task=1" not in header:
        # NCCL needs each rank to see the GPUs of its node's other ranks.
        assert len(set(tasks)) == expected["nodes"]


@pytest.mark.parametrize(
    ("header", "for_sbatch"),
    [
        ("gres=gpumem:20g", "gres=gpumem:20g gpus-per-node=2"),
        ("gres=nvme:35 cpus-per-gpu=3", "gres=nvme:35 gpus-per-node=2 cpus-per-gpu=3"),
        ("gpus=2 ntasks-per-gpu=1 cpus-per-task=3", "nodes=1 gpus=2 ntasks=2 cpus-per-task=3"),
    ],
)
def test_a_replica_gets_its_gpus_and_what_sbatch_would_give_beside_them(
    cluster, scripts, tmp_path, header, for_sbatch
):
    expected = allocation(printed_by(cluster, tmp_path, plain(tmp_path, for_sbatch)))
    _, script = scripts("rollout.backend=sglang:d1t2", rollout=header)
    printed = printed_by(cluster, tmp_path, script)
    assert allocation(printed) == expected
    assert re.findall(r"task on \w+ sees (\S+)", printed) == ["0,1"]


def test_a_total_of_gpus_is_laid_out_the_same_in_a_heterogeneous_job(cluster, scripts, tmp_path):
    (script,) = scripts("cluster.layout=het", "rollout.sbatch.nodelist=n4", trainer="gpus=6")
    tasks = re.findall(r"task on n[1-3] sees (\S+)", printed_by(cluster, tmp_path, script))
    assert sorted(tasks) == ["0,1"] * 2 + ["0,1,2,3"] * 4


def test_the_trainers_options_do_not_reach_the_replicas_of_a_heterogeneous_job(
    cluster, scripts, tmp_path
):
    reserved = ["ReservationName=kept", "Nodes=n4", "Users=root", "StartTime=now", "Duration=9"]
    cluster.run("scontrol", "create", "reservation", *reserved)
    (script,) = scripts("cluster.layout=het", trainer="exclude=n1,n2 reservation=kept hold")
    (tmp_path / "script").write_text(script)
    job = cluster.run("sbatch", "--parsable", tmp_path / "script")
    shown = cluster.run("scontrol", "show", "job", job)
    assert re.findall(r"ExcNodeList=(\S*)", shown) == ["n[1-2]", ""]
    assert re.findall(r"Reservation=(\S*)", shown) == ["kept"]
