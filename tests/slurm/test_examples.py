"""The examples of the README and docs/ that speak to Slurm, each as it stands on its page."""

import re
import textwrap

import pytest

from tests.examples import (
    example,
    run_python,
    run_shell,
    stand_in_for_models,
    write_files,
    write_job,
)
from tests.runs.trial import CARTPOLE

pytestmark = pytest.mark.slurm

SHORT = {"trainer": {"steps": 2}, "eval": {"every": 0}}


def scripts_of(trial, *parts):
    write_job(trial, *parts)
    return trial.cli("submit", "job.yaml", "--dry-run").stdout


def test_the_readmes_first_commands_train_here_and_then_on_slurm(cluster, tiny_llama):
    trial = cluster.trial({})
    stand_in_for_models(trial, tiny_llama)
    shown = run_shell(
        trial,
        example("README.md", "hpc-rl init"),
        run=["trainer.steps=1", "eval.every=0"],
        submit=["trainer.steps=2", "eval.every=0", "cluster.executor=slurm", "--wait"],
        top=["--once"],
    )
    assert re.search(r"^trainer job \d+$", shown, re.MULTILINE) and "completed" in shown
    assert [line["step"] for line in trial.notes("runs/arithmetic/metrics")] == [1, 2]


def test_a_new_cluster_is_surveyed_and_tried(cluster):
    trial = cluster.trial(CARTPOLE)
    # The doctor would rightly find that the testbed's GPUs don't work.
    without_gpus = ["trainer.sbatch.gpus-per-node=false"]
    without_gpus += [
        f"{role}.sbatch.{option}=false"
        for role in ("trainer", "rollout")
        for option in ("cpus-per-gpu", "mem-per-gpu")
    ]
    shown = run_shell(trial, example("clusters.md", "hpc-rl init site"), doctor=without_gpus)
    assert "This cluster is fit for hpc-rl." in shown
    assert re.search(r"^trainer: .*to start", shown, re.MULTILINE)


def test_a_run_takes_the_nodes_of_an_allocation(cluster):
    trial = cluster.trial(CARTPOLE, **SHORT)
    allocate, inside = example("clusters.md", "salloc").splitlines()
    # The testbed's nodes have 4 GPUs. With a command, salloc runs it in place of a shell.
    run_shell(trial, f"{allocate.replace('gpus-per-node=8', 'gpus-per-node=4')} {inside}")
    trial.assert_completed(2)


def test_a_run_is_submitted_from_python_and_seen_by_the_exporter(cluster):
    trial = cluster.trial(CARTPOLE, **SHORT)
    assert run_python(trial, example("commands.md", "submit(load_job")) == "completed\n"

    served, written = example("admins.md", "hpc-rl exporter").splitlines()
    run_shell(trial, served.replace("/scratch", "."), exporter=["--textfile", "served.prom"])
    assert trial.folder.name in (trial.folder / "served.prom").read_text()
    run_shell(trial, written.replace("/var/lib/node_exporter/", ""))
    assert (trial.folder / "hpc-rl.prom").is_file()


def test_the_jobs_for_gpu_clusters_ask_for_what_they_say(cluster):
    """They are not submitted: the testbed has too few GPUs, and those have no hardware."""
    trial = cluster.trial({})
    write_files(trial, {"train.jsonl": "", "test.jsonl": ""})
    whole = example("README.md", "model:")
    options = "trainer:\n" + textwrap.indent(example("job-file.md", "mail-type"), "  ")

    scripts = scripts_of(trial, whole, example("sizing.md", "zero: 3"))
    for option in ("--nodes=2", "--gpus-per-node=8", "--gpus-per-node=2", "--array=0-3"):
        assert option in scripts
    scripts = scripts_of(trial, whole, example("placement.md", "d2t16"))
    assert scripts.count("--nodes=2") >= 2 and "--array=0-1" in scripts
    scripts = scripts_of(trial, whole, example("placement.md", "replicas_per_node"))
    assert "--exclusive" in scripts and "--array=0,4" in scripts

    scripts = scripts_of(trial, whole, example("autoscaling.md", "autoscale:"))
    assert "--nodes=2-" in scripts and "--time-min=30" in scripts

    plain = example("job-file.md", "# A language job")
    scripts = scripts_of(trial, plain, options, example("language-models.md", "servers:"))
    for option in ("--gres=gpu:a100:2", "--mail-type=END,FAIL", "--exclusive"):
        assert option in scripts


def test_the_flags_and_sweeps_of_submit_reach_the_scripts(cluster):
    trial = cluster.trial({})
    write_job(trial, CARTPOLE)
    shown = run_shell(trial, example("submitting.md", "--sweep"), submit=["--dry-run"])
    for option in ("--partition=gpu", "--account=lab", "--mail-type=END,FAIL"):
        assert option in shown
    # A trainer's and an array's, for one run and for the sweep's four.
    assert shown.count("#!/") == 2 * (1 + 4)
