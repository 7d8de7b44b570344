"""The order of the data: every row once in each pass, shuffled anew."""

import random
from array import array
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from hpc_rl.rundir.journal.records import Task
from hpc_rl.rundir.state import Inputs
from hpc_rl.spec.job import Job


class DataOrder:
    """Maps task ids to rows. It depends only on the seed, so only the next id has to be saved."""

    def __init__(self, items: int | None, seed: int) -> None:
        self._items = items
        self._seed = seed
        self._pass = -1
        self._rows = array("I")

    def task(self, task_id: int) -> Task:
        if self._items is None:
            return Task(task_id, 0)
        number, place = divmod(task_id, self._items)
        if number != self._pass:
            self._pass, self._rows = number, shuffled(self._items, f"{self._seed}/{number}")
        return Task(task_id, self._rows[place])


class Visit(NamedTuple):
    """A training task's row, and its number among the tasks that have that row, from 0."""

    row: int
    number: int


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

    def visit(self, task: Task) -> Visit:
        which = bisect_right(self._first_items, task.item) - 1
        epochs = task.id // self._first_items[-1]
        turn = epochs * self._shares[which] + task.item - self._first_items[which]
        number, place = divmod(turn, self._sizes[which])
        return Visit(self._first_rows[which] + self._orders[which][place], number)


def visits_of(job: Job, inputs: Inputs) -> Callable[[Task], Visit]:
    """Which row each training task of a language job gets."""
    assert job.data
    if weights := [each.weight for each in job.data.sets("train").values() if each.weight]:
        return Mixture(inputs.train_sizes, weights, inputs.first_seed(job)).visit
    return lambda task: Visit(task.item, task.id // (inputs.train_items or 1))


def shares_of(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers that add up to `total`, each at least 1, as near the weights as can be."""
    exact = [total * weight / sum(weights) for weight in weights]
    shares = [max(1, round(each)) for each in exact]
    while surplus := sum(shares) - total:
        change = -1 if surplus > 0 else 1
        movable = (n for n, share in enumerate(shares) if share + change >= 1)
        shares[max(movable, key=lambda n: change * (exact[n] - shares[n]))] += change
    return shares


def shuffled(count: int, seed: str) -> "array[int]":
    """Four bytes a row. Python's own sort would take twenty times that while it worked."""
    import numpy as np

    # Of the random module, only random() is promised to stay the same between Pythons.
    draws = np.fromiter(iter(random.Random(seed).random, None), float, count)
    return array("I", draws.argsort(kind="stable").astype(np.uintc).tobytes())
