"""What users of sbatch and salloc expect, and what they expect of each other."""

import json
import os
import subprocess
import sys
import time

import pytest

from tests.runs.trial import CARTPOLE
from tests.slurm.cluster import TESTBED

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(600)]

MAIN = "from hpc_rl.cli.main import main; main()"
FINDING = """
from hpc_rl.cluster.slurm.queue import run_of_job, runs_in_queue
print(*runs_in_queue(), run_of_job("{job}"), run_of_job("999"))
"""
DIALLING = """
import asyncio, sys
from hpc_rl.rollout.protocol import wire
from hpc_rl.rundir.layout import RunDir

async def dial(address, secret):
    try:
        async with wire.dial(address, "replica", secret):
            print("in")
    except wire.Disconnected:
        print("out")

own, other = map(RunDir, sys.argv[1:])
for run in (own, other):
    asyncio.run(dial(run.heartbeat.resolve().address, own.secret()))
"""
COUNTING = '#!/bin/sh\necho >> "$HOME/asked"\nexec /usr/bin/"${0##*/}" "$@"\n'


@pytest.mark.new_cluster
def test_sbatchs_flags_reach_each_run_of_a_sweep(cluster):
    trial = cluster.trial(CARTPOLE, rollout={"sbatch": {"partition": "low", "time": 9}})
    answer = trial.cli("submit", "job.yaml", "--test-only", "-p", "grace").stdout
    assert answer.count("in partition grace") == 2 and not trial.run.exists()
    assert (
        "invalid partition"
        in trial.cli("submit", "job.yaml", "--test-only", "-pno", status=2).stderr
    )
    said = trial.cli("submit", "job.yaml", "--sweep", "env.id=CartPole-v1,Nope-v0", status=2).stderr
    assert "Nope" in said and not list(trial.folder.glob("run*"))
    assert cluster.run("squeue", "--noheader", "--states=all") == ""

    first = cluster.run("sbatch", "--parsable", "--hold", "--output=/dev/null", "--wrap=true")
    flags = ["-p", "grace", "-A", "lab", "-t", "1:00:00", "-J", "mine", "-d", f"afterok:{first}"]
    sweep = ["--sweep", "trainer.lr=1e-3,3e-3", "--parsable", "--wait"]
    waiting = trial.start("submit", "job.yaml", *flags, *sweep, stdout=subprocess.PIPE)
    jobs = [waiting.stdout.readline().strip() for _ in range(4)]
    rows = cluster.run("squeue", "-h", "-j", ",".join(jobs), "-o", "%.5j %P %a %l %E").splitlines()
    waits = [f"afterok:{first}", f"after:{jobs[0]}", f"afterok:{first}", f"after:{jobs[2]}"]
    assert sorted(rows) == sorted(f"mine- grace lab 1:00:00 {wait}(unfulfilled)" for wait in waits)
    runs = [trial.workdir / f"run-lr-{rate}" for rate in ("1e-3", "3e-3")]
    assert "lr: 0.003" in (trial.folder / runs[1].name / "job.yaml").read_text()
    found = cluster.run(sys.executable, "-c", FINDING.format(job=f"{jobs[3]}_0"))
    assert found.split() == [*map(str, runs), str(runs[1]), "None"]

    for run in runs:
        assert waiting.poll() is None
        trial.cli("cancel", run)
    assert (waiting.communicate()[0], waiting.returncode) == ("", 1)


@pytest.mark.new_cluster
def test_a_run_uses_an_allocation_or_is_submitted_from_one_unchanged(cluster):
    trial = cluster.trial(CARTPOLE, rollout={"backend": "torch:d1", "sbatch": {"gpus-per-node": 1}})
    inside = ["--nodes=2", "--ntasks-per-node=2", "--gpus-per-node=1", "--no-bell"]
    trial.launcher = [*trial.launcher, "salloc", *inside]
    held = "cluster.executor=allocation"
    refusal = trial.cli("run", "job.yaml", held, "rollout.backend=torch:d3", status=2).stderr
    assert "needs 3 GPU(s), but allocation 1 has 2" in refusal

    trial.pace("hold-3")
    trial.follow(held)
    trial.until_step(3)
    assert cluster.run("squeue", "--noheader", "--format=%i") == "2"
    assert len(cluster.run("squeue", "--noheader", "--steps").splitlines()) == 2
    trial.kill("trainer")
    trial.finish()
    assert [event["host"] in ("n1", "n2") for event in trial.events("started")] == [True] * 2

    trial.cli("submit", "job.yaml", "run_dir=queued", "--hold")
    shapes = sorted(cluster.queue(trial, "%D %C %b"))
    assert shapes == [["1", "1", "N/A"], ["1", "1", "gres:gpu:1"]]
    trial.launcher = trial.launcher[: -len(inside) - 1]
    trial.assert_completed(12)


@pytest.mark.new_cluster
def test_two_users_share_a_node_and_neither_can_drive_the_others_run(cluster):
    python, began = cluster.publish_python(), time.monotonic()
    (counting := cluster.folder / "counting").mkdir()
    for name in ("squeue", "sacct", "sbatch", "scancel", "scontrol"):
        (counting / name).write_text(COUNTING)
        (counting / name).chmod(0o755)
    site = {"sbatch": {"nodelist": "n1"}, "setup": [f"PATH={counting}:$PATH"]}
    trials = {user: cluster.trial(CARTPOLE, cluster=site) for user in ("alice", "bob")}

    def does(user, *command):
        inside = [*cluster.as_user(user), "env", f"--chdir={trials[user].workdir}", *python]
        whole = [TESTBED, "exec", cluster.folder, "login", *inside, *command]
        return subprocess.run(whole, capture_output=True, text=True)

    for uid, (user, trial) in enumerate(trials.items(), 61001):
        trial.pace("hold-2")
        os.chown(trial.folder, uid, -1)
        done = does(user, "-c", MAIN, "submit", "job.yaml", "--mail-type=END,FAIL")
        assert done.returncode == 0, done.stderr
    for trial in trials.values():
        trial.until_step(2)
        assert [job["state"] for job in trial.status()["jobs"]] == ["RUNNING", "PENDING", "RUNNING"]

    for user, other in (("alice", trials["bob"]), ("bob", trials["alice"])):
        run = other.workdir / "run"
        assert does(user, "-c", DIALLING, "run", run).stdout.split() == ["in", "out"]
        assert "PermissionError" in does(user, "-c", f"open('{run}/state/secret')").stderr
        assert "PermissionError" in does(user, "-c", f"open('{run}/weights/x', 'w')").stderr
        assert "Permission denied" in does(user, "-c", MAIN, "cancel", run).stderr
        secret = (other.run / "state/secret").read_text()
        told = [" ".join([*each.cmdline(), *each.environ().values()]) for each in other.processes()]
        told += [log.read_text() for log in other.run.glob("logs/*/*")]
        assert not any(secret in text for text in told)
    alice = trials["alice"]
    for where in ("--queue", cluster.folder / "shared"):
        seen = json.loads(alice.cli("runs", where, "--json").stdout)
        assert [(run["user"], run["path"], run["state"]) for run in seen] == [
            (user, str(trial.workdir / "run"), "running") for user, trial in trials.items()
        ]
    assert f"The run is in {alice.workdir}/run" in alice.cli("status", 1).stdout

    for user, trial in trials.items():
        cluster.until_completed(trial, 12)
        asked = (cluster.folder / "home" / user / "asked").read_text().count("\n")
        assert 3 <= asked <= 8 + (time.monotonic() - began) / 15
    mail = (cluster.folder / "log/mail").read_text().splitlines()
    assert len(mail) == 2 and all("-trainer Ended" in subject for subject in mail)
