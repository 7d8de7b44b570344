"""Several data sets, pass@k, replicas that only evaluate, and `hpc-rl eval`."""

import json
import re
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
    **dict.fromkeys(["failed", "easy/failed", "hard/failed"], 0),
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


def test_the_other_replicas_evaluate_for_one_that_never_comes(cartpole):
    # A local job's leader has the job's name and index as its arguments.
    setup = ['case "$(xargs -0 </proc/$PPID/cmdline)" in *"-rollout 0 "*) sleep 999;; esac']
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


FAILING = """
import asyncio, json

async def workflow(engine, sample):
    await engine.generate(sample)
    # In the set "hard", all goes well until the weights have been trained.
    is_hard = engine.is_eval and sample.metadata["dataset"] == "hard"
    fails = is_hard and (sample.version or ALWAYS)
    if fails and sample.prompt == "Say 0.":
        await asyncio.sleep(1000)
    if fails and sample.prompt in ("Say 1.", "Say 2.", "Say 3."):
        raise OSError("the sandbox is down")
    if fails and (sample.prompt == "Say 4." or sample.index % 2):
        return None
    sample.reward = -1.0 if is_hard and sample.prompt in ("Say 0.", "Say 1.", "Say 2.") else 1.0
    return sample

def on_evaluation(figures):
    with open("told.jsonl", "a") as file:
        file.write(json.dumps(figures) + "\\n")
"""


def failing(llama, always):
    """Of the six hard prompts one times out, three raise, one is rejected and one loses a half."""
    trial = llama(
        data={"eval": SETS["eval"]},
        rollout={"workflow": "failing.py:workflow", "reward": None, "retries": 0, "timeout": 5},
        trainer={"steps": 1},
        eval={"samples": 2, "pass_at": [1, 2]},
        checkpoint={"keep_best": 1},
        callbacks=["failing.py:on_evaluation"],
    )
    (trial.folder / "small.csv").write_text("question,answer\nOne?,1\nTwo?,2\n")
    (trial.folder / "failing.py").write_text(f"ALWAYS = {always}\n{FAILING}")
    return trial


@pytest.mark.quick
def test_failed_rollouts_lower_the_score_lose_keep_best_and_are_shown_everywhere(llama):
    trial = failing(llama, always=False)
    progress = trial.cli("run", "job.yaml").stderr

    # Five rollouts earn 1. The other eleven count as -1, which the first evaluation has seen.
    first, last = trial.lines("eval")
    assert (first["reward"], first["failed"]) == (4 / 16, 0)
    assert last == pytest.approx(
        {"step": 1, "reward": -6 / 16, "count": 16, "failed": 11, "failed_reward": -1}
        | {"pass@1": 2.5 / 8, "pass@2": 3 / 8}
        | {"easy/reward": 1, "easy/count": 4, "easy/failed": 0, "easy/pass@1": 1, "easy/pass@2": 1}
        | {"hard/reward": -10 / 12, "hard/count": 12, "hard/failed": 11}
        | {"hard/pass@1": 0.5 / 6, "hard/pass@2": 1 / 6}
    )
    assert [folder.name for folder in (trial.run / "best").iterdir()] == ["step-00000000"]

    said = "eval at step 1: reward -0.375 over 16 (11 failed)"
    assert said in progress and said in trial.cli("status", "run").stdout
    assert trial.status()["evaluation"] == last == {"step": 1} | trial.notes("told")[-1]
    assert "-0.375 (11 failed) at step 1" in trial.cli("top", "run", "--once").stdout
    assert json.loads(trial.cli("runs", ".", "--json").stdout)[0]["eval_failed"] == 11
    trial.cli("report", "run")
    page = re.sub("<.*?>", "", (trial.run / "report.html").read_text())
    assert "-0.375 (11 failed)" in page and "Failed rollouts in evaluations" in page
    trial.assert_completed(1)


def test_eval_counts_failed_rollouts_however_many_fail_in_a_row(llama):
    shown = failing(llama, always=True).cli("eval", "job.yaml", "rollout.max_concurrent=1").stdout
    figures = dict(re.findall(r"^(\S+) (\S+)$", shown, re.M))
    expected = {"reward": "0.3125", "count": "16", "failed": "11", "hard/failed": "11"}
    assert figures.items() >= (expected | {"pass@2": "0.375", "rejected": "5"}).items()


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


STALLING = """
import itertools, time, gymnasium

made = itertools.count()

class Costly(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        # The replica's first environment is for training, and the next three are evaluated.
        time.sleep(5 if self.number == 3 else 0)
        return 0, -10.0 * self.number, True, False, {}

    def __init__(self):
        self.number = next(made)
"""


def test_an_episode_that_times_out_counts_as_the_worst_one(cartpole):
    trial = cartpole(
        env={"id": "stalling.py:Costly", "copies": 1},
        rollout={"timeout": 3, "retries": 0},
        trainer={"steps": 1},
        eval={"episodes": 3},
    )
    (trial.folder / "stalling.py").write_text(STALLING)
    trial.cli("run", "job.yaml")
    expected = {"step": 0, "reward": -50 / 3, "count": 3, "failed": 1, "failed_reward": -20}
    assert trial.lines("eval")[0] == pytest.approx(expected)
