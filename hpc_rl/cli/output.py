"""Printing. Results go to standard output, progress to standard error."""

import re
import sys
from collections.abc import Container
from typing import Any

import msgspec

from hpc_rl.monitor.formatting import number, one_line, printable, shortened

# JSON lets these through, and some terminals obey them.
_RAW_CONTROLS = re.compile(r"[\x7f-\x9f]")
_TEXT_FIELDS = ("prompt", "response", "messages", "only_reasoning")
_DETAILS = ("label", "reward_parts", "turn_rewards", "reward_notes", "metadata", "reason")
_DETAIL_CHARACTERS = 1000


def result(text: object) -> None:
    print(printable(text), flush=True)


def result_json(value: object) -> None:
    text = msgspec.json.encode(value).decode()
    text = _RAW_CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
    sys.stdout.buffer.write(text.encode() + b"\n")


def aligned(rows: list[list[str]], numbers: Container[int] = ()) -> list[str]:
    """One line a row, however wide. The columns in `numbers` are aligned to the right."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.rjust(widths[n]) if n in numbers else cell.ljust(widths[n])
            for n, cell in enumerate(row)
        ).rstrip()
        for row in cells
    ]


def result_rollout(rollout: dict[str, Any]) -> None:
    """A line of its numbers, then its text, then what else bears on its score."""
    from hpc_rl.monitor.samples.turns import as_text, parts_of

    fields = {k: v for k, v in rollout.items() if k not in _TEXT_FIELDS and v not in (None, {})}
    heading = (f"{name} {number(value)}" for name, value in fields.items() if name not in _DETAILS)
    result(one_line("  ".join(heading)))
    parts = [(part.title, part.text) for part in parts_of(rollout)]
    parts += [
        (n, shortened(as_text(fields[n]), _DETAIL_CHARACTERS)) for n in _DETAILS if n in fields
    ]
    for name, text in parts:
        result(f"  {one_line(name)}: " + text.replace("\n", "\n    "))


def note(text: object) -> None:
    print(printable(text), file=sys.stderr, flush=True)
