"""End the processes that a piece of the user's code has started, when that code is stopped."""

import functools
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import psutil

_started: ContextVar[list[psutil.Process] | None] = ContextVar("started", default=None)


def descendants(pid: int) -> list[psutil.Process]:
    """Ask before ending a parent: a sandbox often has a session of its own, and is then lost."""
    with suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def kill_all(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


@contextmanager
def killing_offspring_on_failure() -> Iterator[None]:
    """Covers `subprocess` and asyncio's subprocesses, in this task and its tasks and threads."""
    _watch_popen()
    started: list[psutil.Process] = []
    token = _started.set(started)
    try:
        yield
    except BaseException:
        for process in filter(psutil.Process.is_running, started):
            kill_all([process, *descendants(process.pid)])
        raise
    finally:
        _started.reset(token)


@contextmanager
def not_offspring() -> Iterator[None]:
    """For a process of ours that others share, though one piece of the user's code led to it."""
    token = _started.set(None)
    try:
        yield
    finally:
        _started.reset(token)


@functools.cache
def _watch_popen() -> None:
    """Python's audit hooks tell of a new process, but not its id."""
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_and_note(self: Any, *args: Any, **kwargs: Any) -> None:
        start(self, *args, **kwargs)
        if (started := _started.get()) is not None:
            with suppress(psutil.Error):
                started.append(psutil.Process(self.pid))

    subprocess.Popen.__init__ = start_and_note  # type: ignore[method-assign]
