"""Reading a file that another host has just added to, with the length that it has now.

A client of a shared filesystem keeps a file's length for seconds, and reads no further.
"""

import ctypes
import os
from io import BufferedReader
from pathlib import Path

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


def hand_to_server(descriptor: int) -> None:
    """NFS keeps written bytes on this host for half a minute, unless a descriptor is closed."""
    os.close(os.dup(descriptor))
