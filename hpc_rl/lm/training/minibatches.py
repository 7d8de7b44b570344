"""Dividing a batch among optimizer steps, and weighing the tokens of each.

No gradient depends on which rank holds which group, and siblings always stay together.
"""

import random
from collections import Counter
from collections.abc import Mapping, Sequence

from hpc_rl.lm.training.packing import Example
from hpc_rl.train.ranks import Ranks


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


def flat_examples(advantages: Mapping[Example, float], version: int) -> set[Example]:
    """The examples of flat groups: those whose advantages are all zero.

    The longest is left out if no other example would remain to measure `logprob_gap` on.
    """
    not_flat = {example.rollout[0] for example, advantage in advantages.items() if advantage}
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
