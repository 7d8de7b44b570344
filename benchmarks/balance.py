"""How much of a step is useful when ranks make their passes together, as under ZeRO 2 and 3.

The ranks are simulated: a pass takes as long as its longest row. The division of the groups among
them, and the packing of rows, are the trainer's own.
"""

from itertools import zip_longest

import numpy as np

from hpc_rl.algorithms.balance import balance_by_cost
from hpc_rl.lm.training.packing import Example, pack_rows

RANKS, GROUP_SIZE, PROMPT = 16, 8, 512
MEDIAN, SIGMA, LIMIT = 5000, 0.8, 16_384


def random_group(number: int, chance: np.random.Generator) -> list[Example]:
    prompt = tuple(chance.integers(200, size=PROMPT).tolist())
    lengths = chance.lognormal(np.log(MEDIAN), SIGMA, GROUP_SIZE).clip(1, LIMIT).astype(int)
    return [
        Example((number, rollout), prompt, [rollout] * length, [], [], [], [], [])
        for rollout, length in enumerate(lengths)
    ]


def useful_shares(group_count: int, seed: int = 0) -> tuple[float, float]:
    """The share of a step in which ranks compute, and the same with each prompt counted once."""
    chance = np.random.default_rng(seed)
    groups = [random_group(number, chance) for number in range(group_count)]
    costs = [PROMPT + sum(len(each.response) for each in group) for group in groups]
    budget = max(each.length for group in groups for each in group)
    rows = [
        [row.tokens.numel() for row in pack_rows([e for n in share for e in groups[n]], budget)]
        for share in balance_by_cost(costs, RANKS)
    ]
    step = RANKS * sum(map(max, zip_longest(*rows, fillvalue=0)))
    return sum(map(sum, rows)) / step, sum(costs) / step


if __name__ == "__main__":
    for count in (64, 256):
        columns = np.transpose([useful_shares(count, seed) for seed in range(5)])
        cells = (f"{np.median(each):.0%} ({min(each):.0%} to {max(each):.0%})" for each in columns)
        print(f"| {count} | {' | '.join(cells)} |")
