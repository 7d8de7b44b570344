"""One screen of `hpc-rl top`, as lines. Nothing that a run holds is read as markup."""

import math
import textwrap
import time
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from rich.text import Text

from hpc_rl.cli.output import aligned
from hpc_rl.fs.lines import Line, last_lines, sample_lines
from hpc_rl.monitor.status import Status
from hpc_rl.monitor.tables import job_rows, shares
from hpc_rl.monitor.wording import duration, failures, gist, number, plain, told
from hpc_rl.rundir.events import last_events
from hpc_rl.rundir.heartbeat import IDLE_PHASES, LOST_PHASES, Phase, Usage
from hpc_rl.rundir.layout import RunDir

_BLOCKS = " ▁▂▃▄▅▆▇█"
_STATES = {"running": "green", "completed": "blue", "failed": "red"}
_FIGURES = ("loss", "entropy", "grad_norm", "logprob_gap", "response_length", "staleness_max")
_FIGURES_SHOWN = 6
_LABEL = 9


def dashboard(run: RunDir, status: Status, width: int, height: int) -> Text:
    """What does not fit is left out: events first, then the rows of jobs."""
    lines = sample_lines(run.metrics, 2 * width)
    parts = [
        [_title(status, width), *_remarks(status, width)],
        _reward(lines, last_lines(run.evaluations), width, max(3, min(9, height - 22))),
        _figures(lines, width),
        _time_spent(run.usage.resolve(), width),
    ]
    for rows in (_jobs(status), _events(run)):
        room = height - 1 - sum(len(part) + 1 for part in parts if part)
        if len(rows) > room > 1:
            rows = [*rows[: room - 1], Text(f"and {len(rows) - room + 1} more", "dim")]
        parts.append(rows if room > 1 else [])
    shown = [line for part in parts if part for line in (*part, Text())][:-1]
    for line in shown:
        line.truncate(width, overflow="ellipsis")
    return Text("\n", no_wrap=True).join(shown)


def _title(status: Status, width: int) -> Text:
    state = (f" {status.state} ", f"reverse {_STATES.get(status.state, 'yellow')}")
    left = Text.assemble((plain(status.name), "bold"), "  ", state, "  ")
    right = f"  step {status.step:,} of {status.steps:,}"
    right += f", {duration(status.time_left)} left" if status.time_left else ""
    room = max(0, width - len(left) - len(right))
    done = room * min(status.step, status.steps) // max(1, status.steps)
    return Text.assemble(left, ("━" * done, "cyan"), ("─" * (room - done), "dim"), right)


def _remarks(status: Status, width: int) -> list[Text]:
    styled = [(status.reason, ""), *((each, "yellow") for each in status.warnings[:3])]
    return [
        Text(line, style)
        for text, style in [*styled, (status.advice, "cyan")]
        for line in textwrap.wrap(plain(gist(text)), width, max_lines=3)
    ]


def _reward(lines: list[Line], evaluations: list[Line], width: int, height: int) -> list[Text]:
    if not (values := _column(lines, "reward")):
        return []
    title = Text.assemble(("reward ", "bold"), number(values[-1]))
    if scores := [each for each in evaluations if each.get("reward") is not None][-4:]:
        title.append("   eval ", "bold")
        shown = [f"{number(e['reward'])}{failures(e)} at step {e['step']}" for e in scores]
        # The oldest give way, so that no score is shown without its failures.
        while len(shown) > 1 and len(title) + len(", ".join(shown)) > width:
            del shown[0]
        title.append(", ".join(shown))
    points = _fitted(values, max(1, width - _LABEL - 1))
    labels = [number(max(points)), *[""] * (height - 2), number(min(points))]
    rows = zip(labels, _bars(points, height), strict=True)
    return [title, *(Text.assemble((f"{n:>{_LABEL}} ", "dim"), (row, "cyan")) for n, row in rows)]


def _figures(lines: list[Line], width: int) -> list[Text]:
    """Side by side, each with its latest value and its course over the run."""
    found = {name: values for name in ("step_s", *_FIGURES) if (values := _column(lines, name))}
    across = max(1, min(3, width // 40))
    room = (width + 3) // across - 3
    cells = []
    for name, values in list(found.items())[:_FIGURES_SHOWN]:
        course = _bars(_fitted(values, max(1, room - 26)), 1)[0]
        cells.append(
            Text.assemble((f"{name:<15}", "dim"), f"{number(values[-1]):>10} ", (course, "blue"))
        )
    return [Text("   ").join(cells[n : n + across]) for n in range(0, len(cells), across)]


def _time_spent(usage: Usage | None, width: int) -> list[Text]:
    if not usage:
        return []
    rows, room = [], width // 5
    for name, seconds in (("trainer", usage.trainer), ("replicas", usage.replicas)):
        parts = sorted(shares(seconds).items(), key=lambda part: -part[1])
        words = [Text(f"{phase} {share:.0%}", _colour(phase)) for phase, share in parts[:4]]
        bar, reached = Text(f"{name:<{_LABEL}} ", "bold"), 0.0
        for phase, share in parts:
            cells = round((reached + share) * room) - round(reached * room)
            bar.append("■" * cells, _colour(phase))
            reached += share
        rows += [Text.assemble(bar, "  ", Text("  ").join(words))] if words else []
    if (spent := usage.gpu_time).used:
        used, idle, lost = (f"{each / 3600:.1f}" for each in (spent.used, spent.idle, spent.lost))
        rows.append(Text.assemble(("GPU-hours ", "bold"), f"{used} used: {idle} idle, {lost} lost"))
    return rows


def _colour(phase: Phase) -> str:
    if phase in (*IDLE_PHASES, *LOST_PHASES):
        return "yellow" if phase in IDLE_PHASES else "red"
    return "green" if phase in ("training", "generating") else "blue"


def _jobs(status: Status) -> list[Text]:
    header, *rows = aligned(job_rows(status))
    return [Text(header, "dim"), *map(Text, rows)] if rows else []


def _events(run: RunDir) -> list[Text]:
    """The newest first."""
    events = [event for event in reversed(last_events(run)) if told(event)][:6]
    return [
        Text.assemble(
            (time.strftime("%H:%M:%S  ", time.localtime(event["time"])), "dim"),
            plain(gist(told(event))),
        )
        for event in events
    ]


def _column(lines: list[Line], name: str) -> list[float]:
    values = (line.get(name) for line in lines)
    return [each for each in values if isinstance(each, int | float) and math.isfinite(each)]


def _fitted(values: Sequence[float], count: int) -> list[float]:
    """Stretched, or averaged down, to that many."""
    edges = [len(values) * n // count for n in range(count + 1)]
    return [fmean(values[first : max(end, first + 1)]) for first, end in pairwise(edges)]


def _bars(values: Sequence[float], height: int) -> list[str]:
    """Rows of text, from the top. The highest value leaves a gap to the line above."""
    low, span = min(values), max(values) - min(values)
    eighths = [1 + round((each - low) / (span or 1) * (8 * height - 3)) for each in values]
    return [
        "".join(_BLOCKS[min(8, max(0, each - 8 * row))] for each in eighths)
        for row in reversed(range(height))
    ]
