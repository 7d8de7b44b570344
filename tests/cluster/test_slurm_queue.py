"""Reading Slurm's queue."""

import os

import pytest

from hpc_rl.cluster.slurm.queue import _runs_in, queued_jobs, run_comment
from tests.rundir.builders import make_run


def test_a_comment_gives_back_any_path_and_strangers_comments_give_none(tmp_path):
    run = tmp_path / "a b%20'\n$|\udcff"
    others = "(null)\nhpc-rl=relative\nhpc-rl=/a%00b\nnot-hpc-rl=/x\n"
    assert _runs_in(f"{others}{run_comment(run, 'mine')}\n") == [run]


@pytest.mark.parametrize(
    ("line", "phase", "suspended"),
    [
        ("7|RUNNING|1:00|0:09|n1|None", "running", False),
        ("7|SUSPENDED|1:00|0:09|n1|None", "queued", True),
        ("7|PENDING|1:00|0:00||Priority", "queued", False),
        ("7|PENDING|1:00|0:00||JobHeldUser", "held", False),
    ],
)
def test_slurms_job_states_are_translated(tmp_path, monkeypatch, line, phase, suspended):
    run = make_run(tmp_path / "run")
    (tmp_path / "squeue").write_text(f"#!/bin/sh\necho '{run.state.read().label}-trainer|{line}'\n")
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    job = queued_jobs(run, run.state.read())["7"]
    assert (job.phase, job.suspended) == (phase, suspended)
