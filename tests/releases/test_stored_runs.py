"""Runs that earlier releases stored open whole, and go on."""

import json
import stat
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import Ending
from tests.releases.make_runs import JOBS, ROOT, STEPS, STOPPED_AT
from tests.runs.trial import Trial

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name.removesuffix(".tar.xz"))
def trial(request, name, tmp_path):
    with closing(Trial(tmp_path / name, {})) as trial:
        with tarfile.open(request.param) as archive:
            archive.extractall(tmp_path, filter="data")
        for file in [trial.folder / "job.yaml", *trial.run.glob("state/values/*/value.json")]:
            file.write_text(file.read_text().replace(str(ROOT), str(tmp_path)))
        yield trial
        trial.show_logs()


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_a_stored_run_resumes_to_a_clean_audit_with_its_earlier_metrics(trial, name):
    earlier = {file: (trial.run / file).read_bytes() for file in ("metrics.jsonl", "eval.jsonl")}
    rollouts = trial.rollouts()
    assert trial.status()["step"] == STOPPED_AT and rollouts
    assert json.loads(trial.cli("audit", "run", "--json").stdout)["ok"]
    trial.cli("export", "run", "exported")

    if name == "language":
        trial.cli("resume", "run")
        trial.cli("wait", "run")
    else:
        trial.cli("run", "job.yaml")
    trial.assert_completed(STEPS)
    assert [(each["step"], each["replay"] > 0) for each in trial.events("resumed")] == [(2, True)]
    assert all((trial.run / file).read_bytes().startswith(data) for file, data in earlier.items())
    assert trial.rollouts()[: len(rollouts)] == rollouts
    assert all((line.get("logprob_gap") or 0) < 1e-3 for line in trial.lines("metrics"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["control"])
def test_resume_closes_the_files_of_a_stored_run_that_has_completed(trial, name):
    run = RunDir(trial.run)
    run.state.update(lambda state: replace(state, ending=Ending("completed", "")))
    events = run.events.read_bytes()
    files = [run.job_file, run.events, run.inputs]
    assert all(file.stat().st_mode & stat.S_IROTH for file in files)
    trial.cli("resume", "run")
    assert trial.status()["state"] == "completed" and run.events.read_bytes() == events
    assert not any(file.stat().st_mode & stat.S_IROTH for file in files)
    assert len(run.public_events.read_bytes().splitlines()) == len(events.splitlines()) > 0


def test_the_stored_runs_stay_small():
    assert ARCHIVES and all(archive.stat().st_size < 2**21 for archive in ARCHIVES)
