"""Undisturbed runs, refusals and cancels on real Slurm."""

import pytest

from tests.runs.trial import CARTPOLE, language
from tests.slurm.cluster import job_ids

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(600)]


def test_two_replicas_and_two_trainer_nodes_complete_and_leave_the_queue(cluster, tiny_llama):
    trial = cluster.trial(
        language(tiny_llama),
        rollout={"backend": "torch:d2t1", "sbatch": {"exclude": "n1,n2"}},
        trainer={"steps": 8, "zero": 2, "sbatch": {"nodes": 2, "nodelist": "n1,n2"}},
        checkpoint={"every": 4},
    )
    # As on many sites, each node's name resolves to loopback there.
    for node in ("n1", "n2", "n3", "n4"):
        hosts = cluster.folder / f"hosts-{node}"
        hosts.write_text(
            (cluster.folder / "hosts").read_text().replace(f"10.77.0.1{node[1]}", "127.0.1.1")
        )
        cluster.control("exec", node, "mount", "--bind", hosts, "/etc/hosts")
    trial.pace("hold-1")
    trainer, array = trial.cli("submit", "job.yaml", "--parsable").stdout.split()
    trial.until_step(1)

    running = [row for row in cluster.queue(trial, "%i %D %b %T") if row.pop() == "RUNNING"]
    assert sorted(running) == [
        [trainer, "2", "N/A"],
        [f"{array}_0", "1", "gres:gpu:1"],
        [f"{array}_1", "1", "gres:gpu:1"],
    ]
    assert trial.status()["trainer"]["host"] == "n1"
    trial.pace(None)
    trial.cli("wait", "run")
    assert cluster.run("squeue", "--noheader") == ""
    trial.assert_completed(8)
    assert len(trial.events("started")) == 1 and not trial.events("replica_broken")
    # The hosts' caches last 3 s. New weights are seen without waiting for them.
    assert sorted(line["wait_s"] for line in trial.lines("metrics"))[4] < 2.5


def test_each_array_task_asks_for_its_tp_gpus_and_a_held_job_stays_held(
    cluster, tiny_llama, sglang_python
):
    rollout = {"backend": "sglang:d2t2", "python": sglang_python}
    trial = cluster.trial(language(tiny_llama), rollout=rollout, trainer={"sbatch": {"hold": True}})
    trainer, array = trial.cli("submit", "job.yaml", "--parsable").stdout.split()
    trial.cli("resume", "run")
    trial.cli("resume", "run", "--if-interrupted")

    assert sorted(cluster.queue(trial, "%i %b %T")) == [
        [trainer, "N/A", "PENDING"],
        [f"{array}_0", "gres:gpu:2", "PENDING"],
        [f"{array}_1", "gres:gpu:2", "PENDING"],
    ]
    assert f"scontrol release {trainer}" in trial.status()["reason"]
    trial.cli("cancel", "run")
    assert cluster.queue(trial) == []


def test_a_replica_of_two_gpus_gets_twice_the_cpus_and_memory(cluster, tiny_llama, sglang_python):
    for tp in (1, 2):
        rollout = {"backend": f"sglang:d2t{tp}", "python": sglang_python}
        rollout["sbatch"] = {"cpus-per-gpu": 3, "mem-per-gpu": "1G"}
        trial = cluster.trial(
            language(tiny_llama), rollout=rollout, cluster={"setup": ["sleep 999"]}
        )
        array = trial.cli("submit", "job.yaml", "--parsable").stdout.split()[1]
        trial.until(
            lambda trial=trial: [state for _, state in cluster.queue(trial)] == ["RUNNING"] * 3
        )
        allotted = cluster.run("scontrol", "--details", "show", "job", array)
        assert allotted.count(f"NumCPUs={3 * tp} ") == 2
        assert allotted.count(f"Mem={1024 * tp} GRES=gpu:{tp}(") == 2


def test_a_refused_submission_leaves_no_job_and_no_run(cluster):
    trial = cluster.trial(CARTPOLE)
    for role in ("trainer", "rollout"):
        said = trial.cli("submit", "job.yaml", f"{role}.sbatch.partition=nowhere", status=2).stderr
        assert "invalid partition" in said and f"Fix {role}.sbatch" in said
        assert "Traceback" not in said
        assert cluster.queue(trial) == [] and not trial.run.exists()


@pytest.mark.parametrize(
    "cluster", [(), ("--accounting",)], ids=["no accounting", "accounting"], indirect=True
)
def test_scancel_is_final_until_a_person_resumes(cluster):
    trial = cluster.trial(CARTPOLE, rollout={"backend": "torch:d2"}, trainer={"steps": 150})
    trial.pace("slow")
    trial.cli("submit", "job.yaml")
    trial.until(lambda: trial.step and len(job_ids(trial, "rollout")) == 2)
    removed, kept = job_ids(trial, "rollout")
    cluster.run("scancel", removed)
    trial.until(lambda: removed not in dict(cluster.queue(trial)))
    trial.cli("resume", "run", "--if-interrupted")
    assert [job for job, _ in cluster.queue(trial) if "_" in job] == [kept]
    trial.until_it_moves_on()

    cluster.run("scancel", *job_ids(trial, "trainer"))
    trial.until(lambda: not cluster.queue(trial))
    trial.cli("resume", "run", "--if-interrupted")
    assert cluster.queue(trial) == [] and trial.status()["state"] == "cancelled"
    assert len(trial.events("started")) == 1
    trial.assert_no_process_left()

    trial.cli("resume", "run")
    cluster.until_completed(trial, 150)


def test_a_failed_run_takes_its_other_jobs_along(cluster):
    trial = cluster.trial(CARTPOLE, callbacks=["mine.py:Bug"], trainer={"max_crashes": 2})
    trial.cli("submit", "job.yaml")
    trial.until(lambda: not cluster.queue(trial))
    assert "a bug in step 4" in trial.cli("wait", "run", status=1).stderr
    trial.assert_no_process_left()


def test_a_refusal_in_mid_run_is_shown_and_stops_nothing(cluster):
    # Inside the jobs, sbatch is refused as by a site's limit on submissions.
    trial = cluster.trial(CARTPOLE, trainer={"steps": 99}, cluster={"setup": ['PATH="$PWD:$PATH"']})
    sbatch = trial.folder / "sbatch"
    sbatch.write_text("#!/bin/sh\necho QOSMaxSubmitJobPerUserLimit >&2; exit 1\n")
    sbatch.chmod(0o755)
    trial.pace("slow")
    trial.cli("submit", "job.yaml")
    trial.until_step(1)
    (warning,) = trial.until(lambda: trial.status()["warnings"])
    assert "successor" in warning and "QOSMaxSubmitJobPerUserLimit" in warning

    trial.environment["PATH"] = f"{trial.workdir}:{trial.environment['PATH']}"
    assert "successor" in trial.cli("resume", "run").stderr
    trial.cli("scale", "run", 2, status=2)
    cluster.until_completed(trial, 99)
    assert len(trial.events("started")) == len(trial.events("replica_joined")) == 1


def test_a_replica_that_cannot_reach_the_controller_names_the_setting(cluster):
    trial = cluster.trial(
        CARTPOLE,
        trainer={"sbatch": {"nodelist": "n1"}},
        rollout={"sbatch": {"nodelist": "n2"}, "restarts": 0},
        cluster={"interface": "lo", "silence_limit": 8},
    )
    assert "Set cluster.interface" in trial.cli("run", "job.yaml", status=1).stderr
    assert cluster.queue(trial) == []
