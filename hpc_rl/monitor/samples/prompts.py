"""`hpc-rl prompts`: what each row has earned over a run. It needs no sample to be kept."""

import math
from array import array
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from hpc_rl.errors import BadInput
from hpc_rl.monitor.samples.outcomes import RunRows, outcomes
from hpc_rl.rundir.journal.segments import read_tail
from hpc_rl.rundir.layout import RunDir
from hpc_rl.spec.overrides import differences
from hpc_rl.spec.revisions import INPUT_KEYS, among

Solved = Literal["never", "sometimes", "always"]

# A group is kept as these numbers, so that a million samples take a few megabytes.
_ROW, _SET, _STEP, _REJECTED, _ROLLOUTS, _MEAN, _LOW, _HIGH, _MIXED = range(9)


class PromptHistories:
    """Each row's groups, trained on or rejected, since the run last changed its data or reward."""

    def __init__(self, run: RunDir, *, is_eval: bool = False, dataset: str | None = None) -> None:
        if not run.state.read().job.data or not (rows := RunRows(run, is_eval)).exist:
            raise BadInput(f"The tasks of {run.path} have no prompts. Use `hpc-rl rollouts`.")
        rows.check_dataset(dataset)
        self._rows = rows
        sets: dict[str | None, int] = {}
        numbers = array("d")
        first = _first_comparable_step(run)
        for outcome in outcomes(run):
            if outcome.is_eval != is_eval or outcome.step < first:
                continue
            row, name = rows.place_of(outcome.record)
            if dataset in (None, name):
                assert row
                numbers.extend(
                    (row, sets.setdefault(name, len(sets)), outcome.step, outcome.is_rejected)
                )
                group = outcome.record.summary
                if group and group.mean is not None:
                    numbers.extend(
                        (group.rollouts, group.mean, group.low, group.high, group.is_mixed)
                    )
                else:
                    numbers.extend((group.rollouts if group else 0, *[np.nan] * 3, 0))
        table = np.frombuffer(numbers).reshape(-1, _MIXED + 1)
        self._table = table = table[table[:, _ROW].argsort(kind="stable")]
        self._sets = list(sets)
        # Where each row's groups begin, and one more where the last row's end.
        self._bounds = np.append(np.flatnonzero(np.diff(table[:, _ROW], prepend=0)), len(table))
        # Over all rows.
        self.lowest = float(np.fmin.reduce(table[:, _LOW], initial=np.inf))
        self.highest = float(np.fmax.reduce(table[:, _HIGH], initial=-np.inf))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def by_row(self) -> Iterator[dict[str, Any]]:
        return map(self._record, range(len(self)))

    def hardest_first(self) -> Iterator[dict[str, Any]]:
        rollouts, starts = self._table[:, _ROLLOUTS], self._bounds[:-1]
        totals = np.add.reduceat(np.nan_to_num(self._table[:, _MEAN]) * rollouts, starts)
        means = totals / np.maximum(np.add.reduceat(rollouts, starts), 1)
        return map(self._record, means.argsort(kind="stable").tolist())

    def _record(self, index: int) -> dict[str, Any]:
        groups = self._table[self._bounds[index] : self._bounds[index + 1]].tolist()
        scored = [group for group in groups if not math.isnan(group[_MEAN])]
        row, count = int(groups[0][_ROW]), sum(group[_ROLLOUTS] for group in scored)
        text = self._rows.text_of(row)
        return {
            "row": row,
            "dataset": self._sets[int(groups[0][_SET])],
            "prompt": text["prompt"],
            "label": text["label"],
            "rollouts": int(sum(group[_ROLLOUTS] for group in groups)),
            "reward": sum(g[_MEAN] * g[_ROLLOUTS] for g in scored) / count if count else None,
            "solved": self._solved(scored),
            "groups": len(groups),
            "rejected": int(sum(group[_REJECTED] for group in groups)),
            "steps": [int(group[_STEP]) for group in scored],
            "rewards": [group[_MEAN] for group in scored],
        }

    def _solved(self, groups: list[list[float]]) -> Solved | None:
        """The run's highest reward counts as solved. If it has had only one, any above 0 does."""
        if not groups:
            return None
        rewards = {group[column] for group in groups for column in (_LOW, _HIGH)}
        if len(rewards) > 1 or any(group[_MIXED] for group in groups):
            return "sometimes"
        is_best = rewards == {self.highest} and (self.highest > self.lowest or self.highest > 0)
        return "always" if is_best else "never"


def _first_comparable_step(run: RunDir) -> int:
    """Before it, a row was another prompt, or its rewards were on another scale."""
    changes = read_tail(run.journal).ledger.changes
    revisions = run.state.read().revisions
    first, old = 0, revisions[0]
    for change in changes:
        new = revisions[change.revision]
        keys = set(differences(old.job, new.job)) - {"data.curriculum"}
        is_other = among(keys, (*INPUT_KEYS, "rollout.reward", "rollout.reward_kwargs"))
        if change.step and (is_other or old.edited_in(new)):
            first = change.step + 1
        old = new
    return first
