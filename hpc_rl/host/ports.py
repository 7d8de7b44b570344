"""Ports for servers that can't be handed a bound socket."""

import os
import random
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout


class NoFreePort(OSError):
    """The error for a range of ports that are all in use."""


@contextmanager
def reserved_port(candidates: range) -> Iterator[int]:
    """A port that is free now, and that no other process of this user's runs will be given.

    The lock is on the node's own disk, where flock works, and is released when its holder dies.
    Another program may still bind the port first: the caller then takes another.
    """
    folder = Path(tempfile.gettempdir(), f"hpc-rl-ports-{os.getuid()}-{socket.gethostname()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    for port in random.SystemRandom().sample(candidates, len(candidates)):
        lock = FileLock(folder / f"{port}.lock", blocking=False, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            continue
        try:
            if _can_bind(port):
                yield port
                return
        finally:
            lock.release()
    raise NoFreePort(f"No port from {candidates[0]} to {candidates[-1]} is free on this host.")


def _can_bind(port: int) -> bool:
    try:
        # Bind as a server does, so that the closed connections of an earlier one don't count.
        socket.create_server(("", port)).close()
    except OSError:
        return False
    return True
