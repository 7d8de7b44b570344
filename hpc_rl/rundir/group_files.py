"""The files that hold the groups' data. Groups pass in chunks, and many may arrive at once."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from io import BufferedReader, FileIO
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from hpc_rl.errors import RunError
from hpc_rl.rundir.records import Extent

SEGMENT_BYTES = 2**25
MEND = "Restore it from a backup, or start a new run from `hpc-rl export`."
_KEPT_OPEN = 8


class Room:
    """One group's place in a file."""

    def __init__(self, name: str, file: FileIO, offset: int) -> None:
        # Of what has been added so far.
        self.extent = Extent(name, offset, 0, 0)
        self._file = file

    def add(self, chunk: bytes) -> None:
        name, offset, size = self.extent.file, self.extent.offset, self.extent.size
        written = 0
        while written < len(chunk):
            written += os.pwrite(self._file.fileno(), chunk[written:], offset + size + written)
        self.extent = Extent(name, offset, size + written, crc32(chunk, self.extent.checksum))


class GroupFiles:
    def __init__(self, folder: Path, next_name: Callable[[], str]) -> None:
        # The current one, and those in which a room is still being filled.
        self.open: dict[str, FileIO] = {}
        self._folder = folder
        self._next_name = next_name
        self._current = ""
        self._end = 0
        self._filling: Counter[str] = Counter()

    @contextmanager
    def room_for(self, size: int) -> Iterator[Room]:
        """One that is left unfilled stays as a gap, at which no record points."""
        if not self._current or self._end >= SEGMENT_BYTES:
            self._begin_file()
        name, offset, self._end = self._current, self._end, self._end + size
        self._filling[name] += 1
        try:
            yield Room(name, self.open[name], offset)
        finally:
            self._filling[name] -= 1
            self._close_if_done(name)

    def close(self) -> None:
        for file in self.open.values():
            file.close()

    def _begin_file(self) -> None:
        last, name = self._current, self._next_name()
        self.open[name] = FileIO(self._folder / name, "x")
        self._current, self._end = name, 0
        if last:
            self._close_if_done(last)

    def _close_if_done(self, name: str) -> None:
        if name != self._current and not self._filling[name]:
            del self._filling[name]
            self.open.pop(name).close()


class GroupReader:
    """It keeps files open: on a shared filesystem, each opening asks the metadata server."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._open: dict[str, BufferedReader] = {}

    def chunks(self, extent: Extent, size: int) -> Iterator[bytes]:
        """At least one, and the last only if all were sound. Finish one group before the next."""
        file, crc, left = self._file(extent.file), 0, extent.size
        file.seek(extent.offset)
        while left > size:
            chunk, left = file.read(size), left - size
            crc = crc32(chunk, crc)
            yield chunk
        if crc32(last := file.read(left), crc) != extent.checksum:
            raise RunError(f"{file.name} is damaged at byte {extent.offset}. {MEND}")
        yield last

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def _file(self, name: str) -> BufferedReader:
        if name not in self._open:
            if len(self._open) == _KEPT_OPEN:
                self.close()
            try:
                self._open[name] = (self._folder / name).open("rb")
            except FileNotFoundError:
                path = self._folder / name
                raise RunError(f"{path} is missing from the journal. {MEND}") from None
        return self._open[name]


def read_group(folder: Path, extent: Extent) -> bytes:
    with closing(GroupReader(folder)) as reader:
        return b"".join(reader.chunks(extent, extent.size))
