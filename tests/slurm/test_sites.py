"""What real sites have: limits on jobs, broken nodes, several clusters and several login nodes."""

import os
import shutil
import signal
import subprocess

import pytest

from hpc_rl.rundir.layout import RunDir
from tests.runs.trial import CARTPOLE
from tests.slurm.cluster import TESTBED, job_ids

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(600)]

LIMITS = ("--accounting", "--conf", "AccountingStorageEnforce=limits")
BROKEN_ON_N1 = '[ "$SLURMD_NODENAME" != n1 ] || { echo no GPU was found; exit 1; }'
# An environment that can't be made on n1, where the login node's check of it succeeds.
NEEDS_A_GPU = """
import os, gymnasium

def make():
    assert os.environ.get("SLURMD_NODENAME") != "n1", "no GPU was found"
    return gymnasium.make("CartPole-v1")
"""


def from_host(trial, cluster, host):
    trial.launcher = [TESTBED, "exec", cluster.folder, host]


def held(cluster, /, **changes):
    return cluster.trial(CARTPOLE, trainer={"sbatch": {"hold": True}}, **changes)


@pytest.mark.parametrize("cluster", [LIMITS], ids=["limits"], indirect=True)
def test_under_a_limit_on_submitted_jobs_replicas_come_before_the_successor(cluster):
    def allow(jobs):
        cluster.run("sacctmgr", "-i", "modify", "user", "root", "set", f"MaxSubmitJobs={jobs}")

    trial = cluster.trial(CARTPOLE, trainer={"steps": 200})
    allow(2)
    trial.pace("slow")
    trial.cli("submit", "job.yaml")
    trial.until_step(1)
    trial.kill("rollout")
    trial.until(lambda: len(job_ids(trial, "rollout")) == 2, limit=90)

    allow(3)
    trial.until(lambda: trial.cli("resume", "run") and len(cluster.queue(trial)) == 3)
    trial.cli("scale", "run", 2)
    assert sum("_" in job for job, _ in cluster.queue(trial)) == 2
    cluster.until_completed(trial, 200)
    assert len(trial.events("started")) == 1
    allow(-1)


def test_jobs_whose_set_up_fails_on_a_node_move_to_others_by_themselves(cluster):
    site = {"setup": [BROKEN_ON_N1], "sbatch": {"exclude": "n2"}}
    trial = cluster.trial(CARTPOLE, cluster=site, trainer={"max_crashes": 2})
    trial.pace("hold-1")
    trial.cli("submit", "job.yaml")
    trial.until_step(1)
    assert any("New jobs avoid n1 until" in line for line in trial.status()["warnings"])
    assert {nodes for (nodes,) in cluster.queue(trial, "%x")} == {"n[1-2]"}
    cluster.until_completed(trial, 12)
    assert [event["nodes"] for event in trial.events("node_avoided")] == ["n1"]


def test_a_replica_that_cannot_start_on_a_node_moves_and_a_trainer_tied_to_it_stays(cluster):
    trial = cluster.trial(
        CARTPOLE,
        env={"id": "needs_a_gpu.py:make"},
        trainer={"sbatch": {"nodelist": "n1"}},
        rollout={"restarts": 1},
    )
    (trial.folder / "needs_a_gpu.py").write_text(NEEDS_A_GPU)
    trial.pace("hold-1")
    trial.cli("submit", "job.yaml")
    trial.until_step(1)
    assert trial.events("replica_joined")[-1]["host"] == "n2"
    assert sorted(cluster.queue(trial, "%T %n %x")) == [
        ["PENDING", "n1"],
        ["RUNNING", "n1"],
        ["RUNNING", "n1"],
    ]
    cluster.until_completed(trial, 12)


@pytest.mark.parametrize("holder", ["replica", "trainer"])
def test_a_replica_goes_back_to_a_suspect_node_when_the_run_holds_all_the_others(cluster, holder):
    replicas, trainer, rollout = {
        "replica": (2, {"nodelist": "n4"}, {"exclude": "n3,n4", "gpus-per-node": 4}),
        "trainer": (1, {"nodelist": "n[3-4]", "nodes": 2, "exclusive": True}, {"exclude": "n2"}),
    }[holder]
    fails_once = '[ "$SLURMD_NODENAME" != n1 ] || ! mkdir failed || exit 1'
    trial = cluster.trial(
        CARTPOLE,
        trainer={"sbatch": trainer},
        rollout={"backend": f"torch:d{replicas}", "sbatch": rollout},
        cluster={"setup": [fails_once]},
    )
    trial.pace("hold-1")
    trial.cli("submit", "job.yaml")
    trial.until(lambda: len(job_ids(trial, "rollout")) == replicas)
    assert any("New jobs avoid n1" in line for line in trial.status()["warnings"])
    cluster.until_completed(trial, 12)


def test_a_run_whose_set_up_fails_on_its_only_node_fails_with_the_log(cluster):
    site = {"setup": [BROKEN_ON_N1], "sbatch": {"exclude": "n[2-4]"}, "layout": "colocated"}
    trial = cluster.trial(CARTPOLE, cluster=site, trainer={"max_crashes": 2})
    trial.cli("submit", "job.yaml")
    trial.until(lambda: not cluster.queue(trial))
    status = trial.status()
    assert status["state"] == "failed" and "no GPU was found" in status["reason"]
    assert len(list(trial.run.glob("logs/trainer/*"))) == 2


@pytest.fixture
def other_default(cluster):
    """A slurm.conf whose default cluster is another, which has no node that is up."""
    folder = cluster.folder / "front"
    (folder / "state").mkdir(parents=True)
    shutil.copy(cluster.folder / "gres.conf", folder)
    own = {
        "ClusterName": "front",
        "SlurmctldPort": 6827,
        "SlurmdPort": 6828,
        "StateSaveLocation": folder / "state",
        "SlurmctldPidFile": folder / "pid",
        "SlurmctldLogFile": folder / "log",
    }
    lines = (cluster.folder / "slurm.conf").read_text().splitlines()
    lines = [line for line in lines if line.partition("=")[0] not in own]
    lines += [f"{name}={value}" for name, value in own.items()]
    (folder / "slurm.conf").write_text("\n".join([*lines, ""]))
    setting = f"SLURM_CONF={folder}/slurm.conf"
    subprocess.run([TESTBED, "exec", cluster.folder, "login", "env", setting, "slurmctld"])
    return setting


@pytest.mark.parametrize("cluster", [("--accounting",)], ids=["accounting"], indirect=True)
def test_every_command_of_a_run_goes_to_the_cluster_that_it_was_submitted_to(
    cluster, other_default
):
    by_variable = cluster.trial(CARTPOLE)
    by_option = held(cluster, cluster={"sbatch": {"clusters": "testbed"}})
    for trial in (by_variable, by_option):
        trial.launcher = [*trial.launcher, "env", other_default]
    by_option.cli("submit", "job.yaml")
    assert [job["state"] for job in by_option.status()["jobs"]] == ["PENDING"] * 2
    assert len(cluster.queue(by_option)) == 2
    by_option.cli("cancel", "run")
    assert cluster.queue(by_option) == []

    trial = by_variable
    trial.pace("hold-1")
    trial.environment["SLURM_CLUSTERS"] = "testbed"
    trial.cli("submit", "job.yaml")
    assert cluster.queue(trial)
    del trial.environment["SLURM_CLUSTERS"]
    trial.until_step(1)
    trial.cli("resume", "run", "rollout.backend=torch:d2")
    assert len(trial.status()["jobs"]) == len(cluster.queue(trial)) == 4
    cluster.until_completed(trial, 12)
    assert cluster.run("env", other_default, "squeue", "--noheader", "--states=all") == ""


def test_a_local_run_is_left_alone_from_another_host_until_it_has_died(cluster):
    trial = cluster.trial(CARTPOLE, cluster={"silence_limit": 10})
    trial.pace("hold-2")
    trial.cli("submit", "job.yaml", "cluster.executor=local")
    trial.until_step(2)
    processes = trial.processes("trainer") + trial.processes("rollout")

    from_host(trial, cluster, "n1")
    status = trial.status()
    assert (status["state"], status["warnings"]) == ("running", [])
    assert "It runs on login" in status["reason"]
    trial.cli("resume", "run", "--if-interrupted")
    for command in (["resume", "run"], ["scale", "run", 2]):
        assert "It runs on login" in trial.cli(*command, status=2).stderr
    assert trial.processes("trainer") + trial.processes("rollout") == processes

    trial.kill_everything()
    trial.pace(None)
    trial.cli("resume", "run")
    trial.cli("wait", "run")
    trial.assert_completed(12)
    assert [event["host"] for event in trial.events("started")] == ["login", "n1"]


def test_cancel_ends_the_jobs_of_a_moved_run_but_never_of_a_copys_original(cluster):
    trial = held(cluster)
    trial.cli("submit", "job.yaml")
    shutil.copytree(trial.run, trial.folder / "copy")
    trial.cli("cancel", "copy")
    assert len(cluster.queue(trial)) == 2

    cluster.run("mv", trial.workdir / "run", trial.workdir / "moved")
    trial.cli("cancel", "moved")
    assert cluster.queue(trial) == []


@pytest.mark.parametrize("cluster", [("--conf", "MaxJobCount=3")], ids=["three"], indirect=True)
def test_submit_names_a_full_queue_and_leaves_nothing(cluster):
    # Slurm keeps one place free.
    for _ in range(2):
        cluster.run("sbatch", "--hold", "--output=/dev/null", "--wrap=true")
    trial = cluster.trial(CARTPOLE)
    said = trial.cli("submit", "job.yaml", status=2).stderr
    assert "MaxJobCount" in said and "trainer.sbatch" not in said
    assert not trial.run.exists()


def test_a_submission_that_times_out_says_so_and_is_taken_up_by_the_next(cluster):
    trial = held(cluster)
    # slurmctld freezes between squeue and sbatch, and finds the request when it wakes.
    (sbatch := trial.folder / "sbatch").write_text(
        f'#!/bin/sh\nkill -STOP $(cat {cluster.folder}/slurmctld.pid)\nexec /usr/bin/sbatch "$@"\n'
    )
    sbatch.chmod(0o755)
    trial.environment["PATH"] = f"{trial.workdir}:{os.environ['PATH']}"
    try:
        said = trial.cli("submit", "job.yaml", status=2).stderr
    finally:
        cluster.daemon("login", "slurmctld").send_signal(signal.SIGCONT)
    assert "Waiting for Slurm to answer sbatch" in said
    assert "timed out" in said and "trainer.sbatch" not in said

    trial.environment["PATH"] = os.environ["PATH"]
    trial.cli("submit", "job.yaml")
    assert sorted("_" in job for job, _ in cluster.queue(trial)) == [False, True]


def test_a_suspended_trainer_is_shown_as_suspended_and_keeps_its_replica(cluster):
    trial = cluster.trial(
        CARTPOLE, trainer={"steps": 60}, rollout={"restarts": 0}, cluster={"silence_limit": 5}
    )
    trial.pace("slow")
    job, _ = trial.cli("submit", "job.yaml", "--parsable").stdout.split()
    trial.until_step(1)
    cluster.run("scontrol", "suspend", job)
    assert f"job {job} is suspended" in trial.status()["reason"]

    # The replica asks Slurm every 15 s, which is as long as a replica may stay away.
    state = RunDir(trial.run).state
    asked_twice = state.serial() + 2
    trial.until(lambda: state.serial() >= asked_twice)
    cluster.run("scontrol", "resume", job)
    trial.until_step(trial.step + 6)
    cluster.until_completed(trial, 60)
    assert len(set(job_ids(trial, "rollout"))) == 1
