"""The columns of a data set's rows: finding them by key, and what rewards require of them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hpc_rl.errors import BadInput

MAX_DEPTH = 32
ABSENT: Any = object()
VERL_LABEL = "reward_model.ground_truth"


class RawRow(NamedTuple):
    """A row as its file has it, and the place that an error should name."""

    place: str
    columns: dict[str, Any]


def normalized_name(column: str) -> str:
    """Names with the same normalized form are the same column."""
    return column.strip().casefold()


def column_named(columns: Mapping[str, Any], key: str) -> str | None:
    if key in columns:
        return key
    return next((name for name in columns if normalized_name(name) == normalized_name(key)), None)


def value_at(value: Any, key: str) -> Any:
    """The value of a key, in any letter case and with dots for nested fields, or ABSENT.

    A column whose own name has the dots wins, and a number indexes a list.
    """
    if isinstance(value, Mapping) and (name := column_named(value, key)) is not None:
        return value[name]
    first, _, rest = key.partition(".")
    if rest:
        return value_at(value_at(value, first), rest)
    if isinstance(value, list) and key.removeprefix("-").isdecimal():
        return value[int(key)] if -len(value) <= int(key) < len(value) else ABSENT
    return ABSENT


def scalar_keys(value: Any, key: str = "") -> Iterator[str]:
    """The dotted keys of the texts and numbers in a value."""
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from scalar_keys(inner, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        if len(value) == 1 and isinstance(value[0], str | int | float):
            yield key
    elif value is not None:
        yield key


def storable(value: Any, depth: int = 0) -> Any:
    """A copy that msgpack can hold: a date or a 30-digit answer, say, becomes its text.

    Unlike `encode_group`, it refuses what it would have to damage, since the user can fix the row.
    """
    kind = type(value)
    if (kind is str and value.isascii()) or (kind is int and -(2**63) <= value < 2**64):
        return value
    if depth > MAX_DEPTH:
        raise BadInput(f"This row is nested more than {MAX_DEPTH} deep. Flatten it.")
    if isinstance(value, dict):
        return {storable(str(key)): storable(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [storable(item, depth + 1) for item in value]
    if value is None or isinstance(value, bool | float | bytes):
        return value
    try:
        return str(value).encode().decode()
    except UnicodeError:
        raise BadInput("This row has half a character, such as \\ud83d. Remove it.") from None


@dataclass
class RowRequirements:
    """What a job's rewards need of each row, so that a bad row is refused at submission.

    It is plain data, since one process imports the user's code and another reads the rows.
    """

    # The built-in rewards' checks. Each raises ValueError for a label that it can't grade by.
    # It also gets the row's other columns.
    label_checks: list[Callable[[object, Mapping[str, Any]], object]] = field(default_factory=list)
    # For a reward in verl's form: VERL_LABEL is the default label, and rows must have a label.
    verl_label: bool = False
    answer_column: bool = False
    # The columns that rewards in TRL's form take, each with a reward that does.
    columns: dict[str, str] = field(default_factory=dict)
    # The prompt and the label are passed under each of these names.
    prompt_keys: tuple[str, ...] = ()
    answer_keys: tuple[str, ...] = ()
    # False where an environment makes the prompt.
    prompt: bool = True
    # Whether the label is what the model is trained to write.
    response: bool = False
