"""Atomic writes, and look-ups and reads that are not misled by an NFS client's caches."""

import ctypes
import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path

_AT_EMPTY_PATH = 0x1000
_AT_STATX_FORCE_SYNC = 0x2000
_STATX_SIZE = 0x200
_STATX_BYTES = 256
# glibc has statx from 2.28. Without it, we rely on the check that NFS makes when a file is opened.
_statx = getattr(ctypes.CDLL(None), "statx", None)


def listing(folder: Path) -> list[str]:
    """The sorted names in a folder, without drafts, whose names start with a dot.

    Use this in place of `exists()`: NFS remembers a failed lookup for up to a minute.
    """
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []


def entries_matching(folder: Path, pattern: str) -> list[Path]:
    """The sorted entries whose whole name matches, hidden ones too. Links are left out."""
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries if not entry.is_symlink()]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [folder / name for name in sorted(names) if re.fullmatch(pattern, name)]


def is_listed(path: Path) -> bool:
    return path.name in listing(path.parent)


def make_folder(path: Path, mode: int = 0o777) -> None:
    """Make a folder if it is missing. Never make its parents: that would bring a deleted run back.

    It avoids `exist_ok`, which looks the folder up: NFS may remember that it was missing.
    """
    with suppress(FileExistsError):
        path.mkdir(mode)


def make_parents(folder: Path, name: str) -> Path:
    """Make the folders between the existing `folder` and `folder / name`, and return that path."""
    for parent in reversed(Path(name).parents[:-1]):
        make_folder(folder / parent)
    return folder / name


def sync(path: Path) -> None:
    """Flush a file's bytes, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network filesystems can't sync a folder.
            raise
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(os.path.realpath(source), target)
    except OSError:
        shutil.copyfile(source, target)


def draft_of(path: Path, within: Path | None = None) -> Path:
    return (within or path.parent) / f".{path.name}.{secrets.token_hex(4)}"


@contextmanager
def staged(path: Path, within: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path to build a file or folder at, and then rename it to `path`."""
    draft = draft_of(path, within)
    try:
        yield draft
        draft.replace(path)
    except BaseException:
        remove(draft)
        raise


def write_atomic(path: Path, data: bytes, *, mode: int = 0o644, durable: bool = True) -> None:
    with staged(path) as draft:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
        if durable:
            sync(draft)


def is_disk_full(error: BaseException) -> bool:
    """Whether the disk or the quota is full. It reads the text, as some libraries drop errno."""
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))


def open_fresh(path: Path) -> BufferedReader:
    """Open a file that another host may have just appended to, with its current length.

    A client of a shared filesystem caches a file's length for seconds, and reads no further.
    """
    file = path.open("rb")
    if _statx:
        flags, found = _AT_EMPTY_PATH | _AT_STATX_FORCE_SYNC, ctypes.c_buffer(_STATX_BYTES)
        _statx(file.fileno(), b"", flags, _STATX_SIZE, found)
    return file


def read_fresh(path: Path) -> bytes:
    with open_fresh(path) as file:
        return file.read()


def fresh_size(path: Path) -> int:
    with open_fresh(path) as file:
        return os.fstat(file.fileno()).st_size


def flush_to_server(descriptor: int) -> None:
    """Send written bytes now. NFS keeps them on this host for 30 s, unless a descriptor closes."""
    os.close(os.dup(descriptor))
