"""The files that hold the groups' data. A group arrives in chunks, and many may arrive at once."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BufferedReader, FileIO
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from hpc_rl.errors import RunError
from hpc_rl.fs.atomic import open_fresh
from hpc_rl.rundir.journal.records import Extent

SEGMENT_BYTES = 2**25
RESTORE_ADVICE = "Restore it from a backup, or start a new run from `hpc-rl export`."
_MAX_OPEN_FILES = 8


class _GroupFile:
    """One data file, which is made at the first write. Any thread may write to it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._file: FileIO | None = None

    def write(self, offset: int, data: bytes) -> None:
        with self._lock:
            self._file = self._file or FileIO(self._path, "x")
            written = 0
            while written < len(data):
                written += os.pwrite(self._file.fileno(), data[written:], offset + written)

    def close(self) -> None:
        with self._lock:
            if self._file:
                self._file.close()


class GroupWriter:
    """The writer of one group's reserved place in a file."""

    def __init__(self, name: str, file: _GroupFile, offset: int) -> None:
        # It covers what has been added so far.
        self.extent = Extent(name, offset, 0, 0)
        self._file = file

    def add(self, chunk: bytes) -> None:
        """Write the next chunk. Any thread may call it."""
        name, offset, size = self.extent.file, self.extent.offset, self.extent.size
        self._file.write(offset + size, chunk)
        self.extent = Extent(name, offset, size + len(chunk), crc32(chunk, self.extent.checksum))


class GroupFiles:
    """The allocator of places in the data files. Only `close`, a flush and writers use the disk."""

    def __init__(self, folder: Path, next_name: Callable[[], str]) -> None:
        # The current file, and older ones into which a group is still being written.
        self.open: dict[str, _GroupFile] = {}
        self._folder = folder
        self._next_name = next_name
        self._current = ""
        self._end = 0
        self._writers: Counter[str] = Counter()
        self._unwritten: list[tuple[GroupWriter, bytes]] = []
        self._full: list[_GroupFile] = []

    def store(self, data: bytes) -> Extent:
        """Reserve a place for a whole group. The next flush writes it."""
        with self.room_for(len(data)) as writer:
            self._unwritten.append((writer, data))
        return Extent(writer.extent.file, writer.extent.offset, len(data), crc32(data))

    @contextmanager
    def room_for(self, size: int) -> Iterator[GroupWriter]:
        """Reserve a place. If it is not filled, it stays as a gap to which no record points."""
        if not self._current or self._end >= SEGMENT_BYTES:
            self._begin_file()
        name, offset, self._end = self._current, self._end, self._end + size
        self._writers[name] += 1
        try:
            yield GroupWriter(name, self.open[name], offset)
        finally:
            self._writers[name] -= 1
            self._close_if_done(name)

    def prepare_flush(self) -> Callable[[], None]:
        """A function, for any thread, that writes what was stored so far and closes full files."""
        unwritten, self._unwritten = self._unwritten, []
        full, self._full = self._full, []

        def flush() -> None:
            try:
                for writer, data in unwritten:
                    writer.add(data)
            finally:
                for file in full:
                    file.close()

        return flush

    def close(self) -> None:
        for file in (*self.open.values(), *self._full):
            file.close()

    def _begin_file(self) -> None:
        last, name = self._current, self._next_name()
        self.open[name] = _GroupFile(self._folder / name)
        self._current, self._end = name, 0
        if last:
            self._close_if_done(last)

    def _close_if_done(self, name: str) -> None:
        if name != self._current and not self._writers[name]:
            del self._writers[name]
            self._full.append(self.open.pop(name))


class GroupReader:
    """A reader of groups. It keeps files open, since each opening asks the metadata server."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._open: dict[str, BufferedReader] = {}

    def chunks(self, extent: Extent, size: int) -> Iterator[bytes]:
        """At least one chunk, and the last only if the checksum holds. Read one group at a time."""
        file, crc, left = self._file(extent.file), 0, extent.size
        file.seek(extent.offset)
        while left > size:
            chunk, left = file.read(size), left - size
            crc = crc32(chunk, crc)
            yield chunk
        if crc32(last := file.read(left), crc) != extent.checksum:
            raise RunError(f"{file.name} is damaged at byte {extent.offset}. {RESTORE_ADVICE}")
        yield last

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def _file(self, name: str) -> BufferedReader:
        if name not in self._open:
            if len(self._open) == _MAX_OPEN_FILES:
                self.close()
            try:
                self._open[name] = open_fresh(self._folder / name)
            except FileNotFoundError:
                path = self._folder / name
                raise RunError(f"{path} is missing from the journal. {RESTORE_ADVICE}") from None
        return self._open[name]
