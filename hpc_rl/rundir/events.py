"""Writing and reading events.jsonl, which is private, and its public copy without error texts."""

import os
from collections.abc import Iterator
from pathlib import Path

from hpc_rl.fs.atomic import is_listed
from hpc_rl.fs.lines import Line, LineWriter, encode, every_line, last_lines, line_blocks
from hpc_rl.fs.private import PRIVATE_FILE
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.public import public_event


class EventWriter:
    """The writer of both event files. It takes them over from the last incarnation."""

    def __init__(self, run: RunDir) -> None:
        public = (encode([public_event(event)]) for event in every_line(run.events))
        self._public = LineWriter(run.public_events, public)
        self._private = LineWriter(run.events, line_blocks(run.events), mode=PRIVATE_FILE)

    def append(self, event: Line) -> None:
        self._public.append(public_event(event))
        self._private.append(event)

    def close(self) -> None:
        self._public.close()
        self._private.close()


def add_public_events(run: RunDir) -> None:
    """Give an ended run the public copy, if the release that stored it wrote none."""
    if is_listed(run.events) and not is_listed(run.public_events):
        EventWriter(run).close()


def readable_events(run: RunDir) -> Path:
    """The event file that this user may read."""
    is_closed = is_listed(run.events) and not os.access(run.events, os.R_OK)
    return run.public_events if is_closed else run.events


def last_events(run: RunDir) -> list[Line]:
    events = last_lines(readable_events(run))
    return list(map(public_event, events)) if run.is_public else events


def every_event(run: RunDir) -> Iterator[Line]:
    events = every_line(readable_events(run))
    return map(public_event, events) if run.is_public else events
