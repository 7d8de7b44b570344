"""The steps whose updates the trainer has skipped, and when they are too many."""

# In a row, besides those that were already under way when the first showed.
_TOLERATED = 3
# For so many steps, `status` still tells of one.
_SHOWN_STEPS = 100


class SkippedSteps:
    """Counted in one incarnation."""

    def __init__(self, max_staleness: int) -> None:
        self.warning = ""
        self._limit = _TOLERATED + max_staleness + 1
        self._in_a_row = 0
        self._last = 0

    def add(self, step: int, reason: str) -> str | None:
        """An empty reason is a step that was applied. Returns why the run must fail, if it must."""
        self._in_a_row = self._in_a_row + 1 if reason else 0
        if reason:
            self.warning, self._last = f"Step {step} skipped an update. {reason}", step
        elif step > self._last + _SHOWN_STEPS:
            self.warning = ""
        if self._in_a_row < self._limit:
            return None
        return (
            f"{self._limit} steps in a row skipped an update, the last being step {step}. {reason} "
            "Fix the reward or the environment, then `hpc-rl resume --accept-changes`."
        )
