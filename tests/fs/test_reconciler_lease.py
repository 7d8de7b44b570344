"""A run heals again after a process has died in the middle of reconciling it."""

import subprocess
import sys

from hpc_rl.cluster import reconcile
from hpc_rl.rundir.layout import RunDir
from hpc_rl.spec.sections.cluster import ClusterSettings
from tests.fs.mounts import stale_view
from tests.rundir.builders import make_run

DIES_HOLDING_IT = """
import os, signal, socket, sys
socket.gethostname = lambda: "login2"
from hpc_rl.cluster import reconcile
from hpc_rl.rundir.layout import RunDir
reconcile._LEASE_SECONDS = 2
with reconcile.Reconciler(RunDir(sys.argv[1])).exclusive():
    os.kill(os.getpid(), signal.SIGHUP)
"""


def test_a_command_that_lost_its_terminal_on_another_host_blocks_nobody(tmp_path, monkeypatch):
    monkeypatch.setattr(reconcile, "_LEASE_SECONDS", 2)
    (backing := tmp_path / "backing").mkdir()
    with stale_view(backing, tmp_path / "shared") as view:
        run = make_run(view.path / "run", cluster=ClusterSettings(executor="local"))
        assert subprocess.run([sys.executable, "-Pc", DIES_HOLDING_IT, run.path]).returncode == -1
        before = run.state.serial()
        reconcile.Reconciler(RunDir(run.path), patience=20).prune_jobs()
        assert run.state.serial() > before
