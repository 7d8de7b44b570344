"""The rules that bound staleness without discarding anything, as pure functions.

A group whose oldest token has version `v` is due by step `v + max_staleness + 1`. Both rules keep
one invariant: for every step `d`, the groups that are due by `d` fit into the steps up to `d`.
`TaskScheduler`, in `controller/training/task_scheduler.py`, applies them.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

Key = TypeVar("Key")


class AdmissionWindow(NamedTuple):
    """Says how many prompts may be admitted, and which finished groups make the next batch."""

    batch_size: int
    max_staleness: int
    max_concurrent: int
    steps: int

    def due(self, version: int) -> int:
        return min(version + self.max_staleness + 1, self.steps)

    def capacity(self, version: int, accepted: int, running: int) -> int:
        """How many tasks may go to replicas that hold `version`.

        `accepted` counts the run's finished groups, trained or not.
        """
        room = self.due(version) * self.batch_size - accepted - running
        return max(0, min(room, self.max_concurrent - running))

    def choose_batch(
        self, step: int, finished: Mapping[Key, int], running: Iterable[int]
    ) -> list[Key] | None:
        """The groups for `step`, given every group's version. None means wait.

        Takes those due earliest, unless that would leave a running one no step to fit into.
        """
        if len(finished) < self.batch_size:
            return None
        by_age = sorted(finished, key=finished.__getitem__)
        rest = sorted([*(finished[key] for key in by_age[self.batch_size :]), *running])
        for count, version in enumerate(rest, start=1):
            if count > (self.due(version) - step) * self.batch_size:
                return None
        return by_age[: self.batch_size]
