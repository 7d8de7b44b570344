"""A user's script with a RolloutController, on a login node."""

import sys

import pytest

from tests.runs.trial import language

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(600)]

# Only the first array task finds a node, and at first scancel refuses to touch the second.
SCRIPT = """
import os
from hpc_rl import RolloutController
from hpc_rl.errors import RunError

controller = RolloutController("job.yaml")
try:
    controller.initialize(timeout=0)
except TimeoutError:
    pass
print(controller.rollout_batch(["hi"])[0][1].reward, *(each.host for each in controller.workers))

os.system("scontrol hold 1_1,1_2")
path = os.environ["PATH"]
os.environ["PATH"] = f"{os.getcwd()}:{path}"
try:
    controller.destroy()
except RunError as error:
    print(error)
os.environ["PATH"] = path
controller.destroy()
"""
SCANCEL = """#!/bin/sh
case "$*" in *_1*) echo "Access denied" >&2; exit 1;; esac
exec /usr/bin/scancel "$@"
"""


@pytest.mark.new_cluster
def test_destroy_releases_what_it_can_and_names_what_is_left(cluster, tiny_llama):
    rollout = {"backend": "torch:d3", "sbatch": {"nodelist": "n2", "exclusive": True}}
    trial = cluster.trial(language(tiny_llama), rollout=rollout)
    (trial.folder / "scancel").write_text(SCANCEL)
    (trial.folder / "scancel").chmod(0o755)
    shown = cluster.run(
        "env", f"--chdir={trial.workdir}", sys.executable, "-c", SCRIPT
    ).splitlines()
    assert shown[0] == "1.0 n2"
    assert shown[1] == "These could not be released: replica 1, job 1_1 (Access denied)."
    assert cluster.queue(trial) == []
