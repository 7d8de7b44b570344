"""Name records: a process publishes where it is, and processes on any host look that up.

A record is never rewritten, since another host may read a rewritten file with its old length. Each
refresh is a new file, `<incarnation>.<serial>.json`, and the highest name is the current one.
"""

from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from hpc_rl.fs.atomic import entries_matching, write_atomic

Record = TypeVar("Record")

_RECORD_NAME = r"\d{6,}\.\d{9,}\.json"


class NameRecords(Generic[Record]):
    """A folder of successive records, of which the newest counts."""

    def __init__(self, folder: Path, kind: type[Record]) -> None:
        self._folder = folder
        self._kind = kind

    def publish(self, incarnation: int, serial: int, record: Record) -> None:
        name = f"{incarnation:06d}.{serial:09d}.json"
        write_atomic(self._folder / name, msgspec.json.encode(record), durable=False)
        # The one before stays, for a reader that has just listed the folder.
        for old in [each for each in self._records() if each.name < name][:-1]:
            old.unlink(missing_ok=True)

    def resolve(self) -> Record | None:
        """The newest record. Its writer may be dead, unless the record changes or it answers."""
        for path in reversed(self._records()):
            try:
                return msgspec.json.decode(path.read_bytes(), type=self._kind)
            except (OSError, msgspec.DecodeError):
                continue
        return None

    def _records(self) -> list[Path]:
        return entries_matching(self._folder, _RECORD_NAME)
