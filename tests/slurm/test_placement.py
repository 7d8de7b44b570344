"""Replicas that share a job, or span nodes, on real Slurm."""

import signal

import pytest

from tests.runs.trial import CARTPOLE, language
from tests.slurm.cluster import job_ids

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(600)]


def replicas(trial):
    return {int(each.cmdline()[-1]): each for each in trial.processes("rollout")}


def test_replicas_fill_a_whole_node_and_come_back_without_giving_it_up(cluster):
    trial = cluster.trial(
        CARTPOLE,
        rollout={"backend": "torch:d2", "sbatch": {"gres": "gpu:4", "exclusive": True}},
        trainer={"steps": 60},
        cluster={"replicas_per_node": "fill", "silence_limit": 4},
    )
    trial.pace("hold-1")
    array = trial.cli("submit", "job.yaml", "--parsable").stdout.split()[1]
    trial.until(lambda: trial.step and len(job_ids(trial, "rollout")) == 2)
    first, second = replicas(trial)[0], replicas(trial)[1]
    assert [each.environ()["CUDA_VISIBLE_DEVICES"] for each in (first, second)] == ["0", "1"]
    assert set(first.cpu_affinity()).isdisjoint(second.cpu_affinity())

    first.kill()
    second.send_signal(signal.SIGSTOP)
    trial.until(lambda: len(trial.events("replica_back")) == 2)
    trial.cli("scale", "run", 3)
    trial.until(lambda: any(event["index"] == 2 for event in trial.events("replica_joined")))
    assert replicas(trial)[2].environ()["CUDA_VISIBLE_DEVICES"] == "2"
    assert set(job_ids(trial, "rollout")) == {f"{array}_0"}
    cluster.until_completed(trial, 60)


@pytest.mark.sglang
def test_a_replica_across_two_nodes_serves_what_was_trained(cluster, tiny_llama, sglang_python):
    rollout = {"backend": "sglang:d1t2", "python": sglang_python, "max_staleness": 0}
    trial = cluster.trial(
        language(tiny_llama),
        rollout=rollout | {"sbatch": {"nodes": 2, "exclude": "n1"}},
        trainer={"lr": 1e-2, "sbatch": {"nodelist": "n1"}},
    )
    trial.pace("hold-1")
    array = trial.cli("submit", "job.yaml", "--parsable").stdout.split()[1]
    trial.until(lambda: trial.step, limit=400)
    assert [f"{array}_0", "2", "gres:gpu:1"] in cluster.queue(trial, "%i %D %b")
    cluster.until_completed(trial, 3)
    assert max(line["logprob_gap"] for line in trial.lines("metrics")) < 1e-3
    assert not trial.events("replica_broken")


def test_colocated_replicas_train_on_the_trainers_nodes_with_no_job_of_their_own(
    cluster, tiny_llama
):
    trial = cluster.trial(
        language(tiny_llama),
        rollout={"backend": "torch:d1", "max_staleness": 0},
        trainer={"sbatch": {"ntasks-per-node": 1, "gpus-per-node": 1}},
        cluster={"layout": "colocated"},
    )
    (trainer,) = trial.cli("submit", "job.yaml", "--parsable").stdout.split()
    cluster.until_completed(trial, 3)
    assert job_ids(trial, "rollout") == [trainer]
    assert max(line["logprob_gap"] for line in trial.lines("metrics")) < 1e-3
