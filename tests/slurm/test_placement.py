"""Where jobs go on real Slurm: replicas that share a job or span nodes, and runs that resize."""

import signal
import time

import pytest

from tests.runs.trial import CARTPOLE, language
from tests.slurm.cluster import job_ids

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(600)]

REQUEST = (
    "exec 3<>/dev/tcp/127.0.0.1/{port}; "
    "printf 'POST /pause_generation HTTP/1.0\\r\\n\\r\\n' >&3; head -n 1 <&3"
)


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
        weights={"via": "broadcast"},
    )
    trial.pace("hold-1")
    array = trial.cli("submit", "job.yaml", "--parsable").stdout.split()[1]
    trial.until(lambda: trial.step, limit=400)
    assert [f"{array}_0", "2", "gres:gpu:1"] in cluster.queue(trial, "%i %D %b")

    # Another user on its node can see the server's port, but has no key to it.
    words = next(each.cmdline() for each in trial.processes() if "--config" in each.cmdline())
    port, host = words[words.index("--port") + 1], trial.events("replica_joined")[0]["host"]
    stranger = [*cluster.as_user("bob"), "bash", "-c", REQUEST.format(port=port)]
    assert " 401 " in cluster.control("exec", host, *stranger)

    cluster.until_completed(trial, 3)
    assert max(line["logprob_gap"] for line in trial.lines("metrics")) < 1e-3
    assert not trial.events("replica_broken") and not trial.events("weights_missed")


@pytest.mark.parametrize(
    ("cluster", "victim"),
    [((), "trainer"), (("--accounting",), "rollout")],
    ids=["no accounting", "accounting"],
    indirect=["cluster"],
)
def test_a_heterogeneous_job_completes_through_a_preemption_of_either_part(cluster, victim):
    # The trainer has the site's default, which counts memory by the CPU.
    options = {"partition": "grace", "gpus-per-task": 2, "mem-per-gpu": "1G"}
    trial = cluster.trial(
        CARTPOLE,
        trainer={"steps": 60, "max_crashes": 1, "sbatch": {"partition": "low"}},
        rollout={"backend": "torch:d2", "sbatch": options},
        cluster={"layout": "het"},
    )
    trial.pace("slow")
    (job,) = trial.cli("submit", "job.yaml", "--parsable").stdout.split()
    trial.until(lambda: trial.step and len(job_ids(trial, "rollout")) == 2)
    gpus = [each.environ()["CUDA_VISIBLE_DEVICES"] for each in replicas(trial).values()]
    assert sorted(gpus) == ["0,1", "2,3"]
    assert [f"{job}+1", "RUNNING"] in cluster.queue(trial)
    assert trial.status()["jobs"][0]["id"] == job

    host = trial.events("started" if victim == "trainer" else "replica_joined")[0]["host"]
    blocker = cluster.take(host)

    def is_back():
        # Backfill looks again only when a job has changed, as on a real cluster one always has.
        cluster.run("scontrol", "update", f"JobId={blocker}", "Comment=changed")
        time.sleep(1)
        return len(job_ids(trial, "rollout")) == 4

    trial.until(is_back)
    cluster.until_completed(trial, 60)
    assert [event["replay"] for event in trial.events("resumed")] == [0]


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
    # Which reason it gives depends on where in a measurement the trainer became slower.
    reason = trial.events("scaled")[1]["reason"]
    assert "from 2 to 1" in reason and reason in (trial.run / "report.html").read_text()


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
