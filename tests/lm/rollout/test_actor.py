import asyncio
from pathlib import Path

import pytest

from hpc_rl.lm import family
from hpc_rl.lm.sample import decode_group
from hpc_rl.rollout.actor import ContractError, RolloutRejected
from hpc_rl.rundir.journal.records import GroupSummary, Task
from hpc_rl.spec.sections.rollout import Sampling
from hpc_rl.stats import metrics_of
from tests.lm.rollout.conftest import USER_CODE, chat
from tests.lm.waiting import is_gone, until

TASK = Task(id=5, item=1)


@pytest.fixture
def samples_of(run, start):
    return lambda *how, **rollout: decode_group(run(start(*how, **rollout).run(TASK)).data)


def test_a_task_becomes_a_group_of_scored_rollouts(run, start, tokenizer):
    group = run(start().run(TASK))
    samples = decode_group(group.data)
    assert (group.version, group.cost) == (3, len(tokenizer.encode(chat("2+2?"))) + 3 * 4)
    for index, sample in zip([15, 16, 17], samples, strict=True):
        assert (sample.index, sample.label, sample.metadata) == (index, "4", {"level": 1})
        assert tokenizer.decode(sample.prompt_tokens) == chat("2+2?")
    assert next(family.describe(group.data)) == {
        "group_index": 5,
        "rollout_id": 15,
        "prompt": "2+2?",
        "response": tokenizer.decode(samples[0].tokens[-4:], skip_special_tokens=True),
        "reward": 15,
        "version": 3,
        "label": "4",
        "metadata": {"level": 1},
        "status": "truncated",
        "response_length": 4,
        "reward_parts": {},
    }
    assert group.summary == GroupSummary(TASK.item, "", 3, 3, 4, 16, 15, 17, (2 / 3) ** 0.5, True)


def test_random_streams_follow_the_seed_and_the_rollout_and_not_the_replica(run, start):
    def responses(actor, task):
        return [tuple(each.response_tokens) for each in decode_group(run(actor.run(task)).data)]

    one, other, reseeded = start("twice"), start("twice"), start("twice", seed=1)
    elsewhere = responses(other, Task(id=6, item=1)) + responses(reseeded, TASK)
    assert responses(one, TASK) == responses(other, TASK)
    assert len({*responses(one, TASK), *elsewhere}) == 18


def test_a_groups_version_is_its_oldest_tokens(run, start, inputs):
    actor = start(sampling=Sampling(max_new_tokens=150))

    async def updated_meanwhile():
        running = asyncio.create_task(actor.run(TASK))
        await until(lambda: any(request.sampled for request in actor.engine._waiting))
        await actor.load(Path(inputs.model), 4)
        return await running

    group = run(updated_meanwhile())
    assert group.version == 3
    assert decode_group(group.data)[0].versions[-1] == 4


def test_an_evaluation_has_its_own_rows_and_sampling_and_keeps_only_the_text(run, start):
    actor = start(reward=f"{USER_CODE}:evaluated_reward")
    group = run(actor.run(Task(id=1, item=0, eval_step=3)))
    samples = decode_group(group.data)
    assert [(each.tokens, each.version) for each in samples] == [([], 3)] * 2
    assert all(each.response_length for each in samples) and group.version == 3
    assert metrics_of(group.stats) == {"reward": 2.5, "count": 2}


def test_rejected_rollouts_are_dropped_and_an_empty_group_is_rejected(samples_of):
    assert [sample.index for sample in samples_of("odd only")] == [15, 17]
    with pytest.raises(RolloutRejected, match="by_name rejected every rollout"):
        samples_of("nothing")


def test_siblings_share_a_rollout_id(samples_of):
    assert [sample.rollout_id for sample in samples_of("fan out")] == [15, 16, 16, 17, 17, 17]


def test_a_changed_prompt_is_rendered_afresh(samples_of, tokenizer):
    for sample in samples_of("new prompt"):
        assert tokenizer.decode(sample.prompt_tokens) == chat("2+2? Be brief.")
        assert sample.metadata["seen"] == 1


def test_a_new_sample_joins_its_rollout_and_keeps_its_own_reward(samples_of, tokenizer):
    sample = samples_of("new sample", reward=None)[0]
    assert tokenizer.decode(sample.prompt_tokens) == chat("Other")
    assert (sample.rollout_id, sample.group_index, sample.reward) == (15, 5, 0.5)


def test_tokens_that_a_workflow_chose_are_left_alone(samples_of):
    assert samples_of("own tokens")[0].prompt_tokens == [5, 6, 7]


def test_tool_output_between_turns_is_masked(samples_of):
    sample = samples_of("two turns")[0]
    assert (sample.loss_mask, sample.version) == ([1, 1, 0, 0, 1], 3)


def spoiling(**changes):
    return {"workflow": f"{USER_CODE}:spoiling", "workflow_kwargs": changes}


@pytest.mark.parametrize(
    ("rollout", "rule"),
    [
        ({"how": "text"}, "not a str"),
        ({"how": "no generation"}, "needs response tokens"),
        ({"how": "unknown setting"}, "repetition_penalty"),
        ({"how": "late prompt"}, "can't change once it has a response"),
        ({"workflow": f"{USER_CODE}:not_async"}, "must be an async function"),
        (spoiling(logprobs=[-1.0]), "logprobs needs an entry for each of the 4"),
        (spoiling(tokens=[1, 2, 3, 4]), "a prompt and then the response"),
        (spoiling(loss_mask=[2] * 4), "only 0 and 1"),
        (spoiling(versions=[-1] * 4), "needs the version"),
        (spoiling(rollout_id=None), "must keep rollout_id"),
        (spoiling(group_index=6), "must keep rollout_id"),
        (spoiling(), "must set sample.reward"),
    ],
)
def test_a_broken_rule_names_the_workflow_and_the_task(samples_of, rollout, rule):
    with pytest.raises(ContractError, match=rf"user_code.py:\w+ broke a rule on task 5 .*{rule}"):
        samples_of(reward=None, **rollout)


def test_a_call_that_would_mislead_the_trainer_breaks_a_rule(samples_of):
    rule = "2 tokens came with 1 log-probabilities"
    with pytest.raises(ContractError, match=f"miscounting broke a rule on task 5 .*{rule}"):
        samples_of(reward=None, workflow=f"{USER_CODE}:miscounting")


def test_a_call_that_narrows_the_choice_records_what_it_kept_though_the_job_does_not(samples_of):
    for sample in samples_of(workflow=f"{USER_CODE}:narrowing"):
        assert len(sample.kept_offsets) == 5 and len(sample.kept_ids) >= 4


def test_a_top_k_that_is_too_large_to_record_breaks_a_rule_only_if_it_is_recorded(samples_of):
    sampling = Sampling(top_k=2049, max_new_tokens=1)
    with pytest.raises(ContractError, match="top_k is 2049, but at most 2048"):
        samples_of(sampling=sampling)
    assert samples_of(sampling=sampling, top_p_replay=False)[0].kept_ids is None


def test_a_workflows_exception_or_nan_is_a_failed_attempt(samples_of):
    with pytest.raises(KeyError, match="the user's mistake"):
        samples_of("raise", reward=None)
    with pytest.raises(ValueError, match="finite number"):
        samples_of(reward=None, **spoiling(reward=float("nan")))


def test_cancelling_a_task_kills_its_reward(run, start, tmp_path):
    pid_file = tmp_path / "pids"
    hanging = spoiling(response="hang", label=str(pid_file))
    actor = start(reward=f"{USER_CODE}:obedient", group_size=1, **hanging)

    async def cancelled():
        running = asyncio.create_task(actor.run(TASK))
        await until(lambda: pid_file.exists() and pid_file.read_text())
        running.cancel()
        await until(lambda: all(is_gone(int(pid)) for pid in pid_file.read_text().split()))

    run(cancelled())


@pytest.mark.parametrize("key", ["reward", "workflow"])
def test_code_that_does_not_load_ends_the_run(start, key):
    with pytest.raises(ContractError, match='defines no "absent"'):
        start(**{key: f"{USER_CODE}:absent"})
