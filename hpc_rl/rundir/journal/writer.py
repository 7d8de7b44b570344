"""Writing the journal. `segments` describes the files."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from hpc_rl.errors import RunError
from hpc_rl.fs.atomic import sync
from hpc_rl.rundir.journal import segments
from hpc_rl.rundir.journal.group_files import GroupFiles, GroupReader
from hpc_rl.rundir.journal.records import Extent, Record, RecordWithData
from hpc_rl.rundir.journal.segments import Position

LEDGER_SEGMENT_BYTES = 2**20


class Superseded(Exception):
    """The error that stops a writer: a later incarnation has begun, or the journal is gone."""


class Journal:
    """The journal's one writer. It claims the next incarnation and recovers the ledger.

    It also records where the journal ended, so that readers ignore what an earlier writer adds
    later. The claim comes before the reading, and a commit checks for a successor after its
    writing. So whatever an earlier incarnation has acknowledged is in the ledger that this one
    recovers.
    """

    def __init__(self, folder: Path, first_incarnation: int = 1) -> None:
        self.folder = folder
        self.incarnation = _claim(folder, first_incarnation)
        self.ledger, self._position, self.torn_bytes = segments.read_tail(folder)
        self.ledger.count_start()
        self._serial = 0
        self._pending: list[bytes] = []
        self.groups = GroupFiles(folder, partial(self._next_name, ".groups"))
        # Apart, so that they take none of the room in which samples are kept.
        self.partials = GroupFiles(folder, partial(self._next_name, ".partial"))
        self._unsynced: set[str] = set()
        self._failure: OSError | None = None
        self._begin_segment(self._next_name(".ledger"), self._header(self._position))

    def append(self, record: Record) -> None:
        """Takes effect in the ledger at once, and on the disk at the next commit."""
        self.ledger.apply(record)
        self._pending.append(segments.entry(record))
        if isinstance(record, RecordWithData) and record.data:
            self._unsynced.add(record.data.file)

    def store(self, data: bytes) -> Extent:
        """Store a group's data. It is on the disk after the next commit."""
        return self.groups.store(data)

    @contextmanager
    def reading(self) -> Iterator[GroupReader]:
        """A reader for the groups that have been committed by now."""
        try:
            with closing(GroupReader(self.folder)) as reader:
                yield reader
        except RunError:
            self.check_current()
            raise

    def has_pending(self) -> bool:
        return bool(self._pending)

    def prepare_commit(self) -> Callable[[], None]:
        """A function, for any thread, that writes and syncs all that was appended so far.

        Appending may go on meanwhile. Another commit may not.
        """
        assert self._position
        records, self._pending = b"".join(self._pending), []
        groups, self._unsynced = self._unsynced, set()
        flush_groups, flush_partials = self.groups.prepare_flush(), self.partials.prepare_flush()
        end = Position(self._position.segment, self._position.length + len(records))
        # A header grows with the batches that are kept, and must not become most of the journal.
        allowance = max(LEDGER_SEGMENT_BYTES, self._header_size // 2)
        full = records and end.length > self._header_size + allowance
        following = (self._next_name(".ledger"), self._header(end)) if full else None

        def commit() -> None:
            try:
                # Records that followed the ones lost in a failed commit could not be recovered.
                if self._failure:
                    raise self._failure
                # Data first, so that no record on the disk points at bytes that are not.
                flush_groups()
                flush_partials()
                for name in groups:
                    sync(self.folder / name)
                if records:
                    self._write(end.segment, records)
                self._position = end
                if following:
                    self._begin_segment(*following)
            except OSError as error:
                self._failure = error
                raise
            finally:
                # Also after a failure: a successor may have deleted this one's files.
                self.check_current()

        return commit

    def check_current(self) -> None:
        found = list(map(int, segments.incarnations(self.folder)))
        if self.incarnation not in found:
            raise Superseded(f"{self.folder} has been deleted or moved.")
        if max(found) > self.incarnation:
            raise Superseded(f"Incarnation {self.incarnation} has been replaced.")

    def find_spent_files(self, keep_bytes: int) -> Callable[[], list[Path]]:
        """A function, for any thread, that lists the data files which no replay needs any more.

        It leaves out `keep_bytes` of them: the oldest, which show how the run began, as far as
        they fit into a quarter of that, and then the newest.
        """
        batched = (group for batch in self.ledger.batches.values() for group in batch)
        needed = {group.data.file for group in (*self.ledger.finished.values(), *batched)}
        needed |= {each.data.file for each in self.ledger.progress.values() if each.data}
        needed |= self.groups.open.keys() | self.partials.open.keys()
        next_name = f"{self.incarnation:06d}/{self._serial + 1:06d}"

        def search() -> list[Path]:
            sizes = segments.data_file_sizes(self.folder, ".groups")
            spent = deque(name for name in sizes if name < next_name and name not in needed)
            kept = 0
            while spent and kept + sizes[spent[0]] <= keep_bytes // 4:
                kept += sizes[spent.popleft()]
            while spent and kept + sizes[spent[-1]] <= keep_bytes:
                kept += sizes[spent.pop()]
            partials = segments.journal_files(self.folder, ".partial")
            spent += (name for name in partials if name < next_name and name not in needed)
            return [self.folder / name for name in spent]

        return search

    def close(self) -> None:
        self.groups.close()
        self.partials.close()

    def _header(self, previous: Position | None) -> bytes:
        return segments.entry(segments.SegmentHeader(segments.FORMAT, previous, self.ledger))

    def _next_name(self, suffix: str) -> str:
        self._serial += 1
        return f"{self.incarnation:06d}/{self._serial:06d}{suffix}"

    def _begin_segment(self, name: str, header: bytes) -> None:
        self._write(name, header)
        sync((self.folder / name).parent)
        self._position, self._header_size = Position(name, len(header)), len(header)

    def _write(self, name: str, data: bytes) -> None:
        with (self.folder / name).open("ab") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())


def _claim(folder: Path, first: int) -> int:
    incarnation = int(max(segments.incarnations(folder), default=first - 1))
    while True:
        incarnation += 1
        try:
            (folder / f"{incarnation:06d}").mkdir()
        except FileExistsError:
            continue
        sync(folder)
        return incarnation
