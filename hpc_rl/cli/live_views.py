"""The views that follow a run: the progress of `run` and `wait`, and the screen of `top`.

`top` only reads, and asks the scheduler twice a minute. Nothing that a run holds is read as markup.
"""

import math
import os
import select
import shlex
import sys
import termios
import textwrap
import time
import tty
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from statistics import fmean

from rich.console import Console
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column
from rich.text import Text

from hpc_rl.cli.output import aligned, note, result
from hpc_rl.cluster.executors import SchedulerUnavailable
from hpc_rl.cluster.reconcile import Reconciler, RunSnapshot
from hpc_rl.fs.lines import Line, last_lines, sample_lines
from hpc_rl.monitor import formatting
from hpc_rl.monitor.follow import RunUpdate, follow_run
from hpc_rl.monitor.formatting import describe_event, duration, number, printable, summary_line
from hpc_rl.monitor.status import LIVE_STATES, RunStatus, job_rows, shares, status_of
from hpc_rl.rundir.events import last_events
from hpc_rl.rundir.heartbeat import IDLE_PHASES, LOST_PHASES, Phase, Usage
from hpc_rl.rundir.layout import RunDir

# After the rewards.
_STEP_METRICS = ("loss", "grad_norm", "logprob_gap", "env_steps", "staleness_max", "step_s")
# In a file, a line a step would bury the rest.
_MIN_SECONDS_BETWEEN_STEPS = 1.0
_BLOCKS = " ▁▂▃▄▅▆▇█"
_STATES = {"running": "green", "completed": "blue", "failed": "red"}
_TOP_METRICS = ("loss", "entropy", "grad_norm", "logprob_gap", "response_length", "staleness_max")
_METRICS_SHOWN = 6
_LABEL = 9


def show_until_end(run: RunDir) -> int:
    """Returns the command's exit status."""
    console = Console(stderr=True, soft_wrap=True)
    activity = TextColumn(
        "{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True)
    )
    columns = (BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), activity)
    printer = _ProgressPrinter(live=console.is_terminal)
    with Progress(
        *columns, console=console, expand=True, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("")
        for update in follow_run(run):
            printer.print_update(update)
            status = update.status
            headline = printable(status.reason.partition("\n")[0])
            if status.time_left is not None:
                headline = f"{duration(status.time_left)} left. {headline}"
            bar.update(task, description=headline, completed=status.step, total=status.steps)
    return _print_outcome(run, status)


def _print_outcome(run: RunDir, status: RunStatus) -> int:
    for warning in status.warnings:
        note(warning)
    if status.state == "completed":
        if status.advice:
            note(status.advice)
        result(f"{status.name} completed at step {status.step}. The weights are in {run.final}")
        return 0
    path = shlex.quote(str(run.path))
    note(f"{status.name} is {status.state} at step {status.step}. {status.reason}")
    note(f"`hpc-rl logs {path}` shows more, and `hpc-rl resume {path}` continues the run.")
    return 1


class _ProgressPrinter:
    def __init__(self, live: bool) -> None:
        self._live = live
        self._printed: set[str] = set()
        self._last_reason = ""
        self._unshown_step: Line | None = None
        self._step_shown_at = 0.0

    def print_update(self, update: RunUpdate) -> None:
        status = update.status
        for event in update.events:
            self._print_event(event)
        self._unshown_step = update.steps[-1] if update.steps else self._unshown_step
        ended = status.state not in LIVE_STATES
        overdue = time.monotonic() - self._step_shown_at > _MIN_SECONDS_BETWEEN_STEPS
        if self._unshown_step and (overdue or ended or update.evaluations):
            self._print_step(self._unshown_step, status.steps)
        for line in update.evaluations:
            note(formatting.describe_evaluation(line))
        if status.state == "pending" and not self._live and status.reason != self._last_reason:
            self._last_reason = status.reason
            note(status.reason)
        # The outcome repeats those that still hold.
        for warning in () if ended else status.warnings:
            if self._is_new(warning):
                note(warning)

    def _print_step(self, line: Line, steps: int) -> None:
        names = ["reward", "unfiltered_reward", "is_success"]
        names += [*(name for name in line if name.endswith("/reward")), *_STEP_METRICS]
        metrics = "  ".join(f"{name} {number(line[name])}" for name in names if name in line)
        note(f"step {line['step']}/{steps}  {metrics}")
        self._unshown_step, self._step_shown_at = None, time.monotonic()

    def _print_event(self, event: Line) -> None:
        """The same error, from the same place, is shown once."""
        if event["event"] in formatting.LIVE_EVENTS and self._is_new(
            event.get("error", str(event))
        ):
            note(describe_event(event))

    def _is_new(self, text: str) -> bool:
        kind = "".join(character for character in text if not character.isdigit())
        key = text if text.startswith("{") else kind
        known = key in self._printed
        self._printed.add(key)
        return not known


def show_dashboard(run: RunDir, once: bool) -> None:
    """The last screen stays on the terminal."""
    console, statuses = Console(highlight=False), _statuses(run)
    status = next(statuses)
    if console.is_terminal and not once:
        live = Live(console=console, screen=True, auto_refresh=False)
        with suppress(KeyboardInterrupt), _single_keys(), live:
            while status.state in LIVE_STATES:
                live.update(dashboard(run, status, *console.size), refresh=True)
                if _quits_within(1):
                    break
                status = next(statuses)
    height = console.height if console.is_terminal else 60
    console.print(dashboard(run, status, console.width, height))


def _statuses(run: RunDir) -> Iterator[RunStatus]:
    reconciler, asked = Reconciler(run), -math.inf
    snapshot = RunSnapshot(run.state.read(), {})
    while True:
        if (state := run.state.read()).ending:
            snapshot = RunSnapshot(state, {})
        elif time.monotonic() - asked > 2 * reconciler.executor.poll_seconds:
            asked = time.monotonic()
            with suppress(SchedulerUnavailable):
                snapshot = reconciler.take_snapshot()
        yield status_of(run, snapshot)


@contextmanager
def _single_keys() -> Iterator[None]:
    if not sys.stdin.isatty():
        yield
        return
    before = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)


def _quits_within(seconds: float) -> bool:
    keyboards = [sys.stdin] if sys.stdin.isatty() else []
    pressed = select.select(keyboards, [], [], seconds)[0]
    return bool(pressed) and os.read(sys.stdin.fileno(), 1) in (b"q", b"Q", b"")


def dashboard(run: RunDir, status: RunStatus, width: int, height: int) -> Text:
    """What does not fit is left out: events first, then the rows of jobs."""
    lines = sample_lines(run.metrics, 2 * width)
    parts = [
        [_title(status, width), *_messages(status, width)],
        _reward(lines, last_lines(run.evaluations), width, max(3, min(9, height - 22))),
        _metrics(lines, width),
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


def _title(status: RunStatus, width: int) -> Text:
    state = (f" {status.state} ", f"reverse {_STATES.get(status.state, 'yellow')}")
    left = Text.assemble((printable(status.name), "bold"), "  ", state, "  ")
    right = f"  step {status.step:,} of {status.steps:,}"
    right += f", {duration(status.time_left)} left" if status.time_left else ""
    room = max(0, width - len(left) - len(right))
    done = room * min(status.step, status.steps) // max(1, status.steps)
    return Text.assemble(left, ("━" * done, "cyan"), ("─" * (room - done), "dim"), right)


def _messages(status: RunStatus, width: int) -> list[Text]:
    styled = [(status.reason, ""), *((each, "yellow") for each in status.warnings[:3])]
    return [
        Text(line, style)
        for text, style in [*styled, (status.advice, "cyan")]
        for line in textwrap.wrap(printable(summary_line(text)), width, max_lines=3)
    ]


def _reward(lines: list[Line], evaluations: list[Line], width: int, height: int) -> list[Text]:
    if not (values := _column(lines, "reward")):
        return []
    title = Text.assemble(("reward ", "bold"), number(values[-1]))
    if scores := [each for each in evaluations if each.get("reward") is not None][-4:]:
        title.append("   eval ", "bold")
        failed = formatting.failed_suffix
        shown = [f"{number(e['reward'])}{failed(e)} at step {e['step']}" for e in scores]
        # The oldest are dropped, so that no score is shown without its failures.
        while len(shown) > 1 and len(title) + len(", ".join(shown)) > width:
            del shown[0]
        title.append(", ".join(shown))
    points = _resampled(values, max(1, width - _LABEL - 1))
    labels = [number(max(points)), *[""] * (height - 2), number(min(points))]
    rows = zip(labels, _bars(points, height), strict=True)
    return [title, *(Text.assemble((f"{n:>{_LABEL}} ", "dim"), (row, "cyan")) for n, row in rows)]


def _metrics(lines: list[Line], width: int) -> list[Text]:
    """Side by side, each with its latest value and its trend over the run."""
    found = {name: values for name in ("step_s", *_TOP_METRICS) if (values := _column(lines, name))}
    across = max(1, min(3, width // 40))
    room = (width + 3) // across - 3
    cells = []
    for name, values in list(found.items())[:_METRICS_SHOWN]:
        trend = _bars(_resampled(values, max(1, room - 26)), 1)[0]
        cells.append(
            Text.assemble((f"{name:<15}", "dim"), f"{number(values[-1]):>10} ", (trend, "blue"))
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


def _jobs(status: RunStatus) -> list[Text]:
    header, *rows = aligned(job_rows(status))
    return [Text(header, "dim"), *map(Text, rows)] if rows else []


def _events(run: RunDir) -> list[Text]:
    """The newest first."""
    events = [event for event in reversed(last_events(run)) if describe_event(event)][:6]
    return [
        Text.assemble(
            (time.strftime("%H:%M:%S  ", time.localtime(event["time"])), "dim"),
            printable(summary_line(describe_event(event))),
        )
        for event in events
    ]


def _column(lines: list[Line], name: str) -> list[float]:
    values = (line.get(name) for line in lines)
    return [each for each in values if isinstance(each, int | float) and math.isfinite(each)]


def _resampled(values: Sequence[float], count: int) -> list[float]:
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
