import os
import time

from hpc_rl.cluster.slurm.executor import SlurmExecutor
from hpc_rl.cluster.watchdog import Watchdog
from hpc_rl.spec.sections.cluster import ClusterSettings
from tests.rundir.builders import make_run

SQUEUE = """#!/bin/sh
echo >> "$0.asked"
echo 'LABEL-trainer|1|PENDING|1:00|0:00||Priority'
echo 'LABEL-rollout|2_0|RUNNING|1:00|0:09|n1|None'
"""


def test_forty_replicas_without_a_trainer_ask_slurm_no_more_than_one_would(tmp_path, monkeypatch):
    run = make_run(tmp_path / "run", cluster=ClusterSettings(executor="slurm"))
    (tmp_path / "squeue").write_text(SQUEUE.replace("LABEL", run.state.read().label))
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.defpath}")
    monkeypatch.setattr(SlurmExecutor, "poll_seconds", 0.2)
    began = time.monotonic()
    watches = [Watchdog(run) for _ in range(40)]
    while run.state.serial() < 6:
        for watch in watches:
            watch.poll(cut_off=True)
        time.sleep(0.01)
    asked = (tmp_path / "squeue.asked").read_text().count("\n")
    assert 5 <= asked <= (time.monotonic() - began) / SlurmExecutor.poll_seconds
