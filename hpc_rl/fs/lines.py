"""JSON Lines files that one process appends to while others read."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from hpc_rl.fs.atomic import flush_to_server, fresh_size, is_listed, open_fresh, staged, sync

Line = dict[str, Any]


class _AnyObject(msgspec.Struct):
    """Any JSON object. Decoding it checks the syntax and keeps nothing."""


def complete_lines(path: Path, start: int = 0) -> bytes:
    """The file from `start`, without a last line that is still being written."""
    if not is_listed(path):
        return b""
    try:
        with open_fresh(path) as file:
            file.seek(start)
            data = file.read()
    except FileNotFoundError:
        return b""
    return data[: data.rfind(b"\n") + 1]


def line_blocks(path: Path) -> Iterator[bytes]:
    """The file's whole lines, about a megabyte at a time."""
    if is_listed(path):
        with open_fresh(path) as file:
            while block := file.read(2**20) + file.readline():
                yield block[: block.rfind(b"\n") + 1]


def count_lines(path: Path) -> int | None:
    """The number of complete lines, or None if one of them is not a JSON object."""
    decoder, count = msgspec.json.Decoder(_AnyObject), 0
    for block in line_blocks(path):
        try:
            if (found := len(decoder.decode_lines(block))) != block.count(b"\n"):
                return None
        except ValueError:
            return None
        count += found
    return count


def parse(data: bytes) -> list[Line]:
    lines = []
    for text in data.splitlines():
        try:
            lines.append(msgspec.json.decode(text, type=dict))
        except ValueError:
            continue
    return lines


def encode(lines: Iterable[Line]) -> bytes:
    return msgspec.json.Encoder().encode_lines(lines)


def last_lines(path: Path) -> list[Line]:
    """The lines in the last 64 KB."""
    return parse(complete_lines(path, _start_of_tail(path)))


def _start_of_tail(path: Path) -> int:
    return max(0, fresh_size(path) - 2**16) if is_listed(path) else 0


def every_line(path: Path) -> Iterator[Line]:
    """The lines one at a time, since a long run's would not fit into a login node's memory."""
    if is_listed(path):
        with open_fresh(path) as file:
            yield from (line for text in file for line in parse(text))


def sample_lines(path: Path, count: int) -> list[Line]:
    """About `count` lines from all over the file, with its first and last. It reads no others."""
    size = fresh_size(path) if is_listed(path) else 0
    if size <= 2**18:
        return parse(complete_lines(path))
    with path.open("rb") as file:
        texts = [file.readline()]
        for part in range(1, count):
            file.seek(size * part // count)
            file.readline()
            texts.append(file.readline())
    return parse(b"".join(texts)) + last_lines(path)[-1:]


class LineWriter:
    """An appender that first replaces the file, so that an earlier writer can't add to it."""

    def __init__(self, path: Path, content: Iterable[bytes], *, mode: int = 0o666) -> None:
        with staged(path) as draft:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.writelines(content)
            sync(draft)
            # Open it before the rename: afterwards the name may already be a successor's file.
            self._file = draft.open("ab", buffering=0)

    def append(self, line: Line) -> None:
        self._file.write(encode([line]))
        flush_to_server(self._file.fileno())

    def close(self) -> None:
        self._file.close()


class LineReader:
    """A reader that returns each new line once. With `recent`, it starts at the last 64 KB."""

    def __init__(self, path: Path, *, recent: bool = False) -> None:
        self._path = path
        self._offset = _start_of_tail(path) if recent else 0

    def new_lines(self) -> list[Line]:
        data = complete_lines(self._path, self._offset)
        self._offset += len(data)
        return parse(data)
