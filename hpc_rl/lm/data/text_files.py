"""Reading data files of JSON, JSON Lines, CSV or TSV, which may be compressed."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import webencodings

from hpc_rl.errors import BadInput
from hpc_rl.lm.data.columns import ABSENT, RawRow, normalized_name, value_at
from hpc_rl.lm.data.rows import MAX_ROW_BYTES, ROW_TOO_LARGE

# A document is held in memory whole, at several times its size.
_MAX_DOCUMENT = 2**30
_DELIMITERS = ",;\t|"
# How far down a table's header may lie, under titles and notes.
_HEADER_LINES = 30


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
    """The file's suffix, or the one before it if the file is compressed."""
    inner = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return inner.suffix.lower()


def read_text(path: Path) -> Iterator[str]:
    """The file's text in pieces. Any kind of line end is read as a line feed."""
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
    """The file's lines, without their line ends."""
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


def read_json(path: Path, prompt_keys: Sequence[str]) -> Iterator[RawRow]:
    """The rows of JSON or JSON Lines, by content, since the two suffixes are often confused."""
    opening = next(filter(None, map(str.lstrip, read_text(path))), "")
    if opening.startswith("{") and (
        format_of(path) != ".json" or _has_object_a_line(opening, path)
    ):
        return _read_json_lines(path)
    return _read_document(path, prompt_keys) if opening else iter(())


def _has_object_a_line(opening: str, path: Path) -> bool:
    if opening.startswith("{\n"):
        return False
    try:
        start = list(islice(filter(None, map(str.strip, read_lines(path))), 2))
    except BadInput:
        # A whole document on one line may be longer than a row. Any other fault will show again.
        return False
    return len(start) > 1 and start[0].endswith("}")


def _read_json_lines(path: Path) -> Iterator[RawRow]:
    name = str(path)
    for number, line in enumerate(read_lines(path), 1):
        # Files that were joined keep their byte-order marks in the middle.
        if text := line.lstrip("\ufeff").strip():
            yield _raw_row(f"{name}:{number}", _parse(text, name, number))


def _read_document(path: Path, prompt_keys: Sequence[str]) -> Iterator[RawRow]:
    pieces, size = [], 0
    for piece in read_text(path):
        pieces.append(piece)
        if (size := size + len(piece)) > _MAX_DOCUMENT:
            raise BadInput(f"{path} is one JSON document of over 1 GB. Save it as JSON Lines.")
    document = _parse("".join(pieces), str(path), 1)
    if isinstance(document, dict):
        document = _rows_in(document, prompt_keys, path)
    for number, item in enumerate(document if isinstance(document, list) else [document], 1):
        yield _raw_row(f"{path}, item {number}", item)


def _rows_in(document: dict[str, Any], prompt_keys: Sequence[str], path: Path) -> list[Any]:
    """An object is one row if it has a prompt, and else holds the rows in a list."""

    def has_prompt(item: Any) -> bool:
        return any(value_at(item, key) is not ABSENT for key in prompt_keys)

    lists = {
        name: value
        for name, value in document.items()
        if value and isinstance(value, list) and all(map(_could_be_row, value))
    }
    likely = [name for name, items in lists.items() if has_prompt(items[0])]
    if len(likely) + has_prompt(document) > 1:
        places = ["the object itself"] * has_prompt(document) + [f'"{name}"' for name in likely]
        raise BadInput(
            f"{path} has prompts in {' and in '.join(places)}. Save the rows that you mean as a "
            "list, in a file of their own."
        )
    if likely or (len(lists) == 1 and not has_prompt(document)):
        return list(lists[(likely or list(lists))[0]])
    return [document]


def _could_be_row(item: Any) -> bool:
    return isinstance(item, dict) and "role" not in item


class _DuplicateKey(Exception):
    """A key that an object has more than once."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise _DuplicateKey(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return found


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object)


def _parse(text: str, file: str, first_line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except _DuplicateKey as error:
        place = file if "\n" in text.strip() else f"{file}:{first_line}"
        raise BadInput(f'{place}: an object has the key "{error}" twice. Keep one.') from None
    except json.JSONDecodeError as error:
        line, problem = first_line + error.lineno - 1, f"{error.msg}, column {error.colno}"
    except (RecursionError, ValueError):
        line, problem = first_line, "nested too deeply, or a number too long"
    raise BadInput(f"{file}:{line}: this is not valid JSON ({problem}). Fix or remove the line.")


def _raw_row(place: str, item: Any) -> RawRow:
    if not isinstance(item, dict):
        raise BadInput(f'{place}: a row must be an object, as in {{"prompt": "2+2?"}}.')
    return RawRow(place, item)


def read_table(path: Path, expected: Iterable[str]) -> Iterator[RawRow]:
    """The rows of a table, as text. The header is the first line with an `expected` column."""
    csv.field_size_limit(MAX_ROW_BYTES)
    start = list(islice(read_lines(path), _HEADER_LINES))
    titles, delimiter = _find_header(start, path, set(map(normalized_name, expected)))
    rows = _table_rows(path, titles, delimiter)
    place, header = next(rows, ("", []))
    names = [name.strip() for name in header]
    width = len(_trimmed(names))
    counts = Counter(map(normalized_name, names))
    if twice := [name for name in names if name and counts[normalized_name(name)] > 1]:
        raise BadInput(f'{place}: two columns are named "{twice[0]}". Rename one.')
    for place, cells in rows:
        if len(cells) < width or len(_trimmed(cells)) > len(names):
            raise BadInput(
                f"{place}: this row has {len(cells)} cells, and the header {width}. "
                f"Add the missing cells, or put quotes around text that has {delimiter!r} in it."
            )
        if cells != header:
            yield RawRow(place, {n: cell for n, cell in zip(names, cells, strict=False) if n})


def _find_header(lines: list[str], path: Path, expected: set[str]) -> tuple[int, str]:
    """How many lines lie above the header, and the delimiter."""

    def names(number: int, delimiter: str) -> set[str]:
        cells = next(csv.reader([lines[number]], delimiter=delimiter, skipinitialspace=True), [])
        return set(map(normalized_name, cells)) - {""}

    delimiters = "\t" + _DELIMITERS if format_of(path) == ".tsv" else _DELIMITERS
    readings = {(n, mark): names(n, mark) for n in range(len(lines)) for mark in delimiters}
    # Without an expected column any line of several will do, so that the error can list them.
    likely = [key for key, found in readings.items() if found & expected] or [
        key for key, found in readings.items() if len(found) > 1
    ]
    return min(likely, key=lambda key: (key[0], -len(readings[key])), default=(0, delimiters[0]))


def _table_rows(path: Path, skipped: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    lines = (f"{line}\n" for line in islice(read_lines(path), skipped, None))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            if _trimmed(cells):
                yield f"{path}:{line}", cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise BadInput(
            f"{path}:{line}: this row is broken ({error}). "
            'Close each quote, and double a quote inside quotes: "a ""b"" c".'
        ) from None


def _trimmed(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]
