"""The admins' scripts, alerts and Prometheus text file, on run directories in known states."""

import json
import re

import pytest
import yaml

from tests.monitor.tools import (
    ADMIN,
    LOCAL,
    ODD,
    call,
    cli,
    ended_run,
    give_away,
    program,
)
from tests.rundir.builders import make_run
from tests.runs.trial import COMMAND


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
