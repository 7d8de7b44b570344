"""Doing something with a user's files in a child process, as that user if this one is root.

Their links then lead nowhere that they couldn't go, a filesystem that squashes root lets the child
in, and a file that never ends or never answers costs only the child.
"""

import os
import pwd
import resource
import select
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn, TypeVar

import msgspec

Result = TypeVar("Result")

# Beyond what the process has when it forks.
_MEMORY_BYTES = 2**30
_ANSWER_BYTES = 2**22


class OwnerCallFailed(Exception):
    """The function raised, or its process did not answer."""


def as_owner(path: Path, function: Callable[[], Result], kind: type[Result], limit: int) -> Result:
    """`path` leads through no link, and `limit` is in seconds.

    Import first what `function` needs: the user may not be able to.
    """
    reading, writing = os.pipe()
    if not (child := os.fork()):
        _answer(path, function, writing, limit)
    os.close(writing)
    try:
        answer = _hear(reading, limit)
    finally:
        os.close(reading)
        # Its owner may have stopped it. One that has answered has exited, and keeps its status.
        os.kill(child, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status:
        raise OwnerCallFailed(
            answer[:1000].decode(errors="replace") or f"Its reader ended with {status}."
        )
    try:
        return msgspec.json.decode(answer, type=kind)
    except msgspec.DecodeError as error:
        raise OwnerCallFailed(f"It holds a figure that makes no sense: {error}") from None


def owners_name(path: Path) -> str:
    """Only for showing."""
    for part in (path, *path.parents):
        with suppress(OSError):
            if uid := part.lstat().st_uid:
                try:
                    return pwd.getpwuid(uid).pw_name
                except KeyError:
                    return str(uid)
    return "root"


def _hear(pipe: int, limit: int) -> bytes:
    answer, deadline = b"", time.monotonic() + limit
    while select.select([pipe], [], [], max(0, deadline - time.monotonic()))[0]:
        if not (more := os.read(pipe, 2**16)):
            return answer
        if len(answer := answer + more) > _ANSWER_BYTES:
            raise OwnerCallFailed(f"What it has to say is over {_ANSWER_BYTES >> 20} MB long.")
    raise OwnerCallFailed(f"It gave no answer in {limit} s.")


def _answer(path: Path, function: Callable[[], object], pipe: int, limit: int) -> NoReturn:
    status = 1
    try:
        try:
            _confine(path, limit)
            answer, status = msgspec.json.encode(function()), 0
        except Exception as error:
            answer = (str(error) or type(error).__name__).encode(errors="replace")
        # Only the exit closes the pipe.
        with open(pipe, "wb", closefd=False) as out:
            out.write(answer)
    finally:
        os._exit(status)


def _confine(path: Path, limit: int) -> None:
    # For when the parent is gone.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(2 * limit)
    # A login node may have set a lower limit already.
    with suppress(ValueError, OSError):
        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + _MEMORY_BYTES,) * 2)
    if os.geteuid() == 0 and (found := _owners_part(path)):
        try:
            user = pwd.getpwuid(found.st_uid)
            groups = [user.pw_gid, *os.getgrouplist(user.pw_name, user.pw_gid)]
        except KeyError:
            groups = [found.st_gid or 65534]
        # The user may trace the commands that it runs, so those must not have root's terminal.
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.setgroups(groups)
        os.setgid(groups[0])
        os.setuid(found.st_uid)


def _owners_part(path: Path) -> os.stat_result | None:
    """The deepest part of the path that is not root's, since its owner decides where it leads.

    Each is opened from the one above, and all must be there. So to take a folder away, or to put a
    link in its place, wins nobody the identity of root or of another user.
    """
    found, above = None, None
    with ExitStack() as opened:
        try:
            for name in path.parts:
                above = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=above)
                opened.callback(os.close, above)
                found = part if (part := os.fstat(above)).st_uid else found
        except OSError as error:
            # Where root is squashed, a user's private folder is as deep as it gets.
            if not (found and isinstance(error, PermissionError)):
                raise OwnerCallFailed(f"{path} can't be opened: {error.strerror}.") from None
    return found
