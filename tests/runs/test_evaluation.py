"""Several data sets, pass@k, replicas that only evaluate, and `hpc-rl eval`."""

import json
from collections import Counter

import psutil
import pytest

SETS = {
    "train": {
        "big": {"path": "prompts.jsonl", "weight": 1},
        "small": {"path": "small.csv", "weight": 3, "prompt_key": "question"},
    },
    "eval": {"easy": {"path": "small.csv", "prompt_key": "question"}, "hard": "prompts.jsonl"},
}
# Two easy prompts and six hard ones. Of the six pairs among four tries, three hold the right one.
FIGURES = {
    "easy/reward": 1,
    "easy/count": 8,
    "easy/pass@1": 1,
    "easy/pass@2": 1,
    "hard/reward": 0.25,
    "hard/count": 24,
    "hard/pass@1": 0.25,
    "hard/pass@2": 0.5,
    "reward": 14 / 32,
    "count": 32,
    "pass@1": 3.5 / 8,
    "pass@2": 5 / 8,
}


@pytest.fixture
def trial(llama):
    trial = llama(
        data=SETS,
        rollout={"reward": "mine.py:by_set", "workflow": "mine.py:placed"},
        trainer={"steps": 12},
        eval={"every": 4, "samples": 4, "pass_at": [1, 2], "replicas": 1},
        callbacks=["mine.py:Pace", "mine.py:on_replicas_recreated"],
    )
    (trial.folder / "small.csv").write_text("question,answer\nOne?,1\nTwo?,2\n")
    return trial


def test_weighted_sets_and_a_dedicated_evaluator_survive_kills(trial):
    trial.pace("hold-4")
    trial.follow()
    trial.until_step(4)
    trial.kill("trainer")
    trial.pace("hold-7")
    trial.until(lambda: trial.step == 7 and len(trial.lines("eval")) == 2)
    psutil.Process(trial.status()["replicas"][0]["pid"]).kill()
    trial.until(lambda: [each["index"] for each in trial.events("replica_joined")].count(0) == 3)
    trial.finish()

    assert trial.lines("eval") == [pytest.approx({"step": n, **FIGURES}) for n in (0, 4, 8, 12)]
    assert trial.notes("versions") == [[step] for step in (0, 4, 8, 12) for _ in range(32)]
    assert {tuple(each) for each in trial.notes("placed")} == {(True, 0), (False, 1)}
    assert trial.lines("metrics")[0]["rollout/depth"] == 3
    assert trial.notes("recreated") == [[[0], True]]
    # Three passes of eight tasks, two rollouts each. The big set's quarter goes round it once.
    expected = {f"Say {n}.": 2 for n in range(6)} | {"One?": 18, "Two?": 18}
    assert Counter(each["prompt"] for each in trial.rollouts()) == expected
    trial.assert_completed(12)


@pytest.mark.quick
def test_the_other_replicas_evaluate_for_one_that_never_comes(cartpole):
    setup = ['case "$BASH_EXECUTION_STRING" in *"/run 0"?) sleep 999;; esac']
    trial = cartpole(eval={"every": 1, "replicas": 1}, cluster={"setup": setup})
    trial.cli("run", "job.yaml")
    assert {event["index"] for event in trial.events("replica_joined")} == {1}
    assert [line["step"] for line in trial.lines("eval")] == list(range(13))
    trial.assert_completed(12)


def test_eval_scores_a_model_with_no_trainer(trial):
    found = json.loads(trial.cli("eval", "job.yaml", "--json").stdout)
    assert len(found.pop("rollouts")) == 32
    assert found == pytest.approx(FIGURES | {"rejected": 0})
    shown = trial.cli("eval", "job.yaml", "--limit", 1, "trainer.steps=null").stdout
    assert "prompt: One?" in shown and "hard/count 4" in shown and "Two?" not in shown
    assert not trial.run.exists()
    trial.assert_no_process_left()


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("data.train.big.wieght=2", "weight"),
        ("data.train.big.weight=null", "every set of data.train a weight"),
        ("data.eval.easy.weight=2", "Remove its weight"),
        ("data.eval.hard=absent.jsonl", "data.eval.hard names"),
        ("eval.pass_at=[5]", "Raise eval.samples to 5"),
    ],
)
def test_a_wrong_set_or_k_is_refused(trial, override, words):
    assert words in trial.cli("check", "job.yaml", override, status=2).stderr
