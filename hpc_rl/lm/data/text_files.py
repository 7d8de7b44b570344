"""The text of a data file, which may be compressed."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import webencodings

from hpc_rl.errors import BadInput
from hpc_rl.lm.rows import MAX_ROW_BYTES, ROW_TOO_LARGE


def _open_zstd(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(path, compression="zstd")


COMPRESSIONS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


def format_of(path: Path) -> str:
    """Its suffix, or the one before that of its compression."""
    inner = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return inner.suffix.lower()


def read_text(path: Path) -> Iterator[str]:
    """In pieces. Any kind of line end is read as a line feed."""
    opener = COMPRESSIONS.get(path.suffix.lower(), partial(open, mode="rb"))
    newlines, line = io.IncrementalNewlineDecoder(None, translate=True), 1
    try:
        with opener(path) as file:
            blocks = iter(partial(file.read, 2**18), b"")
            for piece in map(
                newlines.decode, webencodings.iter_decode(blocks, "utf-8", "strict")[0]
            ):
                line += piece.count("\n")
                yield piece
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise BadInput(f"{path}:{line}: this line is not UTF-8. Save the file as UTF-8.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or error
        raise BadInput(f"Can't read {path}: {str(reason).rstrip('.')}.") from None


def read_lines(path: Path) -> Iterator[str]:
    """Without their line ends."""
    begun: list[str] = []
    count = 0
    for piece in read_text(path):
        *lines, rest = piece.split("\n")
        if lines:
            lines[0], begun = "".join([*begun, lines[0]]), []
        yield from lines
        begun.append(rest)
        count += len(lines)
        if sum(map(len, begun)) > MAX_ROW_BYTES:
            raise BadInput(f"{path}:{count + 1}: {ROW_TOO_LARGE}")
    yield "".join(begun)
