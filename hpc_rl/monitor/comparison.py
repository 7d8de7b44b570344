"""Several runs side by side: their results, their cost, and the settings in which they differ."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any

from msgspec import Struct

from hpc_rl.errors import BadInput
from hpc_rl.fs.lines import Line, every_line, last_lines, sample_lines
from hpc_rl.monitor.formatting import duration, failed_suffix, number
from hpc_rl.monitor.status import RunState, status_of
from hpc_rl.rundir.heartbeat import Usage
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.learning import before_filter
from hpc_rl.spec.revisions import differing_settings, shown_value

MAX_RUNS = 100
# The reward of one step is too noisy to compare.
_LAST_STEPS = 10


class ComparedRun(Struct, frozen=True, kw_only=True):
    """One run of `hpc-rl compare --json`."""

    # Its folder, if another run has the same name.
    name: str
    path: str
    state: RunState
    step: int
    # The mean over the last steps, from before the filter where there is one.
    reward: float | None
    # Lines of eval.jsonl.
    first_evaluation: dict[str, Any] | None
    last_evaluation: dict[str, Any] | None
    best_evaluation: dict[str, Any] | None
    gpu_hours: float
    # For how long it has had a trainer.
    seconds: float
    # The current values of the keys in which the runs differ.
    settings: dict[str, Any]
    warnings: list[str]


def compare_runs(runs: Sequence[RunDir]) -> list[ComparedRun]:
    """Free-form settings are hidden if the runs were opened as public."""
    if len(runs) > MAX_RUNS:
        raise BadInput(f"These are {len(runs)} runs, and at most {MAX_RUNS} can be compared.")
    jobs = [run.state.read().job for run in runs]
    settings = differing_settings(jobs, is_public=any(run.is_public for run in runs))
    names = Counter(job.name for job in jobs)
    common = os.path.commonpath([run.path.parent for run in runs])
    return [
        _compared(
            run,
            job.name if names[job.name] == 1 else os.path.relpath(run.path, common),
            {key: values[index] for key, values in settings.items()},
        )
        for index, (run, job) in enumerate(zip(runs, jobs, strict=True))
    ]


def comparison_table(runs: Sequence[ComparedRun]) -> list[list[str]]:
    """A header, and a row for each run. A column that no run has a value in is left out."""
    rows = [
        {
            "run": run.name,
            **{key: shown_value(value) for key, value in run.settings.items()},
            "state": run.state,
            "step": f"{run.step:,}",
            "reward": number(run.reward),
            "first eval": _score(run.first_evaluation),
            "last eval": _score(run.last_evaluation),
            "best eval": _score(run.best_evaluation, with_step=True),
            "time": duration(run.seconds),
            "GPU-hours": f"{run.gpu_hours:,.2f}",
        }
        for run in runs
    ]
    header = [name for name in rows[0] if any(row[name] != "-" for row in rows)]
    return [header, *([row[name] for name in header] for row in rows)]


def reward_curves(runs: Sequence[RunDir], last: int, points: int) -> list[list[float]]:
    """Each run's mean rewards in the same windows of steps, from some lines all over its file."""
    window, curves = max(1, math.ceil(last / points)), []
    for run in runs:
        lines = sorted(sample_lines(run.metrics, 20 * points), key=lambda line: line.get("step", 0))
        windows = groupby(lines, lambda line: (line.get("step", 0) - 1) // window)
        curves.append([fmean(found) for _, own in windows if (found := _rewards_in(own))])
    return curves


def _rewards_in(lines: Iterable[Line]) -> list[float]:
    """A filter that drops solved groups would make its run look worse than one without."""
    rewards = (before_filter(line).get("reward") for line in lines)
    return [each for each in rewards if isinstance(each, int | float)]


def _compared(run: RunDir, name: str, settings: dict[str, Any]) -> ComparedRun:
    status, usage = status_of(run), run.usage.resolve() or Usage()
    known = _rewards_in(last_lines(run.metrics)[-_LAST_STEPS:])
    scores = [line for line in every_line(run.evaluations) if line.get("reward") is not None]
    return ComparedRun(
        name=name,
        path=str(run.path),
        state=status.state,
        step=status.step,
        reward=fmean(known) if known else None,
        first_evaluation=scores[0] if scores else None,
        last_evaluation=scores[-1] if scores else None,
        best_evaluation=max(scores, key=lambda line: line["reward"], default=None),
        gpu_hours=usage.gpu_time.used / 3600,
        seconds=sum(usage.trainer.values()),
        settings=settings,
        warnings=status.warnings,
    )


def _score(line: dict[str, Any] | None, with_step: bool = False) -> str:
    if not line:
        return "-"
    return number(line["reward"]) + failed_suffix(line) + f" at {line['step']:,}" * with_step
