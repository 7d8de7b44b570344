"""`hpc-rl gc` deletes only what an ended run no longer needs."""

import os
from pathlib import Path

from msgspec.structs import replace

from hpc_rl.monitor.reclaim import delete_reclaimable, find_reclaimable
from hpc_rl.rundir.checkpoints import checkpoint_name
from hpc_rl.rundir.state import TRAINER
from hpc_rl.weights.disk.version_folders import folder_name
from tests.monitor.tools import cli, ended_run, live_run, saved


def test_gc_lists_first_and_spares_the_live_the_recent_and_the_last(tmp_path):
    old = saved(ended_run(tmp_path / "old", "cancelled"), [1, 2])
    saved(ended_run(tmp_path / "recent"), [1, 2], days_ago=1)
    saved(live_run(tmp_path / "live"), [1, 2])
    damaged = saved(ended_run(tmp_path / "damaged"), [1, 2])
    (damaged.checkpoints / checkpoint_name(2, 1, 1) / "weights").write_bytes(b"1" * 1000)
    spent = [old.checkpoints / checkpoint_name(1, 1, 1), old.weights / folder_name(1, 1, 1)]
    spent.append(old.checkpoints / f".{checkpoint_name(3, 1, 2)}")
    by_hand = [old.checkpoints / "my-copy", old.weights / "merged", old.path / ".final.bak"]
    by_hand += [old.weights / "version-1", old.checkpoints / checkpoint_name(1, 7, 3)]
    for folder in (*spent[1:], old.final, *by_hand):
        folder.mkdir()
    (old.weights / folder_name(2, 1, 2)).symlink_to(old.final)

    def everything():
        return {path for path in tmp_path.rglob("*") if "state" not in path.parts}

    before = everything()
    listed = cli("gc", old.path).stdout
    assert [Path(line.split()[-1]) for line in listed.splitlines()] == spent
    assert everything() == before
    assert "last checkpoint is damaged" in cli("gc", tmp_path, "--delete", status=1).stderr
    assert before - everything() == {*spent, *(p for p in before if p.parent == spent[0])}


def test_gc_spares_a_run_that_was_resumed_after_the_listing(tmp_path):
    run = saved(ended_run(tmp_path), [1, 2])
    listed = find_reclaimable(run.path, 0)
    resumed = run.state.update(lambda state: replace(state, ending=None, jobs={"7": TRAINER}))
    assert listed and not delete_reclaimable(run.path, listed, 0)
    assert len(os.listdir(run.checkpoints)) == 2 and run.state.read() == resumed
