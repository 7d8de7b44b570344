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
