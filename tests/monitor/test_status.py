import json
import sys
import time

import psutil
import pytest

from hpc_rl.cli.live_views import dashboard
from hpc_rl.cluster.executors import JobStatus
from hpc_rl.cluster.reconcile import RunSnapshot
from hpc_rl.monitor.advice import advice
from hpc_rl.monitor.formatting import duration
from hpc_rl.monitor.status import status_of
from hpc_rl.rundir.heartbeat import RecentLoad
from hpc_rl.rundir.state import TRAINER
from hpc_rl.spec.sections.cluster import ClusterSettings
from hpc_rl.spec.sections.rollout import RolloutSettings
from tests.monitor.tools import call, cli, ended_run, live_run, write_steps
from tests.rundir.builders import make_state


def status(run, seen=None):
    return status_of(run, RunSnapshot(run.state.read(), seen or {}))


def test_the_time_left_goes_by_the_usual_step_and_not_by_a_restart(tmp_path):
    run = live_run(tmp_path, steps=120)
    assert status(run).time_left is None
    write_steps(run, [30 * n + 7200 * (n > 15) for n in range(20)])
    assert status(run).time_left == 100 * 30


def test_a_duration_is_shown_in_its_two_largest_units():
    assert [duration(each) for each in (0.2, 3000, 3661, 86460)] == ["0s", "50m", "1h 1m", "1d"]


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        ("Priority", "(Priority: jobs of higher priority are ahead)"),
        ("QOSMaxWallDurationPerJobLimit", "never start"),
        ("AssocGrpGRES", "your account is at a limit"),
        ("Novel", "queued (Novel)."),
    ],
)
def test_slurms_reason_is_explained(tmp_path, reason, words):
    seen = {"7": JobStatus(TRAINER, "queued", "PENDING", reason)}
    assert words in status(live_run(tmp_path), seen).reason


def test_a_silent_controller_is_not_believed(tmp_path):
    run = live_run(tmp_path, usage={"time": time.time() - 7200})
    assert "silent for 2h" in status(run).warnings[0]


@pytest.mark.parametrize(
    ("rollout", "training", "present", "generating", "words"),
    [
        ({}, 100, 400, 380, None),
        ({}, 50, 400, 400, "50% of the time. 8 replicas in place of 4 could make steps up to 2.0 "),
        ({}, 10, 400, 400, "16 replicas in place of 4 could make steps up to 4.0 "),
        ({"max_concurrent": 4}, 50, 400, 400, "more replicas would not help"),
        ({}, 50, 100, 100, "only 1.0 of the 4 replicas are up"),
        ({}, 74, 400, 301, None),
        ({"max_staleness": 0}, 80, 400, 80, None),
        ({"max_staleness": 0}, 20, 400, 320, "8 replicas in place of 4 could make steps up to 1.7"),
        ({}, 100, 400, 100, "About 1 in place of 4 would keep up with the trainer, and free 6 GPU"),
        ({"max_staleness": 0}, 50, 400, 200, "max_staleness above 0, in a fork, could make"),
        ({"max_concurrent": 2}, 50, 400, 200, "max_concurrent above 2 could make steps up to 2.0"),
    ],
)
def test_advice_says_what_to_change_and_by_how_much(rollout, training, present, generating, words):
    rollout = RolloutSettings(backend="sglang:d4t2", **rollout)
    state = make_state(rollout=rollout, cluster=ClusterSettings(executor="slurm"))
    recent = RecentLoad(100, training, present, generating)
    assert words in advice(state, recent, 9) if words else not advice(state, recent, 9)
    assert not advice(state, recent, 1)


def test_status_and_top_read_little_of_a_long_run_and_fit_any_screen(tmp_path):
    run = live_run(tmp_path, steps=200_000)
    write_steps(run, range(100_000))
    before = psutil.Process().io_counters().read_chars
    found = status(run)
    assert psutil.Process().io_counters().read_chars - before < 100_000 < run.metrics.stat().st_size
    assert (found.step, found.time_left) == (100_000, 100_000)
    for width, height in ((5, 30), (80, 24), (200, 60)):
        lines = dashboard(run, found, width, height).plain.splitlines()
        assert max(map(len, lines)) <= width and len(lines) < height
    # The reward rises from 0 to 1, so the chart's top row is empty until near its end.
    top = next(line for line in lines if line.endswith("▆"))
    assert top[10:170].isspace() and float(top[:10]) > 0.99


def test_help_and_status_import_nothing_heavy(tmp_path):
    main = "from hpc_rl.cli.main import main; main()"
    heavy = {"torch", "numpy", "aiohttp", "jinja2", "prometheus_client", "tensorboard", "submitit"}
    for words in (["--help"], ["status", ended_run(tmp_path).path]):
        imports = call(sys.executable, "-Ximporttime", "-c", main, *words).stderr
        assert heavy & {line.split()[-1] for line in imports.splitlines()} == set()


def test_an_ended_run_has_no_time_left(tmp_path):
    ended_run(tmp_path)
    assert json.loads(cli("status", tmp_path, "--json").stdout)["time_left"] is None


def test_a_job_id_that_slurm_does_not_know_is_refused():
    assert "Slurm knows no job 12_3" in cli("status", "12_3", status=2, PATH="").stderr
