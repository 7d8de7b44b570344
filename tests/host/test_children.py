import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest

from hpc_rl.host.children import Child
from tests.lm.waiting import is_gone, until

STUBBORN = "trap '' TERM; sleep 60 & echo $$ $!; wait"
PARENT = """
import sys
from hpc_rl.host.children import Child
child = Child(["sh", "-c", sys.argv[1]])
print("started", file=sys.stderr, flush=True)
sys.stdin.read()
"""


def all_end(pids):
    asyncio.run(until(lambda: all(map(is_gone, pids)), limit=10))


@pytest.mark.parametrize("whole_group", [False, True])
def test_a_child_and_its_children_die_with_a_killed_parent(whole_group):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [sys.executable, "-c", PARENT, STUBBORN], start_new_session=True, **pipes
    ) as parent:
        parent.stderr.readline()
        printed = {int(pid) for pid in parent.stdout.readline().split()}
        family = {process.pid for process in psutil.Process(parent.pid).children(recursive=True)}
        assert len(printed) == 2 and printed <= family
        (os.killpg if whole_group else os.kill)(parent.pid, signal.SIGKILL)
        all_end(family)


def test_stopping_ends_a_group_that_ignores_sigterm():
    with Child(["sh", "-c", STUBBORN], stdout=subprocess.PIPE) as child:
        pids = [int(pid) for pid in child.stdout.readline().split()]
        child.stop()
        child.stop()
    all_end(pids)
