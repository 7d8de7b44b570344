"""Whether the engines' log-probabilities are further from the trainer's than they have been."""

from collections import deque
from statistics import median

_HISTORY = 20
_LEAST_HISTORY = 3
_FACTOR = 5
# Rounding alone stays below the first in float32, and well below the second in any precision.
_NEGLIGIBLE = 1e-3
_NEVER_NORMAL = 0.3


class Drift:
    def __init__(self) -> None:
        # Until the gap is normal again.
        self.warning = ""
        self._normal: deque[float] = deque(maxlen=_HISTORY)

    def is_alarming(self, step: int, gap: float) -> bool:
        limit = _NEVER_NORMAL
        if len(self._normal) >= _LEAST_HISTORY:
            limit = min(limit, max(_FACTOR * median(self._normal), _NEGLIGIBLE))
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
