"""Tell a bad prompt, which is rejected, from a bug, which fails the run."""

from hpc_rl.errors import RunError
from hpc_rl.rundir.journal.records import Task


class FailureCounter:
    """Counts the training tasks in a row that gave nothing."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._failed = 0
        self._declined = 0
        self._reason = ""
        self.last_evaluation_error = ""

    def succeeded(self, task: Task) -> None:
        if task.eval_step is None:
            self._failed = self._declined = 0

    def failed(self, task: Task, error: str) -> None:
        """Every attempt at the task has failed."""
        if task.eval_step is not None:
            self.last_evaluation_error = error
            return
        self._failed += 1
        if self._failed >= max(4, self._batch_size):
            raise RunError(
                f"{self._failed} tasks in a row failed every attempt. The last:\n{error}"
            )

    def declined(self, task: Task, reason: str) -> None:
        if task.eval_step is None:
            self._declined, self._reason = self._declined + 1, reason
            if self._declined >= max(1000, 50 * self._batch_size):
                raise RunError(self._describe())

    def warnings(self) -> list[str]:
        return [self._describe()] if self._declined >= max(8, self._batch_size) else []

    def _describe(self) -> str:
        return f"The last {self._declined} tasks were all rejected: {self._reason}"
