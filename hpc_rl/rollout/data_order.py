"""The order of the data: every row once in each pass, shuffled anew."""

import random
from array import array

from hpc_rl.rundir.journal.records import Task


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


def shuffled(count: int, seed: str) -> "array[int]":
    """Four bytes a row. Python's own sort would take twenty times that while it worked."""
    import numpy as np

    # Of the random module, only random() is promised to stay the same between Pythons.
    draws = np.fromiter(iter(random.Random(seed).random, None), float, count)
    return array("I", draws.argsort(kind="stable").astype(np.uintc).tobytes())
