"""Tells a bad prompt, which is rejected, from a bug, which fails the run."""

from hpc_rl.errors import RunError


class FailureCounter:
    """Counts the tasks in a row that gave no group, and raises RunError when they are too many."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._failed = 0
        self._rejected = 0
        self._reason = ""

    @property
    def warning(self) -> str:
        if self._rejected < max(8, self._batch_size):
            return ""
        return f"The last {self._rejected} tasks were all rejected: {self._reason}"

    def succeeded(self) -> None:
        self._failed = self._rejected = 0

    def failed(self, error: str) -> None:
        """Every attempt at a task has failed."""
        self._failed += 1
        if self._failed >= max(4, self._batch_size):
            raise RunError(
                f"{self._failed} tasks in a row failed every attempt. The last:\n{error}"
            )

    def rejected(self, reason: str) -> None:
        self._rejected, self._reason = self._rejected + 1, reason
        if self._rejected >= max(1000, 50 * self._batch_size):
            raise RunError(self.warning)
