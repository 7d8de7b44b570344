"""Writes that a crash leaves whole or absent, and look-ups that NFS answers truly."""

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


def listing(folder: Path) -> list[str]:
    """The finished entries of a folder, sorted. Work in progress starts with a dot.

    Use this in place of `exists()`: NFS remembers a failed lookup for up to a minute.
    """
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []


def entries_matching(folder: Path, pattern: str) -> list[Path]:
    """Those whose whole name matches, hidden or not, sorted. Links are left out."""
    try:
        with os.scandir(folder) as entries:
            names = [
                e.name for e in entries if re.fullmatch(pattern, e.name) and not e.is_symlink()
            ]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [folder / name for name in sorted(names)]


def is_listed(path: Path) -> bool:
    return path.name in listing(path.parent)


def make_folder(path: Path, mode: int = 0o777) -> None:
    """Never its parents, which would bring a deleted run back.

    Not `exist_ok`, which looks the folder up: NFS may remember that it was missing.
    """
    with suppress(FileExistsError):
        path.mkdir(mode)


def make_parents(folder: Path, name: str) -> Path:
    """Make the folders between `folder`, which must be there, and a file below it."""
    for parent in reversed(Path(name).parents[:-1]):
        make_folder(folder / parent)
    return folder / name


def sync(path: Path) -> None:
    """Put a file's bytes, or a folder's entries, on the disk."""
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


def draft_of(path: Path, within: Path | None = None) -> Path:
    return (within or path.parent) / f".{path.name}.{secrets.token_hex(4)}"


@contextmanager
def staged(path: Path, within: Path | None = None) -> Iterator[Path]:
    """A name to build a file or folder under, by default beside `path`, which it then becomes."""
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
    """Also for libraries that keep only the text of the system's error."""
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))


# MERGED: Reading a file that another host has just added to, with the length that it has now.
# MERGED:
# MERGED: A client of a shared filesystem keeps a file's length for seconds, and reads no further.

_AT_EMPTY_PATH = 0x1000
_AT_STATX_FORCE_SYNC = 0x2000
_STATX_SIZE = 0x200
_STATX_BYTES = 256
# Linux has it from glibc 2.28. Without it there is only the check that NFS makes on opening.
_statx = getattr(ctypes.CDLL(None), "statx", None)


def open_fresh(path: Path) -> BufferedReader:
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
    """NFS keeps written bytes on this host for half a minute, unless a descriptor is closed."""
    os.close(os.dup(descriptor))
