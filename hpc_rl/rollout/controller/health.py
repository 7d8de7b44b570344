"""Signs of trouble: tasks that keep failing, a gap in log-probabilities, and skipped updates."""

from collections import deque
from statistics import median

from hpc_rl.errors import RunError
from hpc_rl.rundir.journal.records import GroupSummary

# The usual gap is the median of the last 20 normal steps, once there are 3.
_HISTORY, _MIN_HISTORY = 20, 3
_ALARM_FACTOR = 5
# Rounding alone stays below _HARMLESS_GAP in float32, and well below _MAX_GAP in any precision.
_HARMLESS_GAP, _MAX_GAP = 1e-3, 0.3
# Skipped steps in a row, besides those that were already under way when the first showed.
_MAX_SKIPPED = 3
# `status` shows a skipped step for this many steps.
_SHOWN_STEPS = 100


class FailureCounter:
    """Tells a bad prompt from a bug: it raises RunError when too many tasks in a row fail."""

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


def why_flat(group: GroupSummary | None) -> str:
    """To follow the reason for a rejection. If all are rejected, no step's metrics can say this."""
    if not group or group.is_mixed or group.mean is None:
        return ""
    lead = f". There is no learning signal: in the last group, every reward was {group.mean:g}"
    if 2 * group.truncated > group.rollouts:
        return (
            f"{lead}, and most responses were cut off. Look at rollout.sampling.max_new_tokens, "
            "and at `hpc-rl rollouts RUN --rejected`."
        )
    return f"{lead}. Look at rollout.reward, and at `hpc-rl rollouts RUN --rejected`."


class LogprobGapMonitor:
    """Warns when the engines' log-probabilities are further from the trainer's than usual."""

    def __init__(self) -> None:
        # Until the gap is normal again.
        self.warning = ""
        self._normal: deque[float] = deque(maxlen=_HISTORY)

    def is_alarming(self, step: int, gap: float) -> bool:
        limit = _MAX_GAP
        if len(self._normal) >= _MIN_HISTORY:
            limit = min(limit, max(_ALARM_FACTOR * median(self._normal), _HARMLESS_GAP))
        if gap <= limit:
            self._normal.append(gap)
            self.warning = ""
        else:
            self.warning = (
                f"logprob_gap was {gap:.2g} at step {step}, where at most {limit:.2g} is normal. "
                "The engines don't compute what the trainer does: look at their precision, "
                "rollout.server_args, and whether a workflow changes sampled tokens."
            )
        return bool(self.warning)


class SkippedSteps:
    """Counts the steps of one incarnation that skipped an update, and says when to fail."""

    def __init__(self, max_staleness: int) -> None:
        self.warning = ""
        self._limit = _MAX_SKIPPED + max_staleness + 1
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
