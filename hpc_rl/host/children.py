"""Child processes that die with their parent, and calling a function in a fresh interpreter."""

import functools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar, cast

import psutil

from hpc_rl.errors import BadInput
from hpc_rl.host.memory import raise_gc_threshold

# Reads until the parent's end of the pipe closes, which even SIGKILL does. It ignores the signals
# that Slurm sends to every process of a job, since it must be the last to end.
_GUARD = 'trap "" HUP INT TERM USR1 USR2; read _; kill -s KILL -- "-$0" 2>/dev/null'
# The processes that the current rollout has started, or None outside a rollout.
_started: ContextVar[list[psutil.Process] | None] = ContextVar("started", default=None)
T = TypeVar("T")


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


def call_isolated(
    doing: str, function: Callable[..., T], *args: Any, interactive: bool = False
) -> T:
    """Call a function in a fresh interpreter. Its BadInput is raised here.

    Its output goes to standard error, and `doing` describes it in an error. An `interactive` call
    can read the terminal, as a debugger must.
    """
    with tempfile.TemporaryDirectory(prefix="hpc-rl-") as private:
        call, outcome = Path(private, "call"), Path(private, "outcome")
        call.write_bytes(pickle.dumps((function, args)))
        command = [sys.executable, "-P", "-m", __name__, str(call), str(outcome)]
        if interactive:
            status = _run_in_foreground(command)
        else:
            child = Child(command, stdin=subprocess.DEVNULL, stdout=2)
            try:
                status = child.wait()
            finally:
                child.stop()
        if not outcome.exists():
            raise BadInput(f"The process that was {doing} ended with status {status}.")
        result = pickle.loads(outcome.read_bytes())
    if isinstance(result, BadInput):
        raise result
    return cast(T, result)


def _run_in_foreground(command: list[str]) -> int:
    """Run it in our own process group, since the terminal stops any other that reads from it."""
    with subprocess.Popen(command, stdout=2) as process:
        try:
            return process.wait()
        finally:
            if process.poll() is None:
                kill_all([*descendants(process.pid), psutil.Process(process.pid)])


def _serve(call: Path, outcome: Path) -> None:
    raise_gc_threshold()
    function, args = pickle.loads(call.read_bytes())
    try:
        result = function(*args)
    except BadInput as error:
        result = error
    outcome.write_bytes(pickle.dumps(result))
    sys.stdout.flush()
    kill_all(descendants(os.getpid()))
    # A thread that a user's module started must not hold up the submission.
    os._exit(0)


if __name__ == "__main__":
    _serve(*map(Path, sys.argv[1:]))
