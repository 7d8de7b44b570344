"""`runs`, `gc` and the admins' templates, on run directories in known states."""

import json
import os
import re
import shutil
import signal
import tempfile
import time
from pathlib import Path

import pytest
import yaml
from msgspec.structs import replace

from hpc_rl.cli.export import export
from hpc_rl.cli.run import cancel, resume, scale, wait
from hpc_rl.errors import BadInput
from hpc_rl.host.owner import OwnerCallFailed, as_owner
from hpc_rl.monitor import listing
from hpc_rl.monitor.listing import RunSearch
from hpc_rl.monitor.reclaim import delete_reclaimable, find_reclaimable
from hpc_rl.rundir.checkpoints import checkpoint_name, write_rank_manifest
from hpc_rl.rundir.heartbeat import GpuTime, Usage
from hpc_rl.rundir.journal.records import Checkpointed
from hpc_rl.rundir.journal.writer import Journal
from hpc_rl.rundir.state import TRAINER
from hpc_rl.spec.sections.cluster import ClusterSettings
from hpc_rl.weights.disk.version_folders import folder_name
from tests.conftest import missing
from tests.monitor.tools import ADMIN, call, cli, ended_run, live_run, program, write_steps
from tests.rundir.builders import commit, make_run
from tests.runs.trial import COMMAND

HOUR = 3600
LOCAL = ClusterSettings(executor="local")
ODD = "a \"b\" 'c' %j $HOME\nd"


@pytest.fixture
def root(tmp_path):
    live_run(tmp_path / "well", usage={"gpu_time": GpuTime(10 * HOUR, 2 * HOUR, HOUR), "gpus": 8})
    live_run(tmp_path / "idle", usage={"gpu_time": GpuTime(10 * HOUR, 6 * HOUR, 0), "gpus": 4})
    live_run(tmp_path / "stalled", usage={"progress_at": time.time() - 2 * HOUR})
    done = ended_run(tmp_path / "done")
    done.usage.publish(1, 0, Usage(gpu_time=GpuTime(5 * HOUR, 4 * HOUR, 0)))
    make_run(tmp_path / ODD, cluster=LOCAL)
    return tmp_path


@pytest.fixture
def public():
    """A folder that other users can reach, as pytest's own is not."""
    if os.geteuid() != 0:
        missing("acting for other users needs root")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def give_away(run):
    call("chown", "-hR", "61001:61001", run.path)


def saved(run, steps, days_ago=30):
    journal = Journal(run.journal)
    for step in steps:
        (folder := run.checkpoints / checkpoint_name(step, 1, 1)).mkdir()
        (folder / "weights").write_bytes(bytes(1000))
        write_rank_manifest(folder, [folder / "weights"], 0, 1)
        journal.append(Checkpointed(step, folder.name, 0))
    commit(journal)
    run.usage.publish(2, 0, Usage(time=time.time() - 30 * 24 * HOUR))
    for value in run.path.glob("state/values/*/*"):
        os.utime(value, (time.time() - days_ago * 24 * HOUR,) * 2)
    return run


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


def test_a_reader_that_is_stopped_is_given_up(tmp_path):
    with pytest.raises(OwnerCallFailed, match="no answer in 1 s"):
        as_owner(tmp_path, lambda: signal.raise_signal(signal.SIGSTOP), int, 1)


def test_a_folder_that_goes_or_becomes_a_link_wins_no_other_identity(public):
    give_away(run := ended_run(public / "run"))
    (public / "link").symlink_to(run.path)
    os.lchown(public / "link", 61002, 61002)
    assert as_owner(run.control, os.getuid, int, 20) == 61001
    for name in ("link", "gone"):
        with pytest.raises(OwnerCallFailed, match="can't be opened"):
            as_owner(public / name / "state", os.getuid, int, 20)


def test_root_steers_no_other_users_run(public):
    give_away(run := ended_run(public / "run"))
    commands = {cancel: (), wait: (), scale: (2,), resume: ()}
    for command, rest in (commands | {export: (public / "out",)}).items():
        with pytest.raises(BadInput, match="sudo -u '#61001'"):
            command(run.path, *rest)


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
    assert listed.sizes and not delete_reclaimable(run.path, listed, 0).sizes
    assert len(os.listdir(run.checkpoints)) == 2 and run.state.read() == resumed


@pytest.mark.parametrize(
    ("script", "name", "lenient"),
    [
        ("idle-gpus", "idle", {"IDLE_SHARE": "0.7"}),
        ("stalled-runs", "stalled", {"STALLED_FOR": "3h"}),
    ],
)
def test_a_script_names_the_run_at_fault_or_is_silent(root, script, name, lenient):
    out = call(ADMIN / script, root).stdout
    assert out.count(str(root)) == out.count(str(root / name)) == 2 and "The trainer is" in out
    quiet = call(ADMIN / script, root, **lenient)
    assert quiet.stdout + quiet.stderr == ""


def test_the_resume_script_leaves_other_users_runs_alone(public):
    give_away(make_run(public / "theirs", cluster=LOCAL))
    ended_run(public / "cancelled", "cancelled")
    make_run(public / ODD, cluster=LOCAL)
    (spy := public / "spy").write_text(
        f'#!/bin/sh\n[ "$1" = resume ] && printf "%s|" "$@" || exec {COMMAND} "$@"\n'
    )
    spy.chmod(0o755)
    out = call(ADMIN / "resume-runs", public, HPC_RL=str(spy)).stdout
    assert out == f"resume|--if-interrupted|{public / ODD}|"


def test_promtool_accepts_the_textfile(root):
    ended_run(root / "broken").metrics.mkdir()
    cli("exporter", root, "--textfile", file := root / "runs.prom")
    call("sh", "-c", '"$0" check metrics < "$1"', program("promtool"), file)
    text, well = file.read_text(), f'name="test",run="{root}/well",user='
    assert re.search(rf"^hpc_rl_run_idle_gpu_seconds_total{{{well}.*}} 7200.0$", text, re.M)
    assert re.search(r'broken",state="unreadable".* 1.0$', text, re.M)


def test_each_alert_fires_when_it_should_and_only_then(tmp_path):
    series = {
        'hpc_rl_run_quiet_seconds{run="a"}': "0+60x200",
        'hpc_rl_run_gpus{run="a"}': "8+0x200",
        'hpc_rl_run_idle_gpus{run="a"}': "1+0x40 6+0x160",
        'hpc_rl_run_restarts_total{run="a"}': "0+0x170 0+1x30",
        'hpc_rl_run_state{run="a",state="failed"}': "0+0x100 1+0x100",
        "hpc_rl_look_timestamp_seconds": "0+60x100 6000+0x100",
    }
    (group,) = yaml.safe_load((ADMIN / "alerts.yaml").read_text())["groups"]
    checks = [
        {"expr": 'count(ALERTS{alertstate="firing"}) or vector(0)', "eval_time": when}
        | {"exp_samples": [{"value": firing}]}
        for when, firing in (("55m", 0), ("195m", len(group["rules"])))
    ]
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}
    suite = {"rule_files": [str(ADMIN / "alerts.yaml")], "tests": [test]}
    (tmp_path / "suite.yaml").write_text(json.dumps(suite))
    call(program("promtool"), "check", "rules", ADMIN / "alerts.yaml")
    call(program("promtool"), "test", "rules", tmp_path / "suite.yaml")
