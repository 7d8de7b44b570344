"""Undoing a submission, and what an earlier or a later release has stored."""

import json
import os
import struct
import zlib

import msgspec
import pytest

from hpc_rl.errors import BadInput, RunError
from hpc_rl.fs.owned import record_files
from hpc_rl.rundir.journal.segments import read_tail
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import Ending, ExitReason
from tests.rundir.builders import make_run


def submitted(path):
    run = make_run(path)
    (inputs := run.inputs / "0123abcd").mkdir()
    (inputs / "train.rows").write_text("ours")
    record_files(inputs)
    run.job_file.write_text("ours")
    (run.logs("trainer") / "12_0_log.out").write_text("ours")
    run.write_exit_reason("12", ExitReason("crash", "ValueError: no"))
    return run


def test_an_erased_submission_leaves_nothing(tmp_path):
    submitted(tmp_path / "run").erase()
    assert not os.listdir(tmp_path)


def test_erasing_keeps_the_users_files_and_a_new_run_can_start_among_them(tmp_path):
    run = submitted(tmp_path)
    planted = [folder / "NOTES.txt" for folder in tmp_path.glob("**/")]
    for file in [*planted, run.metrics]:
        file.write_text("mine")
    run.erase()
    left = [file for file in tmp_path.rglob("[!.]*") if file.is_file() and file.name != "secret"]
    assert [file.read_text() for file in left] == ["mine"] * (len(planted) + 1)
    assert not run.holds_run() and not run.foreign_files()
    assert make_run(tmp_path).state.read().steps == 4


def test_erasing_keeps_a_users_folder_whose_name_looks_like_one_of_ours(tmp_path):
    run = submitted(tmp_path)
    (dated := run.inputs / "20260131").mkdir()
    (dated / "data.csv").write_text("mine")
    run.erase()
    assert (dated / "data.csv").read_text() == "mine"


def rewrite_state(run, change):
    (file,) = run.path.glob("state/values/*/value.json")
    change(stored := json.loads(file.read_text()))
    file.write_text(json.dumps(stored))
    return file


def test_an_earlier_releases_state_gets_the_new_format_and_is_closed_to_others(run):
    old = rewrite_state(run, lambda stored: stored.update(format=1))
    old.chmod(0o644)
    reopened = RunDir.open(run.path)
    reopened.end(Ending("cancelled", ""))
    reopened.make_folders()
    assert json.loads(max(run.path.glob("state/values/*/value.json")).read_text())["format"] == 2
    assert old.stat().st_mode & 0o077 == 0


def test_a_later_releases_setting_asks_for_an_upgrade(run):
    rewrite_state(run, lambda stored: stored["job"].update(novelty=1))
    with pytest.raises(BadInput, match="Upgrade"):
        RunDir.open(run.path)


def test_a_later_releases_record_asks_for_an_upgrade(run, open_journal):
    open_journal()
    record = msgspec.msgpack.encode(["Novelty", 1])
    with next(run.journal.glob("*/*.ledger")).open("ab") as file:
        file.write(struct.pack("<II", len(record), zlib.crc32(record)) + record)
    with pytest.raises(RunError, match="Upgrade"):
        read_tail(run.journal)
