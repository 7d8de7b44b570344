"""A small value that processes on any host can change without losing each other's changes.

Each value is a numbered folder. Renaming onto a folder that has content fails on every filesystem,
so of two writers who read the same number one wins, and the other starts again. A new value is
drafted inside its predecessor's folder, while that still holds its value, and old values are
deleted oldest first. So a writer that was frozen for long can't reuse a number that has been
deleted.
"""

import errno
import re
import secrets
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from hpc_rl.fs import private
from hpc_rl.fs.atomic import entries_matching, is_listed, listing, staged

Value = TypeVar("Value")

_KEPT_VALUES = 8
_FILE = "value.json"
_OVERTAKEN = (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT, errno.ESTALE)
# The longest that NFS remembers a failed lookup.
_MISS_SECONDS = 60


class SharedValue(Generic[Value]):
    """A value on the shared filesystem that is changed by compare-and-swap.

    Unless it is `durable`, a host's crash may leave the last value empty. Other users can read only
    what `public` returns for a value.
    """

    def __init__(
        self,
        folder: Path,
        decode: Callable[[bytes], Value],
        *,
        durable: bool = True,
        public: Callable[[Value], Value] = lambda value: value,
    ) -> None:
        self._folder = folder
        self._durable = durable
        self._public = public
        # The last number that another writer took first, and when. NFS may remember it as missing.
        self._lost_race = -1, 0.0
        self._decode = decode
        self._cached: tuple[int, Value] | None = None

    def serial(self) -> int:
        """How many values there have been."""
        return max(self._serials(), default=0)

    def changed_at(self) -> float:
        """The Unix time of the last change."""
        return (self._entry(self.serial()) / _FILE).stat().st_mtime

    def create(self, value: Value) -> bool:
        """Write the first value. False if somebody else has."""
        return not self.serial() and self._write(1, value)

    def read(self) -> Value:
        return self._read()[1]

    def update(self, change: Callable[[Value], Value]) -> Value:
        """Apply `change`, which may be called again if another writer gets in between."""
        while True:
            serial, old = self._read()
            new = change(old)
            if new is old or self._write(serial + 1, new):
                return new

    def hide_past(self) -> None:
        """Make all values but the current one private to the owner."""
        for serial in self._serials()[:-1]:
            private.restrict(self._entry(serial) / _FILE, private.PRIVATE_FILE)

    def erase(self) -> None:
        """Delete all values. A folder with a foreign file is renamed, so that it is ignored."""
        self._clear(self._serials())
        for folder in map(self._entry, self._serials()):
            folder.rename(folder.with_suffix(f".erased-{secrets.token_hex(4)}"))
        self._cached = None

    def _read(self) -> tuple[int, Value]:
        while True:
            serial = self.serial()
            if (cached := self._cached) and cached[0] == serial:
                return cached
            try:
                value = self._decode(private.read_or_public_copy(self._entry(serial) / _FILE))
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ESTALE):
                    raise
                if self.serial() == serial:
                    lost, when = self._lost_race
                    if lost != serial or time.monotonic() - when > _MISS_SECONDS:
                        raise
                    time.sleep(0.1)
            else:
                self._cached = serial, value
                return serial, value

    def _write(self, serial: int, value: Value) -> bool:
        within = self._entry(serial - 1) if serial > 1 else self._folder
        try:
            with staged(self._entry(serial), within) as draft:
                draft.mkdir()
                if serial > 1 and not is_listed(within / _FILE):
                    raise FileNotFoundError(errno.ENOENT, "cleared away", str(within))
                whole, public = map(msgspec.json.encode, (value, self._public(value)))
                private.write_with_public_copy(draft / _FILE, whole, public, durable=self._durable)
        except OSError as error:
            if error.errno in _OVERTAKEN:
                self._lost_race = serial, time.monotonic()
                return False
            raise
        self._clear(self._serials()[:-_KEPT_VALUES])
        return True

    def _clear(self, serials: list[int]) -> None:
        # It stops at the first failure, so that no value is deleted before an older one.
        with suppress(OSError):
            for folder in map(self._entry, serials):
                for file in (folder / _FILE, private.public_copy_of(folder / _FILE)):
                    file.unlink(missing_ok=True)
                for draft in entries_matching(folder, r"\.\d{9}\.[0-9a-f]{8}"):
                    shutil.rmtree(draft)
                # It may hold a file that is not ours.
                with suppress(OSError):
                    folder.rmdir()

    def _serials(self) -> list[int]:
        return [int(name) for name in listing(self._folder) if re.fullmatch(r"\d{9}", name)]

    def _entry(self, serial: int) -> Path:
        return self._folder / f"{serial:09d}"
