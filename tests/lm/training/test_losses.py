"""Each part of an algorithm gives the gradient of its formula, computed on whole logits."""

import statistics
from dataclasses import replace

import pytest
import torch
from torch.distributions import Categorical
from transformers import AutoModelForCausalLM

from hpc_rl.errors import RunError
from hpc_rl.lm.sample import Sample
from hpc_rl.weights.buckets import write_export
from tests.lm.training.plain_grpo import TEMPERATURE, distance, plain_logprobs, random_groups
from tests.lm.training.test_objective import MAX_NEW_TOKENS, backward, objective_for, plan_for

OWN = "tests.algorithms.user_functions"


@pytest.fixture
def network(tiny_llama):
    return AutoModelForCausalLM.from_pretrained(tiny_llama)


def trained(values, sample):
    return values[torch.tensor(sample.loss_mask) == 1]


def on_policy(network, groups):
    """Makes the groups the network's own. Returns each sample's trained log-probabilities."""
    samples = [sample for group in groups for sample in group]
    rows = plain_logprobs(network, samples)
    for sample, row in zip(samples, rows, strict=True):
        sample.logprobs = row.tolist()
    return list(map(trained, rows, samples))


def gradient_of(loss, network):
    loss.backward()
    return {name: each.grad for name, each in network.named_parameters()}


def centred(reward, others):
    return reward - statistics.mean([reward, *others])


def left_out(reward, others):
    return reward - statistics.mean(others)


def best_wins(reward, others):
    return float(reward > max(others))


def by_token(terms):
    return torch.cat(terms).mean()


def by_rollout(terms):
    return torch.stack([each.mean() for each in terms]).mean()


def by_constant(terms):
    return torch.cat(terms).sum() / (len(terms) * MAX_NEW_TOKENS)


@pytest.mark.parametrize(
    ("settings", "advantage", "average"),
    [
        ({"average": "token", "loss": "cispo"}, centred, by_token),
        ({"average": "constant"}, centred, by_constant),
        ({"loss": "gspo"}, centred, by_rollout),
        ({"advantage": "leave_one_out"}, left_out, by_rollout),
        ({"advantage": f"{OWN}:best_wins", "loss": f"{OWN}:reinforce"}, best_wins, by_rollout),
    ],
)
def test_the_first_gradient_is_the_policy_gradient(
    tiny_llama, network, settings, advantage, average
):
    groups = random_groups(3)
    advantages = [
        advantage(sample.reward, [other.reward for other in group if other is not sample])
        for group in groups
        for sample in group
    ]
    terms = [-a * row for a, row in zip(advantages, on_policy(network, groups), strict=True)]
    objective = objective_for(tiny_llama, scale_advantages=False, micro_batch_tokens=25, **settings)

    found, _ = backward(objective, groups)

    assert distance(found, gradient_of(average(terms), network)) < 1e-5


def test_three_siblings_give_the_gradient_and_the_reward_of_one(tiny_llama):
    (group,) = random_groups(1)
    for sample in group:
        sample.reward_parts = {"style": sample.reward / 2}
    one, _ = backward(objective_for(tiny_llama), [group])

    objective = objective_for(tiny_llama, micro_batch_tokens=20)
    three, figures = backward(objective, [[*group, group[0], group[0]]])

    assert distance(three, one) < 1e-5
    reward = statistics.mean(sample.reward for sample in group)
    assert (figures["reward"], figures["reward/style"]) == pytest.approx((reward, reward / 2))


def test_each_pass_trains_every_sample_once_with_its_siblings(tiny_llama):
    groups = [
        [sample for sample in group for _ in range(1 + sample.rollout_id % 3)]
        for group in random_groups(3)
    ]
    objective = objective_for(tiny_llama, passes=2, minibatches=3, micro_batch_tokens=20)

    updates = [
        [example.rollout[1] for part in update for example in part.layout.examples]
        for update in plan_for(objective, groups).updates
    ]

    everything = sorted(sample.rollout_id for group in groups for sample in group)
    for one_pass in (updates[:3], updates[3:]):
        assert sorted(each for update in one_pass for each in update) == everything
        assert sorted(len(set(update)) for update in one_pass) == [3, 3, 4]
    assert updates[:3] != updates[3:]


def test_a_later_update_is_clipped_against_the_weights_that_began_the_step(tiny_llama, network):
    (group,) = random_groups(1)
    began = [row.detach() for row in on_policy(network, [group])]
    objective = objective_for(tiny_llama, passes=2, scale_advantages=False)
    _, (second,) = plan_for(objective, [group]).updates
    for each in (network, objective.network):
        each.lm_head.weight.data *= 2

    loss, stats = objective(second)

    terms = []
    for sample, now, then in zip(group, plain_logprobs(network, group), began, strict=True):
        ratio = (trained(now, sample) - then).exp()
        advantage = sample.reward - statistics.mean(each.reward for each in group)
        terms.append(-torch.minimum(advantage * ratio, advantage * ratio.clamp(0.8, 1.2)))
    assert stats["clipped_share"].total > 0
    expected = gradient_of(by_rollout(terms), network)
    assert distance(gradient_of(loss, objective.network), expected) < 1e-5


def test_kl_pulls_towards_the_starting_model_and_entropy_away_from_certainty(tiny_llama, network):
    (group,) = random_groups(1)
    group = [replace(sample, reward=1.0) for sample in group]
    objective = objective_for(tiny_llama, kl_weight=0.3, entropy_weight=0.2, average="token")
    start = torch.cat(on_policy(network, [group])).detach()
    for each in (network, objective.network):
        each.lm_head.weight.data *= 3

    found, figures = backward(objective, [group])

    ratio = (start - torch.cat(on_policy(network, [group]))).exp()
    kl, entropies = (ratio - ratio.log() - 1).mean(), []
    for sample in group:
        logits = network(torch.tensor([sample.tokens])).logits[0, -sample.response_length - 1 : -1]
        entropies.append(trained(Categorical(logits=logits / TEMPERATURE).entropy(), sample))
    entropy = by_token(entropies)
    assert (figures["kl"], figures["entropy"]) == pytest.approx((kl.item(), entropy.item()), 1e-4)
    assert distance(found, gradient_of(0.3 * kl - 0.2 * entropy, network)) < 1e-4


def turns(rollout_id, reward, *lengths):
    """A tool says three tokens after each turn."""
    sample = Sample(tokens=[5], reward=reward, group_index=0, rollout_id=rollout_id)
    for length in lengths:
        sample.append_response_tokens([6] * length, [-5.0] * length)
        sample.append_response_tokens([7] * 3, trainable=False)
    return sample


def advantages_in(plan):
    ((micro_batch,),) = plan.updates
    return {key.rollout[1]: each.tolist() for key, each in micro_batch.known.advantages.items()}


def test_the_overlong_penalty_is_for_the_longest_turn_and_stays_out_of_the_reward(tiny_llama):
    objective = objective_for(tiny_llama, overlong_buffer=0.5, scale_advantages=False)
    group = [turns(0, 1.0, 4, 4), turns(1, 1.0, 6), turns(2, 1.0, 1, 8)]
    found = advantages_in(plan_for(objective, [group]))
    assert found == {0: [0.5] * 8, 1: [0] * 6, 2: [-0.5] * 9}
    _, figures = backward(objective, [group])
    assert (figures["reward"], figures["overlong_penalty"]) == (1, 0.5)


def test_a_removed_sample_moves_the_baseline_and_is_not_trained(tiny_llama):
    objective = objective_for(tiny_llama, scale_advantages=False)
    group = [turns(0, 1.0, 2), replace(turns(1, 0.0, 2), removed=True)]
    assert advantages_in(plan_for(objective, [group])) == {0: [0.5, 0.5]}


@pytest.mark.parametrize("advantage", ["group", "gae"])
def test_a_batch_with_nothing_to_train_has_no_gradient(tiny_llama, advantage):
    objective = objective_for(tiny_llama, advantage=advantage, kl_weight=0.1)
    found, figures = backward(objective, [[replace(turns(0, 1.0, 2), removed=True)]])
    assert figures["tokens"] == 0 and not any(each.any() for each in found.values())


def test_gae_runs_over_trained_tokens_and_the_critic_learns_their_returns(tiny_llama):
    settings = {"advantage": "gae", "gamma": 0.5, "gae_lambda": 0.5, "average": "token"}
    objective = objective_for(tiny_llama, scale_advantages=False, **settings)
    head = objective.policy["critic"].head
    head.bias.data.fill_(2.0)
    group = [turns(0, 10.0, 2, 1), turns(1, 0.0, 1)]

    # Before the end, a token's own error is 0.5 * 2 - 2. A quarter of the next one's is added.
    assert advantages_in(plan_for(objective, [group])) == {0: [-0.75, 1, 8], 1: [-2]}
    _, figures = backward(objective, [group])
    assert figures["value_loss"] == (0.75**2 + 1 + 8**2 + 2**2) / 4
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
    torch.testing.assert_close(critic(micro_batch.layout), torch.cat(expected)[:, 0])
    write_export(objective.export(), tmp_path, 2**29)
    _, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())


def test_a_users_functions_decide_the_reported_reward_and_add_figures(tiny_llama):
    objective = objective_for(tiny_llama, advantage=f"{OWN}:best_wins", loss=f"{OWN}:reinforce")
    _, figures = backward(objective, [[turns(0, 1.0, 2), turns(1, 0.0, 2)]])
    assert figures["reward"] == 5 and figures["surprise"] > 0


@pytest.mark.parametrize(
    ("key", "name", "rule"),
    [
        ("loss", "averaged", "one loss for each action"),
        ("loss", "detached", "with a gradient"),
        ("loss", "plain_figure", "hpc_rl.stats.Mean"),
        ("loss", "taken_name", "Rename loss"),
        ("advantage", "only_advantages", r"\(rewards, advantages\)"),
        ("advantage", "not_finite", "3 samples of group 0 it returned .*nan"),
    ],
)
def test_a_users_function_that_returns_the_wrong_thing_is_named(tiny_llama, key, name, rule):
    objective = objective_for(tiny_llama, **{key: f"{OWN}:{name}"})
    with pytest.raises(RunError, match=f"trainer.{key} {OWN}:{name} must return .*{rule}"):
        backward(objective, random_groups(1))
