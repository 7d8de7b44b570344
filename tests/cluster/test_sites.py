"""Site profiles, sweeps, the schema and completion."""

import os
import re
import subprocess

import jsonschema
import pytest
import yaml

from hpc_rl.cli.run import submit
from hpc_rl.cluster.resources import options_for
from hpc_rl.cluster.slurm.queue import _runs_in, run_comment
from hpc_rl.errors import BadInput
from hpc_rl.launch.dry_run import scripts_for
from hpc_rl.spec import site
from hpc_rl.spec.load import load_job, load_sweep
from hpc_rl.spec.overrides import dump_job
from hpc_rl.spec.schema import job_schema
from tests.conftest import CHECKOUT
from tests.runs.trial import COMMAND

PROFILES = sorted(CHECKOUT.glob("templates/sites/*.yaml"))
JOB = """\
model: org/model
data: {train: org/rows}
rollout: {backend: "sglang:d4t2", reward: gsm8k}
trainer: {steps: 3, sbatch: {gpus-per-node: 4, mem: 99G}}
cluster: {executor: slurm}
"""
SAYS = {
    "example": ["--partition=scavenge", "module load cuda"],
    "gres": ["--gres=gpu:a100:4", "--gres=gpu:a100:2", "--ntasks-per-node=4"],
    "whole-node": ["--array=0,2", "--exclusive", "hpc_rl.roles.main node"],
    "apptainer": ["apptainer exec --nv", "/shared/images/hpc-rl.sif python3 -uPm"],
    "pyxis": ["--container-image=/shared/images/hpc-rl.sqsh", "--container-workdir="],
    "no-submit": ["HPC_RL_TIME_LEFT", "hpc_rl.roles.main node"],
}
NEVER_SAYS = {"gres": "--gpus", "whole-node": "--mem", "pyxis": "#SBATCH --container"}


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SCRATCH", str(tmp_path / "scratch"))
    monkeypatch.setenv("HF_TOKEN", "made-up")
    (tmp_path / "job.yaml").write_text(JOB)
    return tmp_path / "job.yaml"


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


def test_sbatchs_flags_are_refused_where_no_sbatch_would_get_them(file):
    with pytest.raises(BadInput, match="flags would do nothing"):
        submit(file, ["cluster.executor=local"], hold=True)


def test_a_sweep_names_a_run_for_each_combination(file):
    jobs = load_sweep(file, ["seed=7"], ["trainer.lr=1e-6, 3e-6", "eval.pass_at=[1],[1,1]"])
    assert [(job.trainer.lr, job.eval.pass_at, job.seed) for job in jobs] == [
        (lr, ks, 7) for lr in (1e-6, 3e-6) for ks in ([1], [1, 1])
    ]
    assert jobs[2].name == os.path.basename(jobs[2].run_dir) == "job-lr-3e-6-pass_at-1"


@pytest.mark.parametrize(
    ("sweeps", "message"),
    [
        (["seed"], "needs a key and values"),
        (["seed=1,,2"], "needs a key and values"),
        (["seed=1,1"], "two runs one folder"),
        (["seed=1", "seed=2"], "a key twice"),
        (["sed=1,2"], "Did you mean seed"),
        ([f"seed={','.join(map(str, range(101)))}"], "limit is 100"),
    ],
)
def test_a_sweep_that_makes_no_sense_is_refused(file, sweeps, message):
    with pytest.raises(BadInput, match=message):
        load_sweep(file, [], sweeps)


def test_the_schema_takes_what_is_shipped_and_flags_mistakes(file):
    jsonschema.Draft7Validator.check_schema(job_schema())
    validator = jsonschema.Draft7Validator(job_schema())
    shipped = [path.read_text() for path in (*PROFILES, *CHECKOUT.glob("jobs/*.yaml"))]
    for text in (*shipped, dump_job(load_job(file))):
        # Editors read YAML 1.2, where 1e-6 is a number.
        validator.validate(yaml.safe_load(re.sub(r"(?<= \d)e(?=-\d)", ".0e", text)))
    for mistake in ("trainer: {step: 3}", "cluster: {layout: ring}", "rollout: {group_size: 0}"):
        assert not validator.is_valid(yaml.safe_load(mistake))


def test_the_shell_completes_keys():
    asking = {"_HPC_RL_COMPLETE": "complete_bash", "COMP_CWORD": "3"}
    asking["COMP_WORDS"] = "hpc-rl submit job.yaml trainer.lr_"
    offered = subprocess.check_output([COMMAND], env=os.environ | asking, text=True)
    assert offered.split() == ["trainer.lr_schedule=", "trainer.lr_floor="]


def test_a_comment_gives_back_any_path_and_strangers_comments_give_none(tmp_path):
    run = tmp_path / "a b%20'\n$|\udcff"
    others = "(null)\nhpc-rl=relative\nhpc-rl=/a%00b\nnot-hpc-rl=/x\n"
    assert _runs_in(f"{others}{run_comment(run, 'mine')}\n") == [run]
