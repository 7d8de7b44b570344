import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from hpc_rl.fs.shared_value import SharedValue

RACER = """
import json, pathlib, sys
from hpc_rl.fs.shared_value import SharedValue
register = SharedValue(pathlib.Path(sys.argv[1]), json.loads)
print(flush=True)
sys.stdin.read()
for number in range(40):
    register.update(lambda seen: [*seen, f"{sys.argv[2]} {number}"])
"""


@pytest.fixture
def register(tmp_path):
    register = SharedValue(tmp_path, json.loads)
    assert register.create([])
    return register


def others_write(folder, times):
    for _ in range(times):
        SharedValue(folder, json.loads).update(lambda seen: [*seen, "other"])


def test_racing_processes_make_each_change_exactly_once(register, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    racers = [subprocess.Popen([sys.executable, "-c", RACER, tmp_path, n], **pipes) for n in "abcd"]
    for racer in racers:
        with racer.stdout:
            racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
    assert [racer.wait() for racer in racers] == [0] * 4
    assert sorted(register.read()) == sorted(f"{name} {n}" for name in "abcd" for n in range(40))
    assert len(os.listdir(tmp_path)) < 20


@pytest.mark.parametrize("meanwhile", [1, 8, 9, 30])
@pytest.mark.parametrize("pause", ["after reading", "before renaming", "after renaming"])
def test_a_writer_that_freezes_makes_its_change_exactly_once(
    register, tmp_path, monkeypatch, pause, meanwhile
):
    paused, rename = [], Path.replace

    def reach(point):
        if point == pause and not paused:
            paused.append(point)
            others_write(tmp_path, meanwhile)

    def slow_rename(draft, target):
        if target.parent != tmp_path:
            return rename(draft, target)
        reach("before renaming")
        rename(draft, target)
        return reach("after renaming")

    monkeypatch.setattr(Path, "replace", slow_rename)
    register.update(lambda seen: reach("after reading") or [*seen, "frozen"])
    assert sorted(register.read()) == ["frozen", *["other"] * meanwhile]


@pytest.mark.parametrize("changes", [0, 30])
def test_only_one_creates_it(register, tmp_path, changes):
    others_write(tmp_path, changes)
    assert not SharedValue(tmp_path, json.loads).create(["second"])
    assert register.read() == ["other"] * changes


def test_no_change_writes_nothing(register):
    register.update(lambda seen: seen)
    assert register.serial() == 1
