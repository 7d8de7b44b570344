"""A lock among processes on any host, which another process takes over when its holder has died.

It is a SharedValue, so it needs only `mkdir` and a plain `rename`. The holder keeps changing the
value. A waiter that sees no change for the lease's time, on its own clock, takes the holder for
dead.
"""

import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from hpc_rl.fs.atomic import make_folder
from hpc_rl.fs.shared_value import SharedValue

_POLL_SECONDS = 0.1
_LONGEST_POLL_SECONDS = 1.0


class LeaseHeld(Exception):
    """The error for a lease that another process holds. The message names that process."""


class _Claim(msgspec.Struct, frozen=True):
    """The lease's holder. Nobody holds it if `token` is empty."""

    token: str = ""
    host: str = ""
    # Containers may share a host's name, but not its process ids.
    namespace: str = ""
    pid: int = 0
    renewals: int = 0


class Lease:
    """A lock across hosts that expires unless its holder renews it. It is not reentrant.

    Keep the object between tries: it remembers how long the holder has been silent. A holder that
    is frozen for over `seconds` loses the lease, so what it guards must be safe to repeat.
    """

    def __init__(self, folder: Path, seconds: float) -> None:
        self._folder = folder
        self._seconds = seconds
        self._claims = SharedValue(folder, _decode, durable=False)
        self._last_change = _Claim(), 0.0

    @contextmanager
    def hold(self, patience: float) -> Iterator[None]:
        """Wait up to `patience` seconds for the lease, and then raise LeaseHeld."""
        claim = _Claim(secrets.token_hex(8), socket.gethostname(), _pid_namespace(), os.getpid())
        self._take(claim, time.monotonic() + patience)
        released = threading.Event()
        threading.Thread(target=self._renew, args=(claim, released), daemon=True).start()
        try:
            yield
        finally:
            released.set()
            # If this fails, the lease runs out by itself.
            with suppress(OSError):
                self._claims.update(lambda now: _Claim() if now.token == claim.token else now)

    def _take(self, claim: _Claim, deadline: float) -> None:
        if not self._claims.serial():
            make_folder(self._folder)
            self._claims.create(_Claim())
        pause = _POLL_SECONDS
        while True:
            holder = self._claims.update(lambda now: claim if self._is_free(now) else now)
            if holder.token == claim.token:
                return
            if (left := deadline - time.monotonic()) <= 0:
                raise LeaseHeld(f"Process {holder.pid} on {holder.host} holds {self._folder}.")
            time.sleep(min(pause, left))
            pause = min(1.5 * pause, _LONGEST_POLL_SECONDS)

    def _is_free(self, claim: _Claim) -> bool:
        if not claim.token or _has_died_here(claim):
            return True
        if claim != self._last_change[0]:
            self._last_change = claim, time.monotonic()
        return time.monotonic() - self._last_change[1] >= self._seconds

    def _renew(self, claim: _Claim, released: threading.Event) -> None:
        def renewed(now: _Claim) -> _Claim:
            return replace(now, renewals=now.renewals + 1) if now.token == claim.token else now

        while not released.wait(self._seconds / 5):
            with suppress(OSError):
                self._claims.update(renewed)


def _decode(data: bytes) -> _Claim:
    """An empty file counts as no claim. A host that crashed may have left one."""
    try:
        return msgspec.json.decode(data, type=_Claim)
    except msgspec.DecodeError:
        return _Claim()


def _pid_namespace() -> str:
    with suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
    return ""


def _has_died_here(claim: _Claim) -> bool:
    if (claim.host, claim.namespace) != (socket.gethostname(), _pid_namespace()):
        return False
    try:
        os.kill(claim.pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
