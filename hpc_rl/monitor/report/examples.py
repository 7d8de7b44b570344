"""The rollouts that a report shows: those of a few prompts, early and late in the run."""

from contextlib import closing
from itertools import takewhile
from typing import NamedTuple

from hpc_rl.errors import RunError
from hpc_rl.monitor.samples.outcomes import StepOutcome, outcomes
from hpc_rl.monitor.samples.rollouts import RolloutFields, RolloutFilter, Rollouts
from hpc_rl.monitor.samples.turns import TextPart, parts_of
from hpc_rl.rundir.journal.group_files import GroupReader
from hpc_rl.rundir.journal.segments import journal_files
from hpc_rl.rundir.layout import RunDir

_Pair = tuple[StepOutcome, StepOutcome]


class PromptExample(NamedTuple):
    """The best and the worst rollout of an early group, and of a late one if there is one."""

    title: str
    groups: list[list[RolloutFields]]
    # The prompt, as far as they all begin with the same.
    opening: list[TextPart]


def examples_of(run: RunDir, count: int) -> tuple[list[PromptExample], str]:
    """Up to `count` prompts of training and as many of evaluation, or why none can be read."""
    try:
        with closing(GroupReader(run.journal)) as reader:
            found = [_example(run, pair, reader) for pair in _chosen(run, count)]
    except RunError as error:
        return [], str(error)
    return [each for each in found if each.groups], ""


def _chosen(run: RunDir, count: int) -> list[_Pair]:
    """The prompts whose reward has moved most, over the most steps."""
    present = set(journal_files(run.journal, ".groups"))
    # By whether it is of an evaluation, and by row. Under row -1 are the first and last of all.
    pairs: dict[tuple[bool, int], _Pair] = {}
    for outcome in outcomes(run):
        data, summary = outcome.record.data, outcome.record.summary
        if data and data.file in present:
            for row in {summary.row if summary else -1, -1}:
                first, _ = pairs.get((outcome.is_eval, row), (outcome, outcome))
                pairs[outcome.is_eval, row] = first, outcome
    chosen = []
    for is_eval in (True, False):
        own = [pair for (kind, row), pair in pairs.items() if kind == is_eval and row >= 0]
        best = sorted(own, key=_interest, reverse=True)[:count]
        # Within one pass over the data, no prompt comes twice.
        has_repeats = any(early.step < late.step for early, late in best)
        chosen += best if has_repeats or (is_eval, -1) not in pairs else [pairs[is_eval, -1]]
    return chosen


def _interest(pair: _Pair) -> tuple[bool, float, int]:
    early, late = ((each.record.summary and each.record.summary.mean) or 0 for each in pair)
    span = pair[1].step - pair[0].step
    return span > 0, abs(late - early) * span, span


def _example(run: RunDir, pair: _Pair, reader: GroupReader) -> PromptExample:
    is_eval = pair[0].is_eval
    rollouts = Rollouts(run, RolloutFilter(eval=is_eval))
    groups = [rollouts.samples_of(each, reader) for each in pair[pair[0].step == pair[1].step :]]
    ranked = [sorted(group, key=lambda each: -(each["reward"] or 0)) for group in groups if group]
    rows = dict.fromkeys(str(group[0]["row"]) for group in ranked if group[0].get("row"))
    title = "Evaluation" if is_eval else "Training"
    title += f", {'rows' if len(rows) > 1 else 'row'} {' and '.join(rows)}" * bool(rows)
    ends = [
        [group[0], *[group[-1]] * (group[-1]["reward"] != group[0]["reward"])] for group in ranked
    ]
    columns = zip(*(parts_of(each) for group in ends for each in group), strict=False)
    shared = takewhile(lambda parts: len(set(parts)) == 1 and parts[0].kind == "input", columns)
    return PromptExample(title, ends, [parts[0] for parts in shared] if len(rows) < 2 else [])
