"""Working on a user's files in a child process, which becomes that user if this process is root.

The user's links then lead nowhere that the user couldn't go, and a filesystem that squashes root
lets the child in. A file that never ends or never answers blocks only the child.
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

# The child's memory limit, beyond what the process has when it forks.
_MEMORY_BYTES = 2**30
_ANSWER_BYTES = 2**22


class OwnerCallFailed(Exception):
    """The error for a function that raised in `as_owner`, or whose process did not answer."""


def as_owner(
    path: Path, function: Callable[[], Result], kind: type[Result], timeout: int
) -> Result:
    """Call `function` as the owner of `path`, which must lead through no link, within `timeout` s.

    Import first what `function` needs: the user may not be able to.
    """
    reading, writing = os.pipe()
    if not (child := os.fork()):
        _run_child(path, function, writing, timeout)
    os.close(writing)
    try:
        answer = _read_answer(reading, timeout)
    finally:
        os.close(reading)
        # Its owner may have stopped it. One that has answered has exited, and keeps its status.
        os.kill(child, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status:
        raise OwnerCallFailed(
            answer[:1000].decode(errors="replace") or f"Reading it ended with status {status}."
        )
    try:
        return msgspec.json.decode(answer, type=kind)
    except msgspec.DecodeError as error:
        raise OwnerCallFailed(f"It holds an invalid value: {error}") from None


def owners_name(path: Path) -> str:
    """The name of the user who owns the path. Use it only for display."""
    for part in (path, *path.parents):
        with suppress(OSError):
            if uid := part.lstat().st_uid:
                try:
                    return pwd.getpwuid(uid).pw_name
                except KeyError:
                    return str(uid)
    return "root"


def _read_answer(pipe: int, timeout: int) -> bytes:
    answer, deadline = b"", time.monotonic() + timeout
    while select.select([pipe], [], [], max(0, deadline - time.monotonic()))[0]:
        if not (more := os.read(pipe, 2**16)):
            return answer
        if len(answer := answer + more) > _ANSWER_BYTES:
            raise OwnerCallFailed(f"Reading it gave a result over {_ANSWER_BYTES >> 20} MB long.")
    raise OwnerCallFailed(f"It gave no answer in {timeout} s.")


def _run_child(path: Path, function: Callable[[], object], pipe: int, timeout: int) -> NoReturn:
    status = 1
    try:
        try:
            _drop_privileges(path, timeout)
            answer, status = msgspec.json.encode(function()), 0
        except Exception as error:
            answer = (str(error) or type(error).__name__).encode(errors="replace")
        # Only the exit closes the pipe.
        with open(pipe, "wb", closefd=False) as out:
            out.write(answer)
    finally:
        os._exit(status)


def _drop_privileges(path: Path, timeout: int) -> None:
    # The alarm ends the child if the parent has died.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(2 * timeout)
    # A login node may have set a lower limit already.
    with suppress(ValueError, OSError):
        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + _MEMORY_BYTES,) * 2)
    if os.geteuid() == 0 and (found := _deepest_user_folder(path)):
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


def _deepest_user_folder(path: Path) -> os.stat_result | None:
    """The deepest part of the path that is not root's, since its owner decides where it leads.

    Each part is opened from the one above, and all must exist. So removing a folder, or putting a
    link in its place, gives nobody the identity of root or of another user.
    """
    found, above = None, None
    with ExitStack() as opened:
        try:
            for name in path.parts:
                above = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=above)
                opened.callback(os.close, above)
                found = part if (part := os.fstat(above)).st_uid else found
        except OSError as error:
            # Where root is squashed, it can't look inside a user's private folder.
            if not (found and isinstance(error, PermissionError)):
                raise OwnerCallFailed(f"{path} can't be opened: {error.strerror}.") from None
    return found
