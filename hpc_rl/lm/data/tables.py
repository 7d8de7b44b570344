"""The rows of a CSV or TSV file. Cells stay text."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from hpc_rl.errors import BadInput
from hpc_rl.lm.data.columns import Record, folded
from hpc_rl.lm.data.text_files import format_of, read_lines
from hpc_rl.lm.rows import MAX_ROW_BYTES

_DELIMITERS = ",;\t|"
# How far down a table's header may lie, under titles and notes.
_HEADER_LINES = 30


def read_table(path: Path, expected: Iterable[str]) -> Iterator[Record]:
    """The header is the first line that has one of the `expected` columns."""
    csv.field_size_limit(MAX_ROW_BYTES)
    start = list(islice(read_lines(path), _HEADER_LINES))
    titles, delimiter = _find_header(start, path, set(map(folded, expected)))
    rows = _table_rows(path, titles, delimiter)
    place, header = next(rows, ("", []))
    names = [name.strip() for name in header]
    width = len(_trimmed(names))
    counts = Counter(map(folded, names))
    if twice := [name for name in names if name and counts[folded(name)] > 1]:
        raise BadInput(f'{place}: two columns are named "{twice[0]}". Rename one.')
    for place, cells in rows:
        if len(cells) < width or len(_trimmed(cells)) > len(names):
            raise BadInput(
                f"{place}: this row has {len(cells)} cells, and the header {width}. "
                f"Fill it up, or put quotes around text that has {delimiter!r} in it."
            )
        if cells != header:
            yield Record(place, {n: cell for n, cell in zip(names, cells, strict=False) if n})


def _find_header(lines: list[str], path: Path, expected: set[str]) -> tuple[int, str]:
    """How many lines lie above the header, and the delimiter."""

    def names(number: int, delimiter: str) -> set[str]:
        cells = next(csv.reader([lines[number]], delimiter=delimiter, skipinitialspace=True), [])
        return set(map(folded, cells)) - {""}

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
