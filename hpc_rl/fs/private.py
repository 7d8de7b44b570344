"""Files that only their owner may read, each with a public twin that leaves the secrets out."""

import stat
from contextlib import suppress
from pathlib import Path

from hpc_rl.fs.atomic import write_whole

PRIVATE_FILE = 0o600
PRIVATE_FOLDER = 0o700


def twin_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.public")


def write_with_twin(path: Path, whole: bytes, public: bytes, *, durable: bool = True) -> None:
    """For a name that is written once. Where there is nothing to hide, one file does for both."""
    if whole == public:
        write_whole(path, whole, durable=durable)
    else:
        write_whole(twin_of(path), public, durable=durable)
        write_whole(path, whole, mode=PRIVATE_FILE, durable=durable)


def read_or_twin(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except PermissionError:
        with suppress(FileNotFoundError):
            return twin_of(path).read_bytes()
        raise


def restrict(path: Path, mode: int) -> None:
    """Take away the permissions beyond `mode`, if the file is there and has any."""
    with suppress(FileNotFoundError):
        now = stat.S_IMODE(path.stat().st_mode)
        if extra := now & 0o777 & ~mode:
            path.chmod(now & ~extra)
