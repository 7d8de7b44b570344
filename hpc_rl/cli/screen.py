"""The loop behind `hpc-rl top`. It only reads, and asks the scheduler twice a minute."""

import math
import os
import select
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.live import Live

from hpc_rl.cli.dashboard import dashboard
from hpc_rl.cluster.executor import SchedulerSilent
from hpc_rl.cluster.reconcile import Reconciler, Survey
from hpc_rl.monitor.status import Status, status_of
from hpc_rl.rundir.layout import RunDir


def show(run: RunDir, once: bool) -> None:
    """The last screen stays on the terminal."""
    console, statuses = Console(highlight=False), _statuses(run)
    status = next(statuses)
    if console.is_terminal and not once:
        live = Live(console=console, screen=True, auto_refresh=False)
        with suppress(KeyboardInterrupt), _single_keys(), live:
            while status.state in ("pending", "running"):
                live.update(dashboard(run, status, *console.size), refresh=True)
                if _quits_within(1):
                    break
                status = next(statuses)
    console.print(
        dashboard(run, status, console.width, console.height if console.is_terminal else 60)
    )


def _statuses(run: RunDir) -> Iterator[Status]:
    reconciler, asked = Reconciler(run), -math.inf
    survey = Survey(run.state.read(), {})
    while True:
        if (state := run.state.read()).ending:
            survey = Survey(state, {})
        elif time.monotonic() - asked > 2 * reconciler.executor.pace:
            asked = time.monotonic()
            with suppress(SchedulerSilent):
                survey = reconciler.look()
        yield status_of(run, survey)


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
