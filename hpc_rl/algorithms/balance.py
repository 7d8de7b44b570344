"""Dividing work evenly among ranks."""

import heapq
from collections.abc import Sequence


def balance_by_cost(costs: Sequence[int], ranks: int) -> list[list[int]]:
    """Each rank's indices into `costs`. The most expensive go first, to the least loaded rank."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, rank = loads[0]
        shares[rank].append(index)
        heapq.heapreplace(loads, (load + costs[index], rank))
    return [sorted(share) for share in shares]
