"""Killing child processes: ours when this process dies, and the user's when their code fails."""

import functools
import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import psutil

# Reads until the parent's end of the pipe closes, which even SIGKILL does. It ignores the signals
# that Slurm sends to every process of a job, since it must be the last to end.
_GUARD = 'trap "" HUP INT TERM USR1 USR2; read _; kill -s KILL -- "-$0" 2>/dev/null'
# The processes that the current rollout has started, or None outside a rollout.
_started: ContextVar[list[psutil.Process] | None] = ContextVar("started", default=None)


def guard_group(leader: int) -> subprocess.Popen[bytes]:
    """Start a guard that kills a process group when this process ends, or drops the result."""
    command = ["/bin/sh", "-c", _GUARD, str(leader)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)


class Child(subprocess.Popen[bytes]):
    """A subprocess in a process group of its own, which is killed by `stop` or by our death."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        # Rollouts share it, so it must survive the failure of the one that happened to start it.
        with _tracking(None):
            super().__init__(command, process_group=0, **options)
            self._guard = guard_group(self.pid)

    def stop(self) -> None:
        """Kill the whole group. A second call does nothing."""
        if self._guard.returncode is not None:
            return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._guard.kill()
        self._guard.communicate()
        self.wait()


def descendants(pid: int) -> list[psutil.Process]:
    """Call it before killing `pid`. Afterwards a child in a session of its own can't be found."""
    with suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def kill_all(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


@contextmanager
def kill_subprocesses_on_failure() -> Iterator[None]:
    """Kill what the block started with `subprocess` or asyncio, also in its tasks and threads."""
    _watch_popen()
    started: list[psutil.Process] = []
    try:
        with _tracking(started):
            yield
    except BaseException:
        for process in filter(psutil.Process.is_running, started):
            kill_all([process, *descendants(process.pid)])
        raise


@contextmanager
def _tracking(started: list[psutil.Process] | None) -> Iterator[None]:
    token = _started.set(started)
    try:
        yield
    finally:
        _started.reset(token)


@functools.cache
def _watch_popen() -> None:
    """Wrap Popen, since the user's code calls it directly and can be handed no list to fill.

    Many rollouts share one process, so the process tree can't tell whose a child is. Python's audit
    hooks announce a new process, but not its id.
    """
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_and_track(self: Any, *args: Any, **kwargs: Any) -> None:
        start(self, *args, **kwargs)
        if (started := _started.get()) is not None:
            with suppress(psutil.Error):
                started.append(psutil.Process(self.pid))

    subprocess.Popen.__init__ = start_and_track  # type: ignore[method-assign]
