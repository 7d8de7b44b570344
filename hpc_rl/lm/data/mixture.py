"""Which row of which data set a training task gets."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from hpc_rl.rollout.data_order import shuffled
from hpc_rl.rundir.journal.records import Task


class Mixture:
    """Draws rows from several data sets by their weights.

    The sets lie end to end, and an epoch has as many tasks as they have rows. Weights divide each
    epoch among the sets. Every set cycles through its rows in one shuffled order across epochs, so
    even a set with a small share has all its rows used.
    """

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], seed: int) -> None:
        self._sizes = sizes
        self._first_rows = [0, *accumulate(sizes)]
        self._shares = shares_of(sum(sizes), weights)
        self._first_items = [0, *accumulate(self._shares)]
        self._orders = [shuffled(size, f"{seed}/set {n}") for n, size in enumerate(sizes)]

    def row_of(self, task: Task) -> int:
        which = bisect_right(self._first_items, task.item) - 1
        epochs = task.id // self._first_items[-1]
        turn = epochs * self._shares[which] + task.item - self._first_items[which]
        return self._first_rows[which] + self._orders[which][turn % self._sizes[which]]


def shares_of(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers that add up to `total`, each at least 1, as near the weights as can be."""
    exact = [total * weight / sum(weights) for weight in weights]
    shares = [max(1, round(each)) for each in exact]
    while surplus := sum(shares) - total:
        change = -1 if surplus > 0 else 1
        movable = (n for n, share in enumerate(shares) if share + change >= 1)
        shares[max(movable, key=lambda n: change * (exact[n] - shares[n]))] += change
    return shares
