"""The settings of one group."""

from typing import Any, NamedTuple

from msgspec.structs import replace

from hpc_rl.lm.data.rows import Row
from hpc_rl.spec.sections.data import DataSettings
from hpc_rl.spec.sections.rollout import Sampling


class GroupSettings(NamedTuple):
    """The settings of one group, which may differ from task to task."""

    workflow: str
    workflow_kwargs: dict[str, Any]
    group_size: int
    sampling: Sampling
    is_eval: bool
    filter: str | None = None
    # If false, a sample that nothing scores keeps None as its reward.
    needs_reward: bool = True
    # The settings of the row's named data set. None stands for the job's `data` section.
    data: DataSettings | None = None

    def for_row(self, row: Row, data: DataSettings) -> "GroupSettings":
        """With the settings of the row's data set. `hpc-rl eval` may use the training sets."""
        sets = (self.is_eval and data.sets("eval")) or data.sets("train")
        if not row.dataset:
            return self
        return self._replace(data=replace(sets[row.dataset].settings, train=None, eval=None))
