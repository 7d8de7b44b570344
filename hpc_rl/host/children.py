"""Child processes that can't outlive their parent, however it dies."""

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
# that Slurm sends to every process of a job, since it must be the last to go.
_GUARD = 'trap "" HUP INT TERM USR1 USR2; read _; kill -s KILL -- "-$0" 2>/dev/null'


def guard_group(leader: int) -> subprocess.Popen[bytes]:
    """Have a process group killed when this process ends, or drops the result."""
    command = ["/bin/sh", "-c", _GUARD, str(leader)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)


class Child(subprocess.Popen[bytes]):
    """A process that leads its own process group. The whole group ends with it, or with us."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        with _untracked():
            super().__init__(command, process_group=0, **options)
            self._guard = guard_group(self.pid)

    def stop(self, grace: float = 0) -> None:
        """End the group, after `grace` seconds for the leader to leave on SIGTERM."""
        if self._guard.returncode is not None:
            return
        if grace:
            self.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.wait(grace)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self._guard.kill()
        self._guard.communicate()
        self.wait()


# MERGED: End the processes that a piece of the user's code has started, when that code is stopped.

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
def kill_subprocesses_on_failure() -> Iterator[None]:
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
def _untracked() -> Iterator[None]:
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
