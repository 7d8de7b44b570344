"""Calling a function in a fresh interpreter, so that what it imports and does stays there."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import psutil

from hpc_rl.errors import BadInput
from hpc_rl.host.children import Child, descendants, kill_all
from hpc_rl.host.memory import raise_gc_threshold

T = TypeVar("T")


def call_isolated(
    doing: str, function: Callable[..., T], *args: Any, interactive: bool = False
) -> T:
    """Return `function(*args)`. Its BadInput is raised here, and its output goes to standard error.

    `doing` describes the call in an error. An `interactive` call can read the terminal, as a
    debugger must.
    """
    with tempfile.TemporaryDirectory(prefix="hpc-rl-") as private:
        call, outcome = Path(private, "call"), Path(private, "outcome")
        call.write_bytes(pickle.dumps((function, args)))
        command = [sys.executable, "-P", "-m", __name__, str(call), str(outcome)]
        status = _run_in_foreground(command) if interactive else _run_as_child(command)
        if not outcome.exists():
            raise BadInput(f"The process that was {doing} ended with status {status}.")
        result = pickle.loads(outcome.read_bytes())
    if isinstance(result, BadInput):
        raise result
    return cast(T, result)


def _run_as_child(command: list[str]) -> int:
    child = Child(command, stdin=subprocess.DEVNULL, stdout=2)
    try:
        return child.wait()
    finally:
        child.stop()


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
