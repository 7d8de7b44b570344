"""Penalties, removed samples and the critic give each token the advantage of its formula."""

import statistics
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from hpc_rl.lm.sample import Sample
from hpc_rl.train.ranks import Ranks
from hpc_rl.weights.buckets import write_export
from tests.lm.training.plain_grpo import random_groups
from tests.lm.training.test_losses import trained
from tests.lm.training.test_objective import backward, objective_for, plan_for


def turns(rollout_id, reward, *lengths):
    """A tool says three tokens after each turn."""
    sample = Sample(tokens=[5], reward=reward, group_index=0, rollout_id=rollout_id)
    for length in lengths:
        sample.append_response_tokens([6] * length, [-5.0] * length)
        sample.append_response_tokens([7] * 3, trainable=False)
    return sample


def advantages_in(plan):
    ((micro_batch,),) = plan.updates
    return {
        key.rollout[1]: each.tolist() for key, each in micro_batch.precomputed.advantages.items()
    }


def test_the_overlong_penalty_is_for_the_longest_turn_and_stays_out_of_the_reward(tiny_llama):
    objective = objective_for(tiny_llama, overlong_buffer=0.5, scale_advantages=False)
    group = [turns(0, 1.0, 4, 4), turns(1, 1.0, 6), turns(2, 1.0, 1, 8)]
    found = advantages_in(plan_for(objective, [group]))
    assert found == {0: [0.5] * 8, 1: [0] * 6, 2: [-0.5] * 9}
    _, metrics = backward(objective, [group])
    assert (metrics["reward"], metrics["overlong_penalty"]) == (1, 0.5)


def test_a_removed_sample_moves_the_baseline_and_is_not_trained(tiny_llama):
    objective = objective_for(tiny_llama, scale_advantages=False)
    group = [turns(0, 1.0, 2), replace(turns(1, 0.0, 2), removed=True)]
    assert advantages_in(plan_for(objective, [group])) == {0: [0.5, 0.5]}


@pytest.mark.parametrize("advantage", ["group", "gae"])
def test_a_batch_with_nothing_to_train_has_no_gradient(tiny_llama, advantage):
    objective = objective_for(tiny_llama, advantage=advantage, kl_weight=0.1)
    found, metrics = backward(objective, [[replace(turns(0, 1.0, 2), removed=True)]])
    assert metrics["tokens"] == 0 and not any(each.any() for each in found.values())


def test_gae_runs_over_trained_tokens_and_the_critic_learns_their_returns(tiny_llama):
    settings = {"advantage": "gae", "gamma": 0.5, "gae_lambda": 0.5, "average": "token"}
    objective = objective_for(tiny_llama, scale_advantages=False, **settings)
    head = objective.policy["critic"].head
    head.bias.data.fill_(2.0)
    group = [turns(0, 10.0, 2, 1), turns(1, 0.0, 1)]

    # Before the end, a token's own error is 0.5 * 2 - 2. A quarter of the next one's is added.
    assert advantages_in(plan_for(objective, [group])) == {0: [-0.75, 1, 8], 1: [-2]}
    _, metrics = backward(objective, [group])
    assert metrics["value_loss"] == (0.75**2 + 1 + 8**2 + 2**2) / 4
    assert head.bias.grad.item() == pytest.approx(-(-0.75 + 1 + 8 - 2) / 4)

    scaled = advantages_in(plan_for(objective_for(tiny_llama, **settings), [group]))
    everything = scaled[0] + scaled[1]
    moments = statistics.mean(everything), statistics.pstdev(everything)
    assert moments == pytest.approx((0, 1), abs=1e-5)


def test_the_critic_values_the_state_before_a_token_and_is_not_published(
    tiny_llama, network, tmp_path
):
    objective, (group,) = objective_for(tiny_llama, advantage="gae"), random_groups(1)
    critic = objective.policy["critic"]
    torch.nn.init.normal_(critic.head.weight)
    ((micro_batch,),) = plan_for(objective, [group]).updates

    expected, by_id = [], {sample.rollout_id: sample for sample in group}
    for sample in (by_id[each.rollout[1]] for each in micro_batch.layout.examples):
        states = network.model(torch.tensor([sample.tokens])).last_hidden_state[0]
        expected.append(trained(critic.head(states[-sample.response_length - 1 : -1]), sample))
    torch.testing.assert_close(critic(micro_batch.layout, Ranks()), torch.cat(expected)[:, 0])
    write_export(objective.export(), tmp_path, 2**29)
    _, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())


def game(rollout_id, *rewards, outcome=0.0):
    """Two tokens a turn, each turn with its reward, and then a token of the environment's."""
    sample = Sample(tokens=[5], group_index=0, rollout_id=rollout_id)
    for reward in rewards:
        sample.append_response_tokens([6, 8], [-5.0] * 2, temperature=1.0)
        sample.add_reward(reward)
        sample.append_response_tokens([7], trainable=False)
    sample.reward = sum(rewards) + outcome
    return sample


def test_a_turn_gets_credit_only_for_what_is_earned_from_it_on(tiny_llama):
    objective = objective_for(tiny_llama, scale_advantages=False)
    group = [game(0, 3, 0), game(1, 0, 3), game(2, 0, outcome=6)]
    # From the first turn on they earn 3, 3 and 6, and from the second 0, 3 and still 6.
    assert advantages_in(plan_for(objective, [group])) == {
        0: [-1, -1, -3, -3],
        1: [-1, -1, 0, 0],
        2: [2, 2],
    }


@pytest.mark.parametrize("advantage", ["group", "leave_one_out"])
def test_a_reward_for_the_last_turn_alone_is_like_one_for_the_whole_rollout(tiny_llama, advantage):
    objective = objective_for(tiny_llama, advantage=advantage)
    group = [game(0, 0, 0, 1), game(1, 0.5), game(2, 0, 0)]
    whole = [replace(sample, turn_rewards=[]) for sample in group]
    assert advantages_in(plan_for(objective, [group])) == advantages_in(
        plan_for(objective, [whole])
    )


def test_gae_gives_a_turns_reward_to_its_last_token(tiny_llama):
    settings = {"advantage": "gae", "gamma": 0.5, "gae_lambda": 1.0, "scale_advantages": False}
    plan = plan_for(objective_for(tiny_llama, **settings), [[game(0, 4, 1, outcome=7)]])
    assert advantages_in(plan) == {0: [3, 6, 4, 8]}


OWN = """
from hpc_rl.stats import Mean

def by_place(samples):
    return [0, 0], [range(samples[0].response_length), 7]

def weighted(actions, settings):
    ids = Mean(int((actions.token_ids * actions.data["weight"]).sum()), 1)
    return -actions.logprobs * actions.data["weight"], {"ids": ids}
"""


def test_own_functions_give_an_advantage_a_token_and_read_token_ids_and_data(tiny_llama, tmp_path):
    (file := tmp_path / "by_token.py").write_text(OWN)
    objective = objective_for(tiny_llama, advantage=f"{file}:by_place", loss=f"{file}:weighted")
    group = [game(0, 0, 0), game(1, 0)]
    group[0].token_data["weight"], group[1].token_data["weight"] = [1, 0, 9, 0, 10, 9], [100, 0, 9]
    assert advantages_in(plan_for(objective, [group])) == {0: [0, 1, 3, 4], 1: [7, 7]}
    assert backward(objective, [group])[1]["ids"] == 6 + 80 + 600


@pytest.mark.parametrize(("advantage", "rewarded"), [("none", 0), ("group", 1)])
def test_a_teacher_adds_its_log_probability_less_the_students(
    tiny_llama, network, advantage, rewarded
):
    settings = {"advantage": advantage, "scale_advantages": False, "average": "token"}
    objective = objective_for(tiny_llama, teacher="big", teacher_weight=0.5, **settings)
    group, expected, excesses = [game(0, 2), game(1, 0)], 0, []
    for sample, of_reward in zip(group, [1, -1], strict=True):
        logits = network(torch.tensor([sample.tokens])).logits[0, :2]
        student = logits.log_softmax(-1)[[0, 1], [6, 8]]
        sample.logprobs[:2], sample.token_data["teacher_logprobs"] = student.tolist(), [-1, -9, 0]
        excesses.append(student.detach() - torch.tensor([-1, -9]))
        expected -= ((rewarded * of_reward - 0.5 * excesses[-1]) * student).sum() / 4
    expected.backward()
    found, metrics = backward(objective, [group])
    assert metrics["teacher_kl"] == pytest.approx(torch.cat(excesses).mean().item(), abs=1e-5)
    torch.testing.assert_close(found["lm_head.weight"], network.lm_head.weight.grad)
