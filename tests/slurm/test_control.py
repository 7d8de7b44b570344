"""A multi-agent control job on real Slurm."""

import shutil

import pytest

from hpc_rl import ModuleSet
from tests.control.rig import ENVS
from tests.control.saved_modules import THREE_AGENTS, saved_set, tensors_of
from tests.control.test_own_environments import MYENV
from tests.slurm.cluster import job_ids

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(600)]

STEPS = 30


def test_three_modules_with_a_partial_warm_start_and_an_override_outlive_a_preemption_of_two_ranks(
    cluster,
):
    sbatch = {"partition": "low", "nodes": 2, "exclude": "n4"}
    trial = cluster.trial(
        THREE_AGENTS,
        env={"policy_mapping": "envs.py:by_index"},
        warm_start={"path": "old", "modules": ["policy_0"]},
        rollout={"sbatch": {"nodelist": "n4"}},
        # A preemption that was taken for a crash would fail the run.
        trainer={"steps": STEPS, "zero": 2, "max_crashes": 1, "sbatch": sbatch},
        checkpoint={"keep_best": 2},
    )
    shutil.copy(ENVS, trial.folder)
    old, other = (saved_set(trial.folder / name) for name in ("old", "other"))
    trial.pace("slow")
    trial.cli("submit", "job.yaml", "modules.policy_1.load_from=other/policy_1")
    trial.until_step(2)
    cluster.take(trial.status()["trainer"]["host"])
    trial.until(lambda: len(job_ids(trial, "trainer")) >= 2)

    assert cluster.until_completed(trial, STEPS)["trained_twice"] == 0
    assert trial.events("preempted") and trial.events("resumed")[0]["step"] >= 2
    trial.cli("export", "run", "start", "--step", 0)
    start, final = (
        ModuleSet.load(folder) for folder in (trial.folder / "start", trial.run / "final")
    )
    assert tensors_of(start["policy_0"]) == tensors_of(old["policy_0"])
    assert tensors_of(start["policy_1"]) == tensors_of(other["policy_1"])
    assert not start["policy_2"].seen.mean.any()
    # Statistics that a rank or the preemption had lost would count fewer steps.
    for name, module in final.items():
        steps = sum(line[f"{name}/agent_steps"] for line in trial.lines("metrics"))
        assert module.earned.count == steps > 0


def test_compute_nodes_find_the_module_beside_the_job_that_registers_the_environment(cluster):
    trial = cluster.trial({"env": {"id": "myenv:Reach-v0"}, "trainer": {"steps": 2}})
    (trial.folder / "myenv.py").write_text(MYENV)
    trial.cli("run", "job.yaml")
    trial.assert_completed(2)
