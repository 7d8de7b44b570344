"""Each part of an algorithm gives the gradient of its formula, computed on whole logits."""

import statistics
from dataclasses import replace

import pytest
import torch
from torch.distributions import Categorical

from tests.lm.training.plain_grpo import TEMPERATURE, distance, plain_logprobs, random_groups
from tests.lm.training.test_objective import MAX_NEW_TOKENS, backward, objective_for, plan_for

OWN = "tests.algorithms.user_functions"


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
    three, metrics = backward(objective, [[*group, group[0], group[0]]])

    assert distance(three, one) < 1e-5
    reward = statistics.mean(sample.reward for sample in group)
    assert (metrics["reward"], metrics["reward/style"]) == pytest.approx((reward, reward / 2))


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

    found, metrics = backward(objective, [group])

    ratio = (start - torch.cat(on_policy(network, [group]))).exp()
    kl, entropies = (ratio - ratio.log() - 1).mean(), []
    for sample in group:
        logits = network(torch.tensor([sample.tokens])).logits[0, -sample.response_length - 1 : -1]
        entropies.append(trained(Categorical(logits=logits / TEMPERATURE).entropy(), sample))
    entropy = by_token(entropies)
    assert (metrics["kl"], metrics["entropy"]) == pytest.approx((kl.item(), entropy.item()), 1e-4)
    assert distance(found, gradient_of(0.3 * kl - 0.2 * entropy, network)) < 1e-4
