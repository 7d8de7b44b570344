"""The records of a data set, one at a time, each with the place that an error should name."""

import csv
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from hpc_rl.errors import BadInput
from hpc_rl.spec.text import open_text, undecodable

_DELIMITERS = ",;\t|"
# How far down a table's header may lie, under titles and notes.
_HEADER_LINES = 30


class Record(NamedTuple):
    place: str
    columns: dict[str, Any]


def folded(column: str) -> str:
    """Column names that fold alike are the same column."""
    return column.strip().casefold()


def read_records(
    source: str, *, expected: Iterable[str] = (), config: str | None = None, split: str = "train"
) -> Iterator[Record]:
    """`source` is a file, a data set's folder or a hub name.

    A table's header is the first line that has one of the `expected` columns.
    """
    path = Path(source)
    if not path.is_absolute() or path.is_dir():
        yield from _read_dataset(source, config, split)
        return
    try:
        match path.suffix.lower():
            case ".jsonl" | ".ndjson" | ".json":
                yield from _read_json(path)
            case ".csv" | ".tsv" | ".txt":
                yield from _read_table(path, {folded(name) for name in expected})
            case ".parquet":
                yield from _read_parquet(path)
            case _:
                raise BadInput(
                    f"{path} is in no format that hpc-rl reads. "
                    "Save it, uncompressed, as .jsonl, .json, .csv, .tsv or .parquet."
                )
    except UnicodeError:
        raise BadInput(undecodable(path)) from None
    except OSError as error:
        raise BadInput(f"Can't read {path}: {error.strerror or error}.") from None


def _read_json(path: Path) -> Iterator[Record]:
    """By what the file holds, since .json and .jsonl are often confused."""
    with open_text(path) as file:
        start = list(islice(filter(str.strip, file), 2))
    if not start:
        return
    first = start[0].strip()
    one_object_a_line = first.startswith("{") and first.endswith("}") and len(start) > 1
    if one_object_a_line or (path.suffix.lower() != ".json" and not first.startswith("[")):
        yield from _read_json_lines(path)
    else:
        yield from _read_json_document(path)


def _read_json_lines(path: Path) -> Iterator[Record]:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            # Files that were joined keep their byte-order marks in the middle.
            if text := line.lstrip("\ufeff").strip():
                yield _record(f"{path}:{number}", _parse_json(text, path, number))


def _read_json_document(path: Path) -> Iterator[Record]:
    with open_text(path) as file:
        document = _parse_json(file.read(), path, 1)
    if isinstance(document, dict):
        lists = [value for value in document.values() if value and isinstance(value, list)]
        wraps_rows = len(lists) == 1 and all(_is_row(item) for item in lists[0])
        document = lists[0] if wraps_rows else [document]
    for number, item in enumerate(document if isinstance(document, list) else [document], 1):
        yield _record(f"{path}, item {number}", item)


def _is_row(item: Any) -> bool:
    return isinstance(item, dict) and "role" not in item


class _Twice(Exception):
    """A key that an object has more than once."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise _Twice(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return found


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object)


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except _Twice as error:
        place = path if "\n" in text.strip() else f"{path}:{first_line}"
        raise BadInput(f'{place}: an object has the key "{error}" twice. Keep one.') from None
    except json.JSONDecodeError as error:
        line, problem = first_line + error.lineno - 1, f"{error.msg}, column {error.colno}"
    except (RecursionError, ValueError):
        line, problem = first_line, "nested too deeply, or a number too long"
    raise BadInput(f"{path}:{line}: this is not valid JSON ({problem}). Mend or remove the line.")


def _record(place: str, item: Any) -> Record:
    if not isinstance(item, dict):
        raise BadInput(f'{place}: a row must be an object, as in {{"prompt": "2+2?"}}.')
    return Record(place, item)


def _read_table(path: Path, expected: set[str]) -> Iterator[Record]:
    csv.field_size_limit(2**31 - 1)
    with open_text(path) as file:
        titles, delimiter = _find_header(list(islice(file, _HEADER_LINES)), path, expected)
    rows = _table_rows(path, titles, delimiter)
    place, header = next(rows, ("", []))
    names = [name.strip() for name in header]
    width = len(_trimmed(names))
    counts = Counter(map(folded, names))
    if twice := [name for name in names if name and counts[folded(name)] > 1]:
        raise BadInput(f'{place}: two columns are named "{twice[0]}". Rename one.')
    cells = header
    for place, cells in rows:
        if len(cells) < width or len(_trimmed(cells)) > len(names):
            raise BadInput(
                f"{place}: this row has {len(cells)} cells, and the header {width}. "
                f"Fill it up, or put quotes around text that has {delimiter!r} in it."
            )
        if cells != header:
            yield Record(place, {n: cell for n, cell in zip(names, cells, strict=False) if n})
    if cells is not header and folded(cells[0]) in ("total", "totals", "grand total"):
        raise BadInput(f"{place}: the last row looks like a total. Remove it, or move it up.")


def _find_header(lines: list[str], path: Path, expected: set[str]) -> tuple[int, str]:
    """How many lines lie above the header, and the delimiter."""

    def names(number: int, delimiter: str) -> set[str]:
        cells = next(csv.reader([lines[number]], delimiter=delimiter, skipinitialspace=True), [])
        return set(map(folded, cells)) - {""}

    delimiters = "\t" + _DELIMITERS if path.suffix.lower() == ".tsv" else _DELIMITERS
    readings = {(n, mark): names(n, mark) for n in range(len(lines)) for mark in delimiters}
    # Without an expected column any line of several will do, so that the error can list them.
    likely = [key for key, found in readings.items() if found & expected] or [
        key for key, found in readings.items() if len(found) > 1
    ]
    return min(likely, key=lambda key: (key[0], -len(readings[key])), default=(0, delimiters[0]))


def _table_rows(path: Path, skipped: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    with open_text(path) as file:
        lines = islice(file, skipped, None)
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


def _read_parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield Record(f"{path}, row {number}", row)
    except pyarrow.ArrowException as error:
        raise BadInput(f"{path} is not a whole Parquet file: {error}") from None


def _read_dataset(source: str, config: str | None, split: str) -> Iterator[Record]:
    import datasets

    marks = (Path(source, name) for name in ("state.json", "dataset_dict.json"))
    try:
        if Path(source).is_absolute() and any(mark.is_file() for mark in marks):
            dataset = datasets.load_from_disk(source)
        else:
            dataset = datasets.load_dataset(source, config, split=split)
    except Exception as error:  # The library has dozens of kinds, and all are about the source.
        raise BadInput(
            f"Can't load the data set {source}: {error.__cause__ or error}\n"
            "Name a file or a data set on the hub; data.config, data.train_split and "
            "data.eval_split choose its parts."
        ) from None
    if isinstance(dataset, datasets.DatasetDict):
        if split not in dataset:
            raise BadInput(
                f'{source} has no split "{split}". '
                f"Set data.train_split or data.eval_split to one of {', '.join(dataset)}."
            )
        dataset = dataset[split]
    for number, row in enumerate(dataset, 1):
        yield Record(f"{source}, row {number} of {split}", row)
