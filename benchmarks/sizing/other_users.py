"""The seeded load of other users' jobs, which the real and the simulated cluster both get."""

import random
from typing import NamedTuple

# The GPU time that arrives, as a share of the cluster's.
LOADS = {"quiet": 0.2, "typical": 0.7, "crowded": 0.95}


class OtherJob(NamedTuple):
    arrives: float
    size: int
    lasts: float
    # Half of them have a higher priority than the run, and half a lower.
    outranks: bool


def other_jobs(load, capacity, sizes, lengths, until, seed=0):
    """Arrivals are Poisson. Sizes are drawn evenly from `sizes`, and lengths between `lengths`."""
    chance, now = random.Random(seed), 0.0
    mean_work = sum(sizes) / len(sizes) * sum(lengths) / 2
    while (now := now + chance.expovariate(LOADS[load] * capacity / mean_work)) < until:
        yield OtherJob(now, chance.choice(sizes), chance.uniform(*lengths), chance.random() < 0.5)
