"""What `run` and `wait` show until the run ends."""

import shlex
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

from hpc_rl.cli.output import note, result
from hpc_rl.fs.lines import Line
from hpc_rl.monitor.follow import RunUpdate, follow
from hpc_rl.monitor.formatting import (
    LIVE_EVENTS,
    describe_evaluation,
    describe_event,
    duration,
    number,
    printable,
)
from hpc_rl.monitor.status import LIVE_STATES, RunStatus
from hpc_rl.rundir.layout import RunDir

_METRICS = ("reward", "loss", "grad_norm", "logprob_gap", "env_steps", "staleness_max", "step_s")
# In a file, a line a step would bury the rest.
_MIN_SECONDS_BETWEEN_STEPS = 1.0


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
        for update in follow(run):
            printer.print_update(update)
            status = update.status
            headline = printable(status.reason.partition("\n")[0])
            if status.time_left is not None:
                headline = f"{duration(status.time_left)} left. {headline}"
            bar.update(task, description=headline, completed=status.step, total=status.steps)
    return _print_outcome(run, status)


def _print_outcome(run: RunDir, status: RunStatus) -> int:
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
            note(describe_evaluation(line))
        if status.state == "pending" and not self._live and status.reason != self._last_reason:
            self._last_reason = status.reason
            note(status.reason)
        for warning in status.warnings:
            if self._is_new(warning):
                note(warning)

    def _print_step(self, line: Line, steps: int) -> None:
        names = [_METRICS[0], *(name for name in line if name.endswith("/reward")), *_METRICS[1:]]
        metrics = "  ".join(f"{name} {number(line[name])}" for name in names if name in line)
        note(f"step {line['step']}/{steps}  {metrics}")
        self._unshown_step, self._step_shown_at = None, time.monotonic()

    def _print_event(self, event: Line) -> None:
        """The same error, from the same place, is shown once."""
        if event["event"] in LIVE_EVENTS and self._is_new(event.get("error", str(event))):
            note(describe_event(event))

    def _is_new(self, text: str) -> bool:
        kind = "".join(character for character in text if not character.isdigit())
        key = text if text.startswith("{") else kind
        known = key in self._printed
        self._printed.add(key)
        return not known
