"""Reading the jobs' logs, by role."""

import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from hpc_rl.fs.atomic import fresh_size, is_listed, listing
from hpc_rl.fs.lines import complete_lines, parse
from hpc_rl.monitor.formatting import describe_event
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import Role

# Per line wanted, so that the end of a long log is found without reading it all.
_LINE_BYTES = 1000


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
