"""The journal's file format, and reading it.

    journal/<incarnation>/<serial>.ledger   a header, then records
    journal/<incarnation>/<serial>.groups   the groups' data, with gaps where one never arrived
    journal/<incarnation>/<serial>.partial  likewise, the progress of unfinished tasks

A fork has what it inherited as incarnation 0.

Each entry of a ledger segment is a length, a CRC-32 and that many bytes of msgpack. A header holds
the whole ledger so far, so recovery reads one segment. It also names the segment before it and
that one's length. Readers follow those links, and so never see what a replaced writer added later.
"""

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from zlib_ng.zlib_ng import crc32

from hpc_rl.errors import RunError
from hpc_rl.fs.atomic import fresh_size, listing, read_fresh
from hpc_rl.fs.checksums import format_of
from hpc_rl.rundir.journal.group_files import RESTORE_ADVICE
from hpc_rl.rundir.journal.ledger import Ledger
from hpc_rl.rundir.journal.records import Extent, Record, RecordWithData

FORMAT = 1

_PREFIX = struct.Struct("<II")
_records = msgspec.msgpack.Decoder(Record)


class Position(NamedTuple):
    """A point in the journal: a segment, and the number of bytes of it that count."""

    segment: str
    length: int


class SegmentHeader(msgspec.Struct):
    """A segment's first entry: where the previous segment ends, and the ledger at that point."""

    format: int
    previous: Position | None
    ledger: Ledger


class JournalTail(NamedTuple):
    """The end of the journal: the ledger there, and how many bytes after it are torn."""

    ledger: Ledger
    position: Position | None
    torn: int


def entry(value: SegmentHeader | Record) -> bytes:
    payload = msgspec.msgpack.encode(value)
    return _PREFIX.pack(len(payload), crc32(payload)) + payload


def entries(data: bytes) -> Iterator[tuple[memoryview, int]]:
    """Each whole entry and the offset of its end, up to the first that is torn."""
    view, end = memoryview(data), 0
    while end + _PREFIX.size <= len(data):
        size, crc = _PREFIX.unpack_from(data, end)
        start, end = end + _PREFIX.size, end + _PREFIX.size + size
        # A crash can leave zeros, and the checksum of nothing is zero.
        if size == 0 or end > len(data) or crc32(view[start:end]) != crc:
            return
        yield view[start:end], end


def read_tail(journal: Path) -> JournalTail:
    torn = 0
    for name in reversed(journal_files(journal, ".ledger")):
        data = read_fresh(journal / name)
        found = entries(data)
        if first := next(found, None):
            ledger, length = _header(first[0], journal / name).ledger, first[1]
            sizes = data_file_sizes(journal, ".groups") | data_file_sizes(journal, ".partial")
            with _decoding(journal / name):
                for payload, end in found:
                    record = _records.decode(payload)
                    if isinstance(record, RecordWithData) and _is_cut_short(record.data, sizes):
                        break
                    ledger.apply(record)
                    length = end
            return JournalTail(ledger, Position(name, length), torn + len(data) - length)
        torn += len(data)
    return JournalTail(Ledger(), None, torn)


def history(journal: Path) -> Iterator[Record]:
    """Every record that counts, from the start of the run."""
    chain = []
    position = read_tail(journal).position
    while position:
        chain.append(position)
        header, _ = next(_sealed_entries(journal, position))
        position = _header(header, journal / position.segment).previous
    for position in reversed(chain):
        found = _sealed_entries(journal, position)
        next(found)
        with _decoding(journal / position.segment):
            yield from (_records.decode(payload) for payload, _ in found)


def incarnations(journal: Path) -> list[str]:
    return [name for name in listing(journal) if re.fullmatch(r"\d{6}", name)]


def journal_files(journal: Path, suffix: str) -> list[str]:
    """The names of the files with this suffix, oldest first."""
    return [
        f"{incarnation}/{name}"
        for incarnation in incarnations(journal)
        for name in listing(journal / incarnation)
        if re.fullmatch(rf"\d{{6,}}{re.escape(suffix)}", name)
    ]


def data_file_sizes(journal: Path, suffix: str) -> dict[str, int]:
    sizes = {}
    for name in journal_files(journal, suffix):
        with suppress(FileNotFoundError):
            sizes[name] = fresh_size(journal / name)
    return sizes


def _is_cut_short(extent: Extent | None, sizes: dict[str, int]) -> bool:
    if not extent:
        return False
    # A file that is missing was deleted because its groups were no longer needed.
    end = extent.offset + extent.size if extent.size else 0
    return sizes.get(extent.file, end) < end


def _sealed_entries(journal: Path, position: Position) -> Iterator[tuple[memoryview, int]]:
    path, end = journal / position.segment, 0
    try:
        data = read_fresh(path)[: position.length]
    except FileNotFoundError:
        raise RunError(f"{path} is missing from the journal.") from None
    for payload, end in entries(data):
        yield payload, end
    if end != position.length:
        raise RunError(f"{path} is damaged at byte {end}.")


def _header(payload: memoryview, path: Path) -> SegmentHeader:
    with _decoding(path):
        if (found := format_of(payload, msgspec.msgpack.decode)) > FORMAT:
            raise RunError(f"{path} has format {found}, from a newer hpc-rl. Upgrade to read it.")
        return msgspec.msgpack.decode(payload, type=SegmentHeader)


@contextmanager
def _decoding(path: Path) -> Iterator[None]:
    """An entry with a good checksum is not torn. So if it can't be decoded, that is an error."""
    try:
        yield
    except (msgspec.DecodeError, KeyError) as error:
        if kind := re.fullmatch(r"Invalid value ('\w+') - at `\$\[0\]`", str(error)):
            raise RunError(
                f"{path} holds a record {kind[1]}, from a newer hpc-rl. Upgrade to read it."
            ) from error
        raise RunError(f"{path} holds an invalid entry: {error}. {RESTORE_ADVICE}") from error
