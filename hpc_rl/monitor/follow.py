"""Follow a run to its end, and keep it alive meanwhile."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from hpc_rl.cluster.executor import SchedulerSilent
from hpc_rl.cluster.reconcile import Busy, Reconciler, Survey
from hpc_rl.cluster.watch import Watch
from hpc_rl.errors import RunError
from hpc_rl.fs.lines import Line, LineReader
from hpc_rl.monitor.status import Status, status_of
from hpc_rl.rundir.events import readable_events
from hpc_rl.rundir.layout import RunDir


class News(NamedTuple):
    status: Status
    steps: list[Line]
    evaluations: list[Line]
    events: list[Line]


def follow(run: RunDir) -> Iterator[News]:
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


def _follow(run: RunDir) -> Iterator[News]:
    watch, files = Watch(run), (run.metrics, run.evaluations, readable_events(run))
    readers = [LineReader(path, recent=True) for path in files]
    while not (state := run.state.read()).ending:
        watch.tend()
        # What the scheduler last said will do, for as long as the controller shows life.
        survey = Survey(state, watch.survey.seen if watch.survey and watch.quiet else {})
        yield News(status_of(run, survey), *(reader.new_lines() for reader in readers))
        time.sleep(min(1, watch.reconciler.executor.pace / 2))
    with suppress(Busy, SchedulerSilent, OSError):
        Reconciler(run).wind_down()
    yield News(status_of(run, Survey(state, {})), *(reader.new_lines() for reader in readers))
