"""Planning a step: which samples each update computes, and what each token's loss weighs.

No gradient depends on which rank holds which group, and siblings always share a minibatch.
"""

import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from hpc_rl.lm.training.packing import Example, PerToken, TokenLayout
from hpc_rl.spec.sections.trainer import TrainerSettings
from hpc_rl.train.objective import RankBatch
from hpc_rl.train.ranks import Ranks

# For the entropy, flat samples are scored without a gradient. Of more than this many tokens, only
# every second or third sample is, and so on up to every eighth.
_ALL_SCORED_TOKENS = 1024
_MAX_STRIDE = 8


class Precomputed(NamedTuple):
    """What is computed before a step's first update. A field that is not needed is empty."""

    version: int
    advantages: PerToken
    value_targets: PerToken
    proximal_logprobs: PerToken
    reference_logprobs: PerToken


class MicroBatch(NamedTuple):
    """The input of one forward and backward pass."""

    layout: TokenLayout
    weights: dict[Example, float]
    precomputed: Precomputed


def weighted_minibatches(
    examples: list[Example], settings: TrainerSettings, max_new_tokens: int, share: RankBatch
) -> Iterator[dict[Example, float]]:
    """For each update, this rank's examples with the weight of their tokens."""
    rng = random.Random(share.seed)
    for _ in range(settings.passes):
        for own in split_minibatches(examples, settings.minibatches, rng, share.ranks):
            yield token_weights(own, settings.average, max_new_tokens, share.ranks)


def entropy_sample(flat: list[Example], share: RankBatch) -> tuple[list[Example], int]:
    """Some of the flat examples, each as likely as any other, and how many each stands for."""
    tokens = sum(len(each.targets) for each in flat)
    stride = min(max(1, math.ceil(tokens / _ALL_SCORED_TOKENS)), _MAX_STRIDE)
    first = random.Random(share.seed + share.ranks.rank).randrange(stride)
    return flat[first::stride], stride


def split_minibatches(
    examples: Sequence[Example], count: int, rng: random.Random, ranks: Ranks
) -> list[list[Example]]:
    """This rank's part of each minibatch. Groups are spread over them, to balance the ranks."""
    if count == 1:
        return [list(examples)]
    shares = ranks.gather([each.rollout for each in examples], list[tuple[int, int]])
    rollouts = sorted({rollout for share in shares for rollout in share})
    rollouts.sort(key=lambda rollout: (rollout[0], rng.random()))
    minibatch_of = {rollout: number % count for number, rollout in enumerate(rollouts)}
    return [
        [each for each in examples if minibatch_of[each.rollout] == number]
        for number in range(count)
    ]


def flat_examples(advantages: Mapping[Example, Tensor], version: int) -> set[Example]:
    """The examples of flat groups: those whose advantages are all zero.

    The longest is left out if no other example would remain to measure `logprob_gap` on.
    """
    not_flat = {example.rollout[0] for example, each in advantages.items() if each.any()}
    flat = {example for example in advantages if example.rollout[0] not in not_flat}
    fresh = [example for example in advantages if version in example.versions]
    if fresh and flat.issuperset(fresh):
        flat.remove(max(fresh, key=lambda example: len(example.targets)))
    return flat


def token_weights(
    minibatch: Sequence[Example], average: str, max_new_tokens: int, ranks: Ranks
) -> dict[Example, float]:
    """What the loss of each of an example's tokens is multiplied by."""
    tokens: Counter[tuple[int, int]] = Counter()
    for example in minibatch:
        tokens[example.rollout] += len(example.targets)
    all_tokens, all_rollouts = ranks.sum([tokens.total(), len(tokens)])

    def divisor(example: Example) -> float:
        if average == "token":
            return all_tokens
        return all_rollouts * (tokens[example.rollout] if average == "rollout" else max_new_tokens)

    return {example: 1 / divisor(example) for example in minibatch}
