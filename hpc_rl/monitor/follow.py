"""Following a run to its end, while a watchdog keeps it alive."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from hpc_rl.cluster.executors.base import SchedulerUnavailable
from hpc_rl.cluster.reconcile import Reconciler, ReconcilerBusy, RunSnapshot
from hpc_rl.cluster.watchdog import Watchdog
from hpc_rl.errors import RunError
from hpc_rl.fs.lines import Line, LineReader
from hpc_rl.monitor.status import RunStatus, status_of
from hpc_rl.rundir.events import readable_events
from hpc_rl.rundir.layout import RunDir


class RunUpdate(NamedTuple):
    """A run's status, and the lines that it has written since the last update."""

    status: RunStatus
    steps: list[Line]
    evaluations: list[Line]
    events: list[Line]


def follow(run: RunDir) -> Iterator[RunUpdate]:
    """Updates until the end. The first has the recent lines; the last comes after its jobs end."""
    label = run.state.read().label
    try:
        for update in _follow(run):
            if run.is_gone(label):
                break
            yield update
    except OSError:
        if not run.is_gone(label):
            raise
    if run.is_gone(label):
        raise RunError(f"{run.path} has been deleted or moved, so the run has ended.")


def _follow(run: RunDir) -> Iterator[RunUpdate]:
    watchdog, files = Watchdog(run), (run.metrics, run.evaluations, readable_events(run))
    readers = [LineReader(path, recent=True) for path in files]
    while not (state := run.state.read()).ending:
        watchdog.tend()
        # The scheduler's last answer is only needed while the controller is silent.
        snapshot = RunSnapshot(
            state, watchdog.snapshot.seen if watchdog.snapshot and watchdog.quiet else {}
        )
        yield RunUpdate(status_of(run, snapshot), *(reader.new_lines() for reader in readers))
        time.sleep(min(1, watchdog.reconciler.executor.pace / 2))
    with suppress(ReconcilerBusy, SchedulerUnavailable, OSError):
        Reconciler(run).wait_for_jobs_to_end()
    yield RunUpdate(
        status_of(run, RunSnapshot(state, {})), *(reader.new_lines() for reader in readers)
    )
