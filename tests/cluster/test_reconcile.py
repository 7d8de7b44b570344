"""Moments that real Slurm can't be made to hit, with a queue that is a folder of scripts."""

import os
import time
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from hpc_rl.cluster import reconcile
from hpc_rl.cluster.reconcile import Reconciler
from hpc_rl.cluster.slurm.executor import SlurmExecutor
from hpc_rl.launch import lifecycle
from hpc_rl.roles import failure
from hpc_rl.rundir.journal.writer import Journal
from hpc_rl.rundir.state import Ending
from hpc_rl.spec.load import job_layers
from hpc_rl.spec.overrides import override
from tests.rundir.builders import make_run, write_step

COMMANDS = {
    "sbatch": 'cp "$1" $$; echo Submitted batch job $$',
    "squeue": """for job in $(ls); do
        echo "$(sed -n 's/^#SBATCH --job-name=//p' $job)|$job|RUNNING|1:00|0:09|n1|None"
    done""",
    "scancel": 'shift; rm -f "$@"',
}
COMPLETED = Ending("completed", "")


@pytest.fixture
def queue(tmp_path, monkeypatch):
    (queue := tmp_path / "queue").mkdir()
    for name, text in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\ncd '{queue}'\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    return lambda: [script.read_text() for script in queue.iterdir()]


@pytest.fixture
def run(tmp_path):
    settings = ["env.id=CartPole-v1", "trainer.steps=4", "trainer.sbatch.dependency=afterok:7"]
    settings += ["cluster.executor=slurm", "cluster.layout=colocated", f"run_dir={tmp_path}/run"]
    job, run = job_layers({}, settings).to_job(), make_run(tmp_path / "run")
    run.state.update(lambda state: replace(state, job=override(job, [])))
    return run


def test_a_job_submitted_while_the_run_ends_is_cancelled(queue, run, monkeypatch):
    def ending_first(*arguments, submit=SlurmExecutor.submit):
        run.end(COMPLETED)
        return submit(*arguments)

    monkeypatch.setattr(SlurmExecutor, "submit", ending_first)
    assert Reconciler(run).reconcile().state.ending and queue() == []


@pytest.mark.parametrize(("term", "left"), [(1, 0), (0, 1)], ids=["its term", "an earlier term"])
def test_an_ending_cancels_the_jobs_whoever_holds_the_lease(queue, run, monkeypatch, term, left):
    monkeypatch.setattr(failure, "Reconciler", lambda *given, patience: Reconciler(*given, 0))
    (holder := Reconciler(run)).reconcile()
    with holder.stopping():
        failure.end_run(run, term, "1", COMPLETED)
    assert len(queue()) == left


@pytest.mark.parametrize(("ending", "left"), [("completed", 1), ("failed", 0)])
def test_a_follower_lets_a_trainer_that_has_completed_exit(queue, run, monkeypatch, ending, left):
    Reconciler(run).reconcile()
    run.end(Ending(ending, ""))
    slept = []
    clock = SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept), time=time.time)
    monkeypatch.setattr(reconcile, "time", clock)
    Reconciler(run).wait_for_jobs_to_end(limit=10)
    assert len(queue()) == left
    Reconciler(run).wait_for_jobs_to_end()
    assert queue() == []


def test_a_resume_does_not_wait_again_for_what_the_run_has_waited_for(queue, run):
    def resumed(*changes, **options):
        lifecycle.stop(run, Ending("cancelled", ""))
        lifecycle.resume(run, override(run.state.read().job, changes), **options)
        (script,) = queue()
        return script

    assert "afterok:7" in resumed()
    write_step(Journal(run.journal), 1)
    assert "afterok" not in resumed()
    assert "afterok:7" in resumed(by="start")
    assert "afterok:8" in resumed("trainer.sbatch.dependency=afterok:8")
