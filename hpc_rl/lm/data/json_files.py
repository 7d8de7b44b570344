"""The rows of a file of JSON or JSON Lines."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from hpc_rl.errors import BadInput
from hpc_rl.lm.data.columns import ABSENT, Record, value_at
from hpc_rl.lm.data.text_files import format_of, read_lines, read_text

# A document is held in memory whole, at several times its size.
_MAX_DOCUMENT = 2**30


def read_json(path: Path, prompt_keys: Sequence[str]) -> Iterator[Record]:
    """By what the file holds, since .json and .jsonl are often confused."""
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


def _read_json_lines(path: Path) -> Iterator[Record]:
    name = str(path)
    for number, line in enumerate(read_lines(path), 1):
        # Files that were joined keep their byte-order marks in the middle.
        if text := line.lstrip("\ufeff").strip():
            yield _record(f"{name}:{number}", _parse(text, name, number))


def _read_document(path: Path, prompt_keys: Sequence[str]) -> Iterator[Record]:
    pieces, size = [], 0
    for piece in read_text(path):
        pieces.append(piece)
        if (size := size + len(piece)) > _MAX_DOCUMENT:
            raise BadInput(f"{path} is one JSON document of over 1 GB. Save it as JSON Lines.")
    document = _parse("".join(pieces), str(path), 1)
    if isinstance(document, dict):
        document = _rows_in(document, prompt_keys, path)
    for number, item in enumerate(document if isinstance(document, list) else [document], 1):
        yield _record(f"{path}, item {number}", item)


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


class _Twice(Exception):
    """A key that an object has more than once."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise _Twice(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return found


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_object)


def _parse(text: str, file: str, first_line: int) -> Any:
    try:
        return _DECODER.decode(text)
    except _Twice as error:
        place = file if "\n" in text.strip() else f"{file}:{first_line}"
        raise BadInput(f'{place}: an object has the key "{error}" twice. Keep one.') from None
    except json.JSONDecodeError as error:
        line, problem = first_line + error.lineno - 1, f"{error.msg}, column {error.colno}"
    except (RecursionError, ValueError):
        line, problem = first_line, "nested too deeply, or a number too long"
    raise BadInput(f"{file}:{line}: this is not valid JSON ({problem}). Fix or remove the line.")


def _record(place: str, item: Any) -> Record:
    if not isinstance(item, dict):
        raise BadInput(f'{place}: a row must be an object, as in {{"prompt": "2+2?"}}.')
    return Record(place, item)
