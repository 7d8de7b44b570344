"""The lease, between real processes that see one folder as two NFS clients would."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

from hpc_rl.fs.lease import Lease, LeaseHeld
from tests.fs.mounts import stale_view

# Each says that it is on a host of its own, so none can tell from a process id that another died.
PRELUDE = """
import pathlib, socket, sys
from hpc_rl.fs.lease import Lease
folder, host = pathlib.Path(sys.argv[1]), sys.argv[2]
if host:
    socket.gethostname = lambda: host
lease = Lease(folder / "lease", float(sys.argv[3]))
"""
HOLDER = """
with lease.hold(60):
    print("held", flush=True)
    sys.stdin.read()
"""
COUNTER = """
for _ in range(15):
    with lease.hold(120):
        inside = pathlib.Path(sys.argv[4])
        inside.mkdir()
        inside.rmdir()
"""


@pytest.fixture
def start():
    def started(program, *arguments):
        command = [sys.executable, "-c", PRELUDE + program, *map(str, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        stack.callback(process.kill)
        if program is HOLDER:
            assert process.stdout.readline() == "held\n"
        return process

    with ExitStack() as stack:
        yield started


@pytest.fixture
def views(tmp_path):
    (backing := tmp_path / "backing").mkdir()
    with stale_view(backing, tmp_path / "a") as one, stale_view(backing, tmp_path / "b") as other:
        yield one.path, other.path


def test_a_holder_that_dies_on_another_host_is_taken_over(views, start):
    start(HOLDER, views[0], "n1", 2).kill()
    with Lease(views[1] / "lease", 2).hold(60), pytest.raises(LeaseHeld, match="holds"):
        Lease(views[0] / "lease", 2).hold(0).__enter__()


def test_hosts_never_hold_it_together(views, start, tmp_path):
    racers = [start(COUNTER, views[n % 2], f"n{n}", 60, tmp_path / "inside") for n in range(4)]
    assert [racer.wait() for racer in racers] == [0] * 4


def test_a_live_holder_keeps_it_beyond_the_leases_time(start, tmp_path):
    holder = start(HOLDER, tmp_path, "n1", 0.5)
    with pytest.raises(LeaseHeld, match=f"Process {holder.pid} on n1"):
        Lease(tmp_path / "lease", 3).hold(4).__enter__()


def test_a_holder_that_died_on_this_host_is_not_waited_for(start, tmp_path):
    (holder := start(HOLDER, tmp_path, "", 3600)).kill()
    holder.wait()
    with Lease(tmp_path / "lease", 3600).hold(0), pytest.raises(LeaseHeld):
        Lease(tmp_path / "lease", 3600).hold(0).__enter__()


def test_a_holder_that_wakes_does_not_free_its_successors_lease(start, tmp_path):
    frozen = start(HOLDER, tmp_path, "n1", 3600)
    with Lease(tmp_path / "lease", 0.2).hold(60):
        frozen.stdin.close()
        assert frozen.wait() == 0
        with pytest.raises(LeaseHeld):
            Lease(tmp_path / "lease", 3600).hold(0).__enter__()


def test_it_does_not_bring_a_deleted_folder_back(tmp_path):
    with pytest.raises(FileNotFoundError):
        Lease(tmp_path / "gone/lease", 1).hold(0).__enter__()
    assert not list(tmp_path.iterdir())
