"""The rules that bound staleness without discarding anything, as pure functions.

A group whose oldest token has version `v` is due by step `v + max_staleness + 1`. Both rules keep
one invariant: for every step `d`, the groups that are due by `d` fit into the steps up to `d`.
A task whose progress is saved counts as running, with the version that it began with, even while
it has no replica. So the invariant holds when it goes on with newer weights.
`TaskScheduler`, in `controller/training/task_scheduler.py`, applies them.
"""

from collections.abc import Iterable, Mapping, Sequence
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
        self,
        step: int,
        finished: Mapping[Key, int],
        running: Iterable[int],
        preferred: Sequence[Key] = (),
    ) -> list[Key] | None:
        """The groups for `step`, given every group's version. None means wait.

        Takes the `preferred` batch, or else the groups that are due earliest, unless that would
        leave another group no step to fit into.
        """
        if len(finished) < self.batch_size:
            return None
        unfinished = list(running)
        for batch in (preferred, sorted(finished, key=finished.__getitem__)[: self.batch_size]):
            if len(taken := finished.keys() & batch) == self.batch_size:
                rest = [version for key, version in finished.items() if key not in taken]
                if self._fit_after(step, rest + unfinished):
                    return list(batch)
        return None

    def _fit_after(self, step: int, versions: list[int]) -> bool:
        places = enumerate(sorted(versions), start=1)
        return all(n <= (self.due(version) - step) * self.batch_size for n, version in places)
