"""`hpc-rl runs` finds and shows every run, whatever state the others are in."""

import os
import shutil

from hpc_rl.monitor import listing
from hpc_rl.monitor.listing import RunSearch
from hpc_rl.spec.sections.cluster import ClusterSettings
from tests.monitor.tools import cli, ended_run, live_run


def test_runs_has_a_line_for_each_and_adds_up_their_gpu_hours(root):
    _, *rows, total = (line.split() for line in cli("runs", root).stdout.splitlines())
    assert [row[1] for row in rows] == ["interrupted", "completed", *["running"] * 3]
    assert rows[-1][-5:] == ["8", "10.0", "2.0", "1.0", str(root / "well")]
    assert total == ["total", "12", "25.0", "12.0", "1.0"]
    assert "not a folder" in cli("runs", root / "typo", status=2).stderr


def test_a_search_has_a_depth_and_follows_no_link(tmp_path):
    near, far = (ended_run(tmp_path / "root" / path).path for path in ("a/b", "a/c/d"))
    (tmp_path / "root/link").symlink_to(ended_run(tmp_path / "outside").path)
    (tmp_path / "root/loop").symlink_to(".")
    assert RunSearch([tmp_path / "root"], 2).runs == [near]
    assert RunSearch([tmp_path / "root"], 9).runs == [near, far]


def test_a_folder_that_looks_like_a_run_hides_none_below_it(tmp_path):
    (tmp_path / "inputs").mkdir()
    (tmp_path / "state").mkdir()
    below = ended_run(tmp_path / "runs/a").path
    assert below in RunSearch([tmp_path], 4).runs


def test_no_comment_in_the_queue_hides_a_run(tmp_path, monkeypatch):
    for n in range(1100):
        (tmp_path / f"link{n}").symlink_to(f"link{n + 1}")
    named = [tmp_path / "link0", ended_run(tmp_path / "whole").path]
    monkeypatch.setattr(listing, "runs_in_queue", lambda: named)
    found = listing.RunListing([], 0, queued=True).runs
    assert [run.state for run in found.values()] == ["unreadable", "completed"]


def test_no_damaged_run_hides_another(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "READ_TIMEOUT_SECONDS", 4)
    names = ("fifo", "gone", "odd", "torn", "vast", "whole")
    runs = {name: ended_run(tmp_path / name) for name in names}
    runs["vast"].metrics.write_text(f'{{"step": {10**400}}}\n')
    os.mkfifo(runs["fifo"].metrics)
    shutil.rmtree(runs["gone"].path / "state")
    runs["odd"].metrics.write_text('{"step": "many"}\n')
    for value in runs["torn"].path.glob("state/values/*/*"):
        value.write_text("{")
    found = listing.RunListing([tmp_path], 1, queued=False).runs
    assert [run.state for run in found.values()] == [*["unreadable"] * 5, "completed"]
    assert "no answer in 4 s" in found[runs["fifo"].path].reason


def test_slurm_is_asked_once_for_all_runs_and_its_silence_hides_none(tmp_path):
    for name in "abc":
        live_run(tmp_path / name, cluster=ClusterSettings(executor="slurm"))
    (tmp_path / "squeue").write_text(f"#!/bin/sh\necho >> {tmp_path}/asked\nexit 1\n")
    (tmp_path / "squeue").chmod(0o755)
    done = cli("runs", tmp_path, PATH=str(tmp_path))
    assert done.stdout.count("running") == 3 and "Slurm did not answer" in done.stderr
    assert (tmp_path / "asked").read_text() == "\n"
