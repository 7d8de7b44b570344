"""Whatever is done to a journal's files, its readers give a prefix of it or a clear error."""

import random
import struct
import zlib

import msgspec
import pytest

from hpc_rl.errors import RunError
from hpc_rl.rundir.journal.segments import FORMAT, history, read_tail
from tests.rundir.builders import write_step


@pytest.fixture
def written(open_journal):
    return write_step(open_journal(), 1) + write_step(open_journal(), 2)


@pytest.fixture
def segments(run, written):
    return sorted(run.journal.glob("*/*.ledger"))


def damaged(whole):
    draw = random.Random(0)
    for place in range(len(whole)):
        head, rest = whole[:place], len(whole) - place
        flipped = bytes([whole[place] ^ 1 << draw.randrange(8)]) + whole[place + 1 :]
        tails = (b"", flipped, bytes(rest), draw.randbytes(rest))
        yield from (head + tail for tail in tails if tail != whole[place:])


def framed(value):
    payload = msgspec.msgpack.encode(value)
    return struct.pack("<II", len(payload), zlib.crc32(payload)) + payload


def test_damage_to_the_last_segment_leaves_a_prefix(run, written, segments):
    lengths = set()
    for content in damaged(segments[-1].read_bytes()):
        segments[-1].write_bytes(content)
        found = list(history(run.journal))
        assert found == written[: len(found)]
        lengths.add(len(found))
    assert lengths == {4, 5, 6, 7}


def test_damage_to_a_sealed_segment_is_named_and_does_not_stop_a_resume(run, segments):
    for content in damaged(segments[0].read_bytes()):
        segments[0].write_bytes(content)
        with pytest.raises(RunError, match=r"000001/000001\.ledger is damaged at byte"):
            list(history(run.journal))
    assert read_tail(run.journal).ledger.trained == 2


@pytest.mark.parametrize("record", [["FromTheFuture", 1], 7, ["Batched", 3, [[9, 9]]]])
def test_a_whole_record_that_is_invalid_is_a_clear_error(run, segments, record):
    segments[-1].write_bytes(segments[-1].read_bytes() + framed(record))
    with pytest.raises(RunError, match=r"000002/000001\.ledger"):
        read_tail(run.journal)


@pytest.mark.parametrize(
    ("header", "complaint"),
    [({"format": FORMAT + 1, "ledger": "new"}, "newer hpc-rl"), ([1], r"000002/000001\.ledger")],
)
def test_a_newer_or_foreign_format_is_refused(segments, open_journal, header, complaint):
    segments[-1].write_bytes(framed(header))
    with pytest.raises(RunError, match=complaint):
        open_journal()
