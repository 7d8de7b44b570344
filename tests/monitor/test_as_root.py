"""An admin's commands act on a run as its owner, never as root."""

import json
import os
import signal

import pytest

from hpc_rl.cli.export import export
from hpc_rl.cli.run import cancel, resume, scale, wait
from hpc_rl.errors import BadInput
from hpc_rl.host.owner import OwnerCallFailed, as_owner
from hpc_rl.rundir.checkpoints import checkpoint_name
from tests.monitor.tools import (
    cli,
    ended_run,
    give_away,
    saved,
    write_steps,
)


def test_a_reader_that_is_stopped_is_given_up(tmp_path):
    with pytest.raises(OwnerCallFailed, match="no answer in 1 s"):
        as_owner(tmp_path, lambda: signal.raise_signal(signal.SIGSTOP), int, 1)


def test_a_folder_that_goes_or_becomes_a_link_wins_no_other_identity(public):
    give_away(run := ended_run(public / "run"))
    (public / "link").symlink_to(run.path)
    os.lchown(public / "link", 61002, 61002)
    assert as_owner(run.state_folder, os.getuid, int, 20) == 61001
    for name in ("link", "gone"):
        with pytest.raises(OwnerCallFailed, match="can't be opened"):
            as_owner(public / name / "state", os.getuid, int, 20)


def test_root_steers_no_other_users_run(public):
    give_away(run := ended_run(public / "run"))
    commands = {cancel: (), wait: (), scale: (2,), resume: ()}
    for command, rest in (commands | {export: (public / "out",)}).items():
        with pytest.raises(BadInput, match="sudo -u '#61001'"):
            command(run.path, *rest)


def test_root_reads_and_deletes_only_what_a_runs_owner_could(public):
    secret, (linked, own) = public / "secret", (ended_run(public / n) for n in ("linked", "own"))
    secret.write_text('{"step": 77}\n')
    secret.chmod(0o600)
    linked.metrics.symlink_to(secret)
    write_steps(saved(own, [1, 2, 3]), [1, 2])
    give_away(linked)
    give_away(own)
    os.chown(own.path, 0, 0)
    os.chown(own.checkpoints / checkpoint_name(1, 1, 1), 0, 0)
    first, second = json.loads(cli("runs", public, "--json").stdout)
    assert first["state"] == "unreadable" and "Permission denied" in first["reason"]
    assert (second["user"], second["step"]) == ("61001", 2)
    assert "can't be deleted" in cli("gc", own.path, "--delete", status=1).stderr
    assert sorted(os.listdir(own.checkpoints)) == [checkpoint_name(n, 1, 1) for n in (1, 3)]
    assert {each.lstat().st_uid for each in (own.path / "state").rglob("*")} == {61001}
