"""Runs that go on by themselves on real Slurm. After `submit`, these tests only look at them."""

import signal
import sys

import pytest

from tests.runs.trial import CARTPOLE
from tests.slurm.cluster import job_ids

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(600)]

STEPS = 300
# It notes its arguments, and hides Slurm's commands as an image would.
CONTAINER_RUNTIME = """#!/bin/sh
echo "$*" >> contained
while [ "${1%.sif}" = "$1" ]; do shift; done
shift
PATH=/nowhere exec "$@"
"""


def under_way(cluster, /, trainer, rollout, max_crashes=1, **changes):
    """By default the run would fail if it took a preemption for a crash."""
    trial = cluster.trial(
        CARTPOLE,
        trainer={"steps": STEPS, "max_crashes": max_crashes, "sbatch": trainer},
        rollout={"sbatch": rollout},
        **changes,
    )
    trial.pace("slow")
    trial.cli("submit", "job.yaml")
    trial.until_step(2)
    return trial


def until_back(trial, role, starts):
    trial.until(lambda: len(job_ids(trial, role)) >= starts)
    trial.until_step(trial.step + 4)


@pytest.mark.parametrize(
    ("cluster", "partition"),
    [
        ((), "low"),
        ((), "grace"),
        (("--conf", "SlurmctldParameters=preempt_send_user_signal"), "low"),
    ],
    ids=["low", "grace", "user signal"],
    indirect=["cluster"],
)
def test_a_preempted_trainer_comes_back_to_the_same_replica(cluster, partition, request):
    notice = {"signal": "USR2@30"} if "signal" in request.node.name else {}
    trainer = {"partition": partition, "exclude": "n3,n4", **notice}
    trial = under_way(cluster, trainer, {"nodelist": "n3"})
    cluster.take(trial.status()["trainer"]["host"])
    until_back(trial, "trainer", 2)

    assert cluster.until_completed(trial, STEPS)["reissued"] == 0
    assert trial.events("preempted") and not trial.events("replica_back")
    assert [event["replay"] for event in trial.events("resumed")] == [0]
    assert len(set(job_ids(trial, "rollout"))) == 1


def test_a_preempted_array_task_comes_back(cluster):
    trial = under_way(cluster, {"nodelist": "n1"}, {"exclude": "n1"})
    cluster.take(trial.events("replica_joined")[0]["host"])
    until_back(trial, "rollout", 2)
    cluster.until_completed(trial, STEPS)
    assert len(trial.events("started")) == 1


@pytest.mark.parametrize("role", ["trainer", "rollout"])
def test_a_run_outlives_a_node_that_crashes_and_boots(cluster, role):
    trial = under_way(
        cluster,
        {"nodelist": "n1"},
        {"nodelist": "n2"},
        max_crashes=3,
        cluster={"silence_limit": 10},
    )
    node = "n1" if role == "trainer" else "n2"
    cluster.control("crash", node)
    cluster.control("boot", node)
    until_back(trial, role, 2)
    cluster.until_completed(trial, STEPS)


def test_a_replica_that_went_silent_with_the_trainer_is_not_given_its_set_up_time_again(cluster):
    """As after a node's crash that Slurm has missed. Set-up may take 60 times the silence limit."""
    trial = under_way(cluster, {}, {}, max_crashes=3, cluster={"silence_limit": 5})
    trial.kill("rollout", signal.SIGSTOP)
    trial.kill("trainer")
    until_back(trial, "rollout", 2)
    cluster.until_completed(trial, STEPS)


def test_a_run_outlasts_its_time_limit_twice(cluster):
    """And so does one in containers, where no job can ask Slurm anything."""
    (runtime := cluster.folder / "apptainer").write_text(CONTAINER_RUNTIME)
    runtime.chmod(0o755)
    container = {"image": "train.sif", "rollout_image": "serve.sif", "python": sys.executable}
    site = {"container": container, "setup": [f"PATH={cluster.folder}:$PATH"]}
    contained = under_way(cluster, {"time": 1}, {"time": 1, "gres": "gpu:1"}, cluster=site)
    trial = under_way(cluster, {"time": 1}, {"time": 1})

    contained.until(
        lambda: contained.events("resumed") and len(set(job_ids(contained, "rollout"))) > 1
    )
    assert not contained.status()["warnings"]
    cluster.until_completed(contained, STEPS)
    assert contained.events("resumed")[0]["replay"] == 0
    home, start = contained.workdir, f"{sys.executable} -uPm hpc_rl.roles.main"
    assert set((contained.folder / "contained").read_text().splitlines()) == {
        f"exec --pwd={home} --bind={home} train.sif {start} trainer {home}/run",
        f"exec --nv --pwd={home} --bind={home} serve.sif {start} node {home}/run 0",
    }

    trial.until(lambda: len(trial.events("resumed")) >= 2, limit=300)
    # The replica's time limits come at other moments than the trainer's.
    trial.until(lambda: len(set(job_ids(trial, "rollout"))) > 2, limit=300)
    trial.until_it_moves_on()
    assert cluster.until_completed(trial, STEPS)["reissued"] == 0
    assert [event["replay"] for event in trial.events("resumed")][:2] == [0, 0]
    assert not trial.events("replica_lost")


@pytest.mark.parametrize("absent", ["trainer", "rollout"])
def test_an_idle_half_gives_its_allocation_back_and_returns(cluster, absent):
    nodes = {"trainer": {"nodelist": "n1"}, "rollout": {"nodelist": "n2"}}
    trial = under_way(cluster, *nodes.values(), cluster={"idle_limit": 30})
    blocker = cluster.take(nodes[absent]["nodelist"])
    said = "The trainer is queued" if absent == "trainer" else "No replica is running"
    trial.until(lambda: said in trial.status()["reason"])
    trial.until(lambda: {state for _, state in cluster.queue(trial)} == {"PENDING"})
    trial.assert_no_process_left()

    cluster.run("scancel", blocker)
    cluster.until_completed(trial, STEPS)
