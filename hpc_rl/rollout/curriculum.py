"""`data.curriculum`: which prompts rest, because their groups have had equal rewards.

What it knows comes from the journal's records alone, so a restart or a fork makes the same choices.
"""

from collections.abc import Callable

from hpc_rl.rollout.data_order import Visit
from hpc_rl.rundir.journal import records
from hpc_rl.rundir.journal.records import Task

# By a row's level, in one of how many passes it is tried. A group with mixed rewards takes a row to
# level 0, and any other group raises its level. A new row is at level 1. So one flat group is
# enough to rest a new row, but is taken for chance in a row that has had mixed rewards.
_PERIODS = (1, 1, 8, 16, 32)
_NEW = 1


class Curriculum:
    """Each row's level, and from that whether a task rests."""

    def __init__(self, rows: int, visit_of: Callable[[Task], Visit]) -> None:
        self._levels = bytearray([_NEW]) * rows
        self._visit_of = visit_of

    def observe(self, record: records.Record) -> None:
        """Call it with every record of the journal, in order."""
        match record:
            case records.FinishedTask(summary=group) | records.RejectedTask(summary=group) if group:
                raised = min(self._levels[group.row] + 1, len(_PERIODS) - 1)
                self._levels[group.row] = 0 if group.is_mixed else raised
            case records.SettingsChanged(changes_rollouts=True):
                self._levels = bytearray([_NEW]) * len(self._levels)

    def resting_row(self, task: Task) -> int | None:
        """The task's row, if it rests in this pass. Rows take turns, so each pass tries some."""
        row, number = self._visit_of(task)
        return row if (number + row) % _PERIODS[self._levels[row]] else None
