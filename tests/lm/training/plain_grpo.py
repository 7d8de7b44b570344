"""GRPO computed the plain way, on padded rows with whole logits, and batches to try it on."""

import random
import statistics

import torch

from hpc_rl.lm.sample import Sample

TEMPERATURE = 0.7


def random_groups(count, seed=0, version=0):
    """Ragged groups with untrained stretches, and log-probabilities on both sides of the cap."""
    chance = random.Random(seed)

    def tokens(low, high):
        return [chance.randrange(3, 200) for _ in range(chance.randint(low, high))]

    groups = []
    for index in range(count):
        prompt = tokens(1, 12)
        groups.append(
            [
                Sample(tokens=prompt, group_index=index, rollout_id=4 * index + number)
                for number in range(3 + index % 2)
            ]
        )
        for sample in groups[-1]:
            sample.reward = chance.random()
            for _ in range(chance.randint(1, 2)):
                sampled = tokens(1, 6)
                logprobs = [chance.uniform(-6.8, -4.8) for _ in sampled]
                sample.append_response_tokens(sampled, logprobs, version=version)
                sample.append_response_tokens(tokens(0, 2), trainable=False)
    return groups


def plain_logprobs(network, samples, temperature=TEMPERATURE):
    """For each sample, over its response."""
    width = max(len(sample.tokens) for sample in samples)
    ids = torch.tensor([each.tokens + [0] * (width - len(each.tokens)) for each in samples])
    mask = torch.arange(width) < torch.tensor([[len(each.tokens)] for each in samples])
    logits = network(input_ids=ids, attention_mask=mask.long(), use_cache=False).logits
    table = (logits[:, :-1] / temperature).log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    return [
        row[len(each.prompt_tokens) - 1 : len(each.tokens) - 1]
        for row, each in zip(table, samples, strict=True)
    ]


def plain_gradients(network, groups):
    """Of -A * min(w, 2) * log-probability, averaged in each rollout and then over them."""
    terms = []
    for group in groups:
        rewards = [sample.reward for sample in group]
        for sample, logprobs in zip(group, plain_logprobs(network, group), strict=True):
            centred = sample.reward - statistics.mean(rewards)
            advantage = centred / (statistics.stdev(rewards) + 1e-6)
            weights = (logprobs.detach() - torch.tensor(sample.logprobs)).exp().clamp(max=2)
            terms.append((-advantage * weights * logprobs)[torch.tensor(sample.loss_mask) == 1])
    network.zero_grad()
    torch.stack([each.mean() for each in terms]).mean().backward()
    return {name: each.grad for name, each in network.named_parameters() if each.grad is not None}


def distance(found, expected):
    """Between two gradients, relative to the expected one's norm."""
    difference = torch.cat([(found[name] - expected[name]).flatten() for name in expected])
    return (difference.norm() / torch.cat([g.flatten() for g in expected.values()]).norm()).item()
