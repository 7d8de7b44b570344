"""Doing something with a user's files in a child process, as that user if this one is root.

Their links then lead nowhere that they couldn't go, a filesystem that squashes root lets the child
in, and a file that never ends or never answers costs only the child.
"""

import os
import pwd
import resource
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, TypeVar

import msgspec

Result = TypeVar("Result")

# Beyond what the process has when it forks.
_MEMORY_BYTES = 2**30
_ANSWER_BYTES = 2**22


class Failed(Exception):
    """The function raised, or its process did not answer."""


def as_owner(path: Path, function: Callable[[], Result], kind: type[Result], limit: int) -> Result:
    """`limit` is in seconds. Import first what `function` needs: the user may not be able to."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        _answer(path, function, writing, limit)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read(_ANSWER_BYTES)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == -signal.SIGALRM:
        raise Failed(f"It gave no answer in {limit} s.")
    if status:
        raise Failed(answer[:1000].decode(errors="replace") or f"Its reader ended with {status}.")
    try:
        return msgspec.json.decode(answer, type=kind)
    except msgspec.DecodeError as error:
        raise Failed(f"It holds a figure that makes no sense: {error}") from None


def owner_of(path: Path) -> os.stat_result | None:
    """The deepest part of the path that is not root's, since its owner decides where it leads."""
    for part in (path, *path.parents):
        with suppress(OSError):
            if (found := part.lstat()).st_uid:
                return found
    return None


def owners_name(path: Path) -> str:
    uid = found.st_uid if (found := owner_of(path)) else 0
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _answer(path: Path, function: Callable[[], object], pipe: int, limit: int) -> NoReturn:
    status = 1
    try:
        with open(pipe, "wb") as out:
            try:
                _confine(path, limit)
                out.write(msgspec.json.encode(function()))
                status = 0
            except Exception as error:
                out.write((str(error) or type(error).__name__).encode(errors="replace"))
    finally:
        os._exit(status)


def _confine(path: Path, limit: int) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(limit)
    # A login node may have set a lower limit already.
    with suppress(ValueError, OSError):
        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + _MEMORY_BYTES,) * 2)
    if os.geteuid() == 0 and (found := owner_of(path)):
        try:
            user = pwd.getpwuid(found.st_uid)
            groups = [user.pw_gid, *os.getgrouplist(user.pw_name, user.pw_gid)]
        except KeyError:
            groups = [found.st_gid or 65534]
        os.setgroups(groups)
        os.setgid(groups[0])
        os.setuid(found.st_uid)
