"""Following a run to its end, while a watchdog keeps it alive, and following its logs."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hpc_rl.cluster.executors import SchedulerUnavailable
from hpc_rl.cluster.reconcile import Reconciler, ReconcilerBusy, RunSnapshot
from hpc_rl.cluster.watchdog import Watchdog
from hpc_rl.errors import RunError
from hpc_rl.fs.atomic import fresh_size, is_listed, listing
from hpc_rl.fs.lines import Line, LineReader, complete_lines, parse
from hpc_rl.monitor.formatting import describe_event
from hpc_rl.monitor.status import RunStatus, status_of
from hpc_rl.rundir.events import readable_events
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import Role

# Per line wanted, so that the end of a long log is found without reading it all.
_LINE_BYTES = 1000


class RunUpdate(NamedTuple):
    """A run's status, and the lines that it has written since the last update."""

    status: RunStatus
    steps: list[Line]
    evaluations: list[Line]
    events: list[Line]


def follow_run(run: RunDir) -> Iterator[RunUpdate]:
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
        watchdog.poll()
        # The scheduler's last answer is only needed while the controller is silent.
        snapshot = RunSnapshot(
            state, watchdog.snapshot.seen if watchdog.snapshot and watchdog.quiet else {}
        )
        yield RunUpdate(status_of(run, snapshot), *(reader.new_lines() for reader in readers))
        time.sleep(min(1, watchdog.reconciler.executor.poll_seconds / 2))
    with suppress(ReconcilerBusy, SchedulerUnavailable, OSError):
        Reconciler(run).wait_for_jobs_to_end()
    status = status_of(run, RunSnapshot(state, {}))
    yield RunUpdate(status, *(reader.new_lines() for reader in readers))


def read_logs(
    run: RunDir, roles: Sequence[Role], last: int | None, follow: bool
) -> Iterator[tuple[Path, str]]:
    """Each file's new text. Following ends with the run.

    A user who may not read the logs gets the run's public events instead.
    """
    offsets: dict[Path, int] = {}
    while True:
        ended = not follow or run.state.read().ending
        if may_read_logs(run):
            for path in (path for role in roles for path in _files(run.logs(role))):
                if text := _new_text(path, offsets, last):
                    yield path, text
        elif is_listed(path := run.public_events) and (text := _new_text(path, offsets, last)):
            yield path, "\n".join(_event_lines(text))
        if ended:
            return
        last = None
        time.sleep(1)


def may_read_logs(run: RunDir) -> bool:
    """A log may echo any setting, so only the owner may read it."""
    folder = run.logs("trainer")
    return os.access(folder, os.X_OK) or not is_listed(folder)


def _files(folder: Path) -> list[Path]:
    names = sorted(listing(folder), key=lambda name: (len(name), name))
    return [folder / name for name in names if not (folder / name).is_dir()]


def _event_lines(events: str) -> Iterator[str]:
    for event in filter(describe_event, parse(events.encode())):
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event["time"]))
        yield f"{when} {describe_event(event)}"


def _new_text(path: Path, offsets: dict[Path, int], last: int | None) -> str:
    start = offsets.get(path, max(0, fresh_size(path) - last * _LINE_BYTES) if last else 0)
    data = complete_lines(path, start)
    offsets[path] = start + len(data)
    lines = data.decode(errors="replace").splitlines()
    return "\n".join(lines[-last:] if last else lines)
