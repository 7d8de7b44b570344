"""Follow a run to its end, and keep it alive meanwhile."""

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
    status: RunStatus
    steps: list[Line]
    evaluations: list[Line]
    events: list[Line]


def follow(run: RunDir) -> Iterator[RunUpdate]:
    """The first news has the recent lines. The last comes once the run's jobs have gone."""
    label = run.state.read().label
    try:
        for news in _follow(run):
            if run.is_gone(label):
                break
            yield news
    except OSError:
        if not run.is_gone(label):
            raise
    if run.is_gone(label):
        raise RunError(f"{run.path} has been deleted or moved, so the run has ended.")


def _follow(run: RunDir) -> Iterator[RunUpdate]:
    watch, files = Watchdog(run), (run.metrics, run.evaluations, readable_events(run))
    readers = [LineReader(path, recent=True) for path in files]
    while not (state := run.state.read()).ending:
        watch.tend()
        # What the scheduler last said will do, for as long as the controller shows life.
        survey = RunSnapshot(state, watch.survey.seen if watch.survey and watch.quiet else {})
        yield RunUpdate(status_of(run, survey), *(reader.new_lines() for reader in readers))
        time.sleep(min(1, watch.reconciler.executor.pace / 2))
    with suppress(ReconcilerBusy, SchedulerUnavailable, OSError):
        Reconciler(run).wait_for_jobs_to_end()
    yield RunUpdate(
        status_of(run, RunSnapshot(state, {})), *(reader.new_lines() for reader in readers)
    )
