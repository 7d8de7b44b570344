"""Runs that earlier releases stored open whole, and go on."""

import json
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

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


def test_the_stored_runs_stay_small():
    assert ARCHIVES and all(archive.stat().st_size < 2**21 for archive in ARCHIVES)
