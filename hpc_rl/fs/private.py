"""Files that only their owner may read, each with a public copy that leaves the secrets out."""

import stat
from contextlib import suppress
from pathlib import Path

from hpc_rl.fs.atomic import write_atomic

PRIVATE_FILE = 0o600
PRIVATE_FOLDER = 0o700


def public_copy_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.public")


def write_with_public_copy(
    path: Path, whole: bytes, public: bytes, *, durable: bool = True
) -> None:
    """Write a name that is used only once. If there is nothing to hide, no copy is made."""
    if whole == public:
        write_atomic(path, whole, durable=durable)
    else:
        write_atomic(public_copy_of(path), public, durable=durable)
        write_atomic(path, whole, mode=PRIVATE_FILE, durable=durable)


def read_or_public_copy(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except PermissionError:
        with suppress(FileNotFoundError):
            return public_copy_of(path).read_bytes()
        raise


def restrict(path: Path, mode: int) -> None:
    """Remove the permissions that go beyond `mode`, if the file exists and has any."""
    with suppress(FileNotFoundError):
        now = stat.S_IMODE(path.stat().st_mode)
        if extra := now & 0o777 & ~mode:
            path.chmod(now & ~extra)
