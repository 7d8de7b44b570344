"""Site profiles: which one applies, and how it shapes a job's scripts."""

import os

import pytest

from hpc_rl.cluster.resources import options_for
from hpc_rl.errors import BadInput
from hpc_rl.launch.dry_run import scripts_for
from hpc_rl.spec import site
from hpc_rl.spec.load import load_job
from tests.conftest import CHECKOUT

PROFILES = sorted(CHECKOUT.glob("templates/sites/*.yaml"))
SAYS = {
    "example": ["--partition=scavenge", "module load cuda"],
    "gres": ["--gres=gpu:a100:4", "--gres=gpu:a100:2", "--ntasks-per-node=4"],
    "whole-node": ["--array=0,2", "--exclusive", "hpc_rl.roles.main node"],
    "apptainer": ["apptainer exec --nv", "/shared/images/hpc-rl.sif python3 -uPm"],
    "pyxis": ["--container-image=/shared/images/hpc-rl.sqsh", "--container-workdir="],
    "no-submit": ["HPC_RL_TIME_LEFT", "hpc_rl.roles.main node"],
}
NEVER_SAYS = {"gres": "--gpus", "whole-node": "--mem", "pyxis": "#SBATCH --container"}


@pytest.mark.parametrize("profile", PROFILES, ids=lambda path: path.stem)
def test_each_shipped_profile_shapes_the_scripts_as_it_says(file, profile):
    scripts = "".join(scripts_for(load_job(file, [f"cluster.site={profile}"])))
    assert [words for words in SAYS[profile.stem] if words not in scripts] == []
    assert NEVER_SAYS.get(profile.stem, "--wckey") not in scripts


def test_the_jobs_profile_wins_over_the_variables_and_that_over_the_systems(file, monkeypatch):
    for name in ("system", "variable", "own"):
        file.with_name(name).write_text(f"cluster: {{runs: $SCRATCH/{name}}}")

    def folder(*overrides):
        return os.path.relpath(load_job(file, overrides).run_dir)

    monkeypatch.setattr(site, "SYSTEM_SITE", str(file.with_name("system")))
    monkeypatch.delenv("HPC_RL_SITE", raising=False)
    assert folder() == "scratch/system/job"
    monkeypatch.setenv("HPC_RL_SITE", "variable")
    assert folder() == "scratch/variable/job"
    assert folder("cluster.site=own") == "scratch/own/job"
    assert folder("cluster.site=null") == "runs/job"
    monkeypatch.setenv("HPC_RL_SITE", "gone")
    with pytest.raises(BadInput, match="HPC_RL_SITE names gone"):
        folder()


def test_a_jobs_options_displace_the_profiles_of_their_kind(file):
    own = "sbatch: {partition: a, mem-per-gpu: 1G, cpus-per-gpu: 2, gres: gpu}"
    file.with_name("site").write_text(f"trainer: {{{own}}}\nrollout: {{{own}}}")
    changes = ["cluster.site=site", "cluster.sbatch.partition=b", "rollout.sbatch.gpus-per-node=0"]
    trainer, replicas = (options_for(load_job(file, changes), r) for r in ("trainer", "rollout"))
    asked = {"partition": "b", "mem": "99G", "cpus-per-gpu": "2", "gpus-per-node": "4"}
    assert trainer == asked | {"nodes": "1", "ntasks-per-node": "4"}
    assert replicas == {"partition": "b", "nodes": "1", "ntasks": "1"}


@pytest.mark.parametrize(
    ("shared", "own"), [("gres=nvme:9", "gpus=2"), ("gpus=2", "gres=nvme:9")], ids=str
)
def test_a_gres_that_is_no_gpu_and_the_gpus_leave_each_other_alone(file, shared, own):
    file.with_name("site").write_text(f"rollout: {{sbatch: {{{shared.replace('=', ': ')}}}}}")
    for beneath in ("cluster.site=site", f"cluster.sbatch.{shared}"):
        options = options_for(load_job(file, [beneath, f"rollout.sbatch.{own}"]), "rollout")
        assert (options["gres"], options["gpus"]) == ("nvme:9", "2")


@pytest.mark.parametrize("written", ["--mem-per-cpu", "mem_per_cpu", "mem-per-cpus"])
def test_an_option_to_drop_that_would_match_nothing_is_refused(file, written):
    with pytest.raises(BadInput, match=r"(Write|mean) mem-per-cpu\b"):
        load_job(file, [f"cluster.drop_options=[{written}]"])
