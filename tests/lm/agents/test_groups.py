"""What a workflow is told and may report, and what becomes of its group."""

import copy

import numpy as np
import pytest

from hpc_rl.lm.sample import Sample
from hpc_rl.rollout.actor import ContractError, RolloutRejected
from hpc_rl.stats import Count, metrics_of
from tests.lm.agents.conftest import MINE
from tests.lm.tiny_moe import save_tiny_moe


def changing(**changes):
    async def workflow(engine, sample):
        await engine.generate(sample, max_new_tokens=2)
        for name, change in changes.items():
            setattr(sample, name, change(sample))
        return sample

    return workflow


def test_a_workflow_knows_its_task_and_reports_metrics(bench):
    async def workflow(engine, sample):
        engine.record("size", engine.group_size + 10 * engine.is_eval)
        engine.record("calls", Count(1))
        return await engine.generate(sample, max_new_tokens=1)

    replica = bench(group_size=3)
    replica.within(workflow)
    replica.within(workflow, is_eval=True)
    metrics = metrics_of(replica.actor.take_stats())
    assert metrics == {"size": 3, "calls": 3, "eval/size": 13, "eval/calls": 3}
    assert replica.actor.take_stats() == {}


def test_mixed_rewards_rejects_a_group_whose_rewards_are_all_equal(bench):
    replica = bench(group_size=2, filter="mixed_rewards")
    assert len(replica.within(changing(reward=lambda sample: sample.index))) == 2
    with pytest.raises(RolloutRejected, match="filter mixed_rewards"):
        replica.within(changing(reward=lambda _: 1))


def test_a_users_filter_decides_and_must_say_yes_or_no(bench):
    with pytest.raises(RolloutRejected, match="has_an_even_rollout"):
        bench(filter=f"{MINE}:has_an_even_rollout").within(changing())
    with pytest.raises(ContractError, match=r"forgets_to_return .* task 5 .*False, not None"):
        bench(filter=f"{MINE}:forgets_to_return").within(changing())


@pytest.mark.parametrize(("extra", "total"), [({}, 0.75), ({"reward": 2}, 2)])
def test_a_rewards_parts_add_up_unless_it_names_the_total(bench, extra, total):
    [sample] = bench(reward=f"{MINE}:in_parts", reward_kwargs=extra).within(changing())
    assert (sample.reward, sample.reward_parts) == (total, {"right": 1, "short": -0.25})


def test_a_part_that_is_no_number_is_named(bench):
    with pytest.raises(ValueError, match=r"finite number.*its part 'style'"):
        bench().within(changing(reward=lambda _: {"right": 1, "style": None}))


def test_kept_sets_are_recorded_only_for_training_under_top_p(bench):
    replica = bench(top_p=0.5)
    assert len(replica.within(changing())[0].kept_offsets) == 3
    assert replica.within(changing(), is_eval=True)[0].kept_ids is None
    assert bench(top_p=0.5, top_p_replay=False).within(changing())[0].kept_ids is None
    assert bench().within(changing())[0].kept_ids is None


@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ({"kept_offsets": lambda sample: sample.kept_offsets[:-1]}, "a set for each of the 2"),
        ({"kept_ids": lambda sample: sample.kept_ids * 0 - 1}, "must be in its own kept set"),
        ({"routed_experts": lambda _: np.zeros((2, 2, 2))}, "one for each token but the last"),
    ],
)
def test_recorded_choices_that_do_not_fit_the_tokens_break_a_rule(bench, changes, rule):
    with pytest.raises(ContractError, match=f"calling broke a rule on task 5 .*{rule}"):
        bench(top_p=0.5).within(changing(**changes))


def test_a_stream_that_is_left_still_gets_its_experts(bench, tmp_path):
    async def workflow(engine, sample):
        async for _ in engine.stream(sample):
            if sample.response_length >= 3:
                break
        return [sample, await engine.generate(copy.copy(sample), max_new_tokens=1)]

    folder = save_tiny_moe(tmp_path, stop_logit=-50)
    left, continued = bench(folder, routing_replay=True).within(workflow)
    assert left.routed_experts.tolist() == continued.routed_experts[:-1].tolist()


def test_a_sibling_that_the_budget_left_nothing_for_is_dropped(bench):
    async def workflow(engine, sample):
        return [await engine.generate(Sample(prompt="a"), max_new_tokens=3) for _ in range(3)]

    assert [each.response_length for each in bench(max_rollout_tokens=5).within(workflow)] == [3, 2]
