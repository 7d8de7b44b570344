"""One run with two data sets, a filter, a curriculum and a failing reward, read in every way."""

import json
import re
import shutil
from contextlib import closing

import pandas as pd
import pytest

from hpc_rl import Run
from hpc_rl.errors import BadInput
from tests.runs.learning.conftest import with_theirs
from tests.runs.trial import Trial, language, merged

SETS = {"easy": ["always", "sometimes", "always"], "hard": ["never", "sometimes", "broken"]}
LABELS = [label for labels in SETS.values() for label in labels]
STEPS = 12


@pytest.fixture(scope="module")
def trial(tmp_path_factory, tiny_llama):
    files = {name: f"{name}.jsonl" for name in SETS}
    job = {
        "data": {"train": files, "eval": files, "curriculum": True},
        "rollout": {"reward": "theirs.py:by_label", "retries": 0, "max_staleness": 0},
        "trainer": {"algorithm": "dapo", "steps": STEPS, "loss": "theirs.py:surer", "lr": 0.01},
    }
    job["trainer"] |= {"passes": 8}
    with closing(
        Trial(tmp_path_factory.mktemp("samples"), merged(language(tiny_llama), job))
    ) as trial:
        for name, labels in SETS.items():
            rows = ({"prompt": f"{name} {n}", "answer": a, "n": n} for n, a in enumerate(labels))
            (trial.folder / files[name]).write_text("\n".join(map(json.dumps, rows)))
        trial.terminal = with_theirs(trial).cli("run", "job.yaml").stderr
        yield trial
        trial.show_logs()


def read(trial, *words):
    return list(map(json.loads, trial.cli(*words, "run", "--json").stdout.splitlines()))


def test_the_metrics_agree_with_the_samples(trial):
    run, audit = Run(trial.run), trial.assert_completed(STEPS)
    metrics = pd.DataFrame(run.metrics()).set_index("step")
    trained, rejected = (pd.DataFrame(run.rollouts(rejected=each)) for each in (False, True))
    scored = pd.concat([trained, rejected[rejected.cause == "filter"]])
    assert set(metrics.reward) == set(metrics.reward_std) == {0.5} and set(metrics.mixed_share) == {
        1
    }
    assert list(metrics.unfiltered_reward) == pytest.approx(
        list(scored.groupby("step").reward.mean())
    )
    cut_off = (trained.status == "truncated").groupby(trained.step).mean()
    assert list(metrics.truncated_share) == list(cut_off)
    assert set(metrics["easy/reward"].dropna()) == {0.5}
    groups = rejected.drop_duplicates("group_index")
    counts = groups.groupby("step").size().reindex(metrics.index, fill_value=0)
    assert list(metrics.rejected) == list(counts) and len(groups) == audit["rejected"]
    assert metrics["rejected/error"].sum() == metrics.failed_attempts.sum() == sum(groups.row == 6)
    assert metrics.rested.sum() == audit["rested"] > 20


def test_every_kind_of_sample_has_what_it_takes_to_judge_its_score(trial):
    (sample,) = read(trial, "rollouts", "--eval", "--step", "0", "--row", "4")
    assert sample == sample | {"dataset": "hard", "prompt": "hard 0", "label": "never", "reward": 0}
    assert sample["metadata"]["n"] == 0 and sample["version"] == 0
    assert sample["reward_parts"] == {"length": sample["response_length"]}
    solved = read(trial, "rollouts", "--rejected", "--dataset", "easy", "--min-reward", "1")
    assert {(each["row"], each["cause"]) for each in solved} == {(1, "filter"), (3, "filter")}
    assert {each["row"] for each in read(trial, "rollouts", "--reward", "0")} == {2, 5}
    failed = read(trial, "rollouts", "--eval", "--rejected")
    assert [(each["step"], each["prompt"], each["dataset"]) for each in failed] == [
        (step, "hard 2", "hard") for step in (0, STEPS)
    ]
    assert failed[0]["reason"].startswith("KeyError") and "no such test" not in failed[0]["reason"]
    assert "  label: never\n" in trial.cli("rollouts", "run", "--rejected", "--row", "4").stdout
    with pytest.raises(BadInput, match="easy, hard"):
        Run(trial.run).rollouts(dataset="medium")


def test_the_warnings_are_in_the_progress_the_status_and_the_report(trial):
    trial.cli("report", "run")
    views = [
        trial.terminal,
        trial.cli("status", "run").stdout,
        (trial.run / "report.html").read_text(),
    ]
    for words in ("Most responses are cut off", "Many rollouts fail", "The entropy has collapsed"):
        assert all(words in view for view in views), words
    assert re.findall(r"<h4>Step (\d+)", views[2])[:2] == ["0", str(STEPS)]


def test_each_prompts_history_outlives_its_samples(trial, tmp_path):
    copy = shutil.copytree(trial.run, tmp_path / "copy")
    for file in copy.glob("journal/*/*.groups"):
        file.unlink()
    assert Run(copy).rollouts() == []
    prompts = Run(copy).prompts()
    assert prompts == read(trial, "prompts")
    assert [(each["row"], each["label"]) for each in prompts] == list(enumerate(LABELS, 1))
    assert [each["solved"] for each in prompts] == [*LABELS[:-1], None]
    assert [each["reward"] for each in prompts] == [1, 0.5, 1, 0, 0.5, None]
    assert prompts[1]["rollouts"] + prompts[4]["rollouts"] == STEPS * 2 * 2
    _, *lines = trial.cli("prompts", "run", "--dataset", "hard").stdout.splitlines()
    assert [line.split()[:2] for line in lines] == [["4", "never"], ["6", "-"], ["5", "sometimes"]]
