"""Runs that choose their own size, on real Slurm."""

import pytest

from tests.runs.trial import CARTPOLE, language

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(600)]


def test_replicas_are_added_and_drained_and_a_larger_trainer_takes_over(cluster):
    blockers = [cluster.take(node) for node in ("n2", "n3", "n4")]
    trial = cluster.trial(
        CARTPOLE,
        env={"id": "mine.py:sleepy", "kwargs": {"seconds": 0.02}},
        rollout={"autoscale": {"max": 2}},
        trainer={"steps": 10**5, "sbatch": {"nodes": "1-2"}},
        cluster={"silence_limit": 4},
        callbacks=["mine.py:SharedWork"],
    )
    (trial.folder / "work").write_text("0.0")
    trial.cli("submit", "job.yaml")
    trial.until(lambda: len(trial.events("replica_joined")) == 2)
    assert "from 1 to 2 replica(s), since the trainer waited" in trial.status()["sizing"]
    assert not trial.events("larger_trainer_asked")

    (trial.folder / "work").write_text("1.0")
    trial.until(lambda: trial.events("replica_left") and trial.events("larger_trainer_asked"))
    assert [(each["index"], each["tasks"]) for each in trial.events("replica_left")] == [(1, 0)]
    cluster.run("scancel", *blockers)
    trial.until(lambda: trial.events("resumed"))
    assert [event["ranks"] for event in trial.events("started")] == [1, 2]
    assert trial.events("resumed")[0]["replay"] == 0
    trial.until_it_moves_on()
    assert not trial.events("replica_lost") and not trial.status()["warnings"]
    assert "Every promise holds" in trial.cli("audit", "run").stdout
    trial.cli("report", "run")
    assert "since the replicas waited" in (trial.run / "report.html").read_text()


def test_a_trainer_gives_back_the_node_that_its_parallelism_cannot_use(cluster, tiny_llama):
    cluster.take("n4")
    trainer = {"steps": 1, "sequence_parallel": 2, "sbatch": {"nodes": "1-4", "gpus-per-node": 1}}
    trial = cluster.trial(language(tiny_llama), trainer=trainer)
    trial.cli("submit", "job.yaml")
    (started,) = trial.until(lambda: trial.events("started"))
    assert started["ranks"] == 2 and [started["job"], "2"] in cluster.queue(trial, "%i %D")
    assert "JobId=" + started["job"] in "".join(resizes(cluster))
    cluster.until_completed(trial, 1)


def resizes(cluster):
    lines = (cluster.folder / "log/slurmctld.log").read_text().splitlines()
    return [line for line in lines if "set nodes to" in line]
