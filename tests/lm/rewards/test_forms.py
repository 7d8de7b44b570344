"""Rewards in our form, verl's and TRL's, alone and several together."""

import asyncio
import functools

import numpy as np
import pytest

from hpc_rl.errors import BadInput
from hpc_rl.lm.rewards import gsm8k
from hpc_rl.lm.rewards.functions import RewardFunction, RewardSetup, reward_setups
from hpc_rl.lm.rewards.pool import RewardError, RewardPool, RewardScorer
from hpc_rl.lm.rewards.scores import Score, score_of
from hpc_rl.lm.sample import Sample
from hpc_rl.spec.job import DataSettings, Job
from hpc_rl.spec.sections.rollout import RewardSettings, RolloutSettings

VERL = {"data_source": "sums", "reward_model": {"ground_truth": "7"}, "extra_info": {"index": 3}}
ASKED = [{"role": "user", "content": "3+4?"}]


def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    right = solution_str == ground_truth
    return {
        "score": right + bonus,
        "acc": right,
        "pred": solution_str,
        "from": [data_source],
        **extra_info,
    }


@functools.wraps(compute_score)
def decorated(*arguments, **keywords):
    return compute_score(*arguments, **keywords)


async def only_some(solution_str, ground_truth, method="strict"):
    return float(solution_str == ground_truth)


def shortest_of_group(completions, **columns):
    return np.array([len(each) == min(map(len, completions)) for each in completions])


async def in_messages(prompts, completions, solution, level, **_):
    assert prompts[0][-1]["content"] == "3+4?"
    rows = zip(completions, solution, level, strict=True)
    return [n * (reply[0]["content"] == right) if n else None for reply, right, n in rows]


def repeats(completions, question):
    return [
        asked in reply[0].get("content") for reply, asked in zip(completions, question, strict=True)
    ]


def one_number(completions):
    return 1.0


def in_parts(sample):
    return {"right": 1, "long": -0.25, "found": sample.response}


def scores(name, *samples, **setup):
    return RewardFunction(RewardSetup(f"{__name__}:{name}", **setup)).score(samples)


def given_by(rewards, samples):
    """Through real processes."""
    data = DataSettings(train="unused", answer_key="solution")
    job = Job(name="a", run_dir="b", data=data, rollout=RolloutSettings(reward=rewards))

    async def score():
        pools = {name: RewardPool(setup, 2) for name, setup in reward_setups(job).items()}
        try:
            for pool in pools.values():
                await pool.start()
            await RewardScorer(pools).score(samples)
        finally:
            for pool in pools.values():
                pool.close()

    asyncio.run(score())
    return samples


@pytest.mark.parametrize("name", ["compute_score", "decorated"])
def test_a_function_for_verl_gets_its_columns_and_score_is_its_total(name):
    [score] = scores(name, Sample(response="7", metadata=VERL), kwargs={"bonus": 2})
    assert score == Score(3, {"acc": 1, "index": 3}, {"pred": "7", "from": "['sums']"})


def test_the_ground_truth_is_the_label_or_else_verls_own_column():
    assert scores("only_some", Sample(response="7", metadata=VERL)) == [Score(1)]
    assert scores("only_some", Sample(response="8", label="8", metadata=VERL)) == [Score(1)]


def test_a_function_for_trl_gets_the_prompts_column_too():
    sample = Sample(prompt="3+4?", response="3+4? 7")
    assert scores("repeats", sample, prompt_keys=("question",)) == [Score(1)]


@pytest.mark.parametrize("prompt", [ASKED, "3+4?"])
def test_a_function_for_trl_gets_columns_and_the_form_of_completions_that_it_reads(prompt):
    samples = [
        Sample(prompt=prompt, response=response, label="7", metadata={"level": level})
        for response, level in (("7", 2), ("8", 2), ("7", 0))
    ]
    assert scores("in_messages", *samples, answer_keys=("solution",)) == [Score(2), Score(0), None]


def test_a_function_for_trl_must_score_each_completion():
    with pytest.raises(ValueError, match="returns a list"):
        scores("one_number", Sample())


def test_trls_own_rewards_run_unchanged():
    def reward(name, *responses):
        samples = [Sample(prompt="3+4?", response=each, label="$7$") for each in responses]
        function = RewardFunction(RewardSetup(f"trl.rewards:{name}", answer_keys=("solution",)))
        return [score.total for score in function.score(samples)]

    assert reward("accuracy_reward", r"\boxed{7}", r"\boxed{8}") == [1, 0]
    assert reward("think_format_reward", "<think>a</think>7", "7") == [1, 0]


def test_several_rewards_are_weighted_and_each_is_reported():
    rewards = {
        "right": "gsm8k",
        "brief": RewardSettings(function=f"{__file__}:shortest_of_group", weight=0.5),
        "parts": RewardSettings(function=f"{__file__}:in_parts", weight=0),
        "level": f"{__file__}:in_messages",
    }
    first, second = given_by(
        rewards,
        [
            Sample(prompt="3+4?", response=response, label="7", metadata={"level": level})
            for response, level in (("7", 2), ("It is 7", 0))
        ],
    )
    assert (first.reward, second.reward) == (3.5, 1)
    assert second.reward_parts == {
        "right": 1,
        "brief": 0,
        "parts": 0.75,
        "parts/right": 1,
        "parts/long": -0.25,
    }
    assert second.reward_notes == {"parts/found": "It is 7"}


def test_a_sample_that_no_reward_applies_to_is_not_scored_zero():
    sample = Sample(prompt=ASKED, label="7", metadata={"level": 0})
    with pytest.raises(RewardError, match="Every reward returned None"):
        given_by(f"{__file__}:in_messages", [sample])


def test_our_own_form_adds_up_its_numbers_and_keeps_its_text():
    assert score_of({"score": 1.0, "acc": True, "pred": "7"}) == Score(
        2, {"score": 1, "acc": 1}, {"pred": "7"}
    )
    assert score_of({"reward": 3, "acc": 1, "pred": None}) == Score(3, {"acc": 1}, {"pred": None})


@pytest.mark.parametrize("value", [True, 1, np.float32(1), np.bool_(True)])
def test_any_kind_of_number_is_a_score(value):
    assert score_of(value) == Score(1)


@pytest.mark.parametrize(
    "value",
    [None, "1", float("nan"), float("inf"), [1], np.ones(2), {"a": "1"}, {"a": 1, "b": None}],
)
def test_what_is_not_a_finite_number_is_no_score(value):
    with pytest.raises(ValueError, match="finite number"):
        score_of(value)


def test_a_reward_is_named_bare_or_by_import_string():
    for name in ("gsm8k", "hpc_rl.lm.rewards:gsm8k"):
        assert RewardFunction(RewardSetup(name)).function is gsm8k
    with pytest.raises(BadInput, match="Did you mean gsm8k"):
        RewardFunction(RewardSetup("gsm8"))
    with pytest.raises(BadInput, match="Name a function"):
        RewardFunction(RewardSetup("math:pi"))
