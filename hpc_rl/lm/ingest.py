"""A data set into rows: columns found, prompts rendered, lengths checked."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from msgspec.structs import replace

from hpc_rl.errors import BadInput
from hpc_rl.lm.datasets import Record, folded, read_records
from hpc_rl.lm.prompts import Prompter, fill, template_fields
from hpc_rl.lm.rewards.answers import expected_number
from hpc_rl.lm.rows import Row
from hpc_rl.spec.data import Data
from hpc_rl.spec.suggest import did_you_mean

# The engines keep a few tokens of the context to themselves, and a response needs one.
_LEAST_ROOM = 8
_BATCH = 512


@dataclass
class Tally:
    kept: int = 0
    skipped: int = 0
    longest: int = 0


@dataclass(frozen=True, kw_only=True)
class Ingester:
    data: Data
    prompter: Prompter
    context_length: int | None
    needs_answers: bool
    needs_numbers: bool = False
    name: str = ""

    def read(self, source: str, split: str, tally: Tally) -> Iterator[Row]:
        data = self.data
        expected = [data.prompt_key, data.answer_key, *template_fields(data.template)]
        records = read_records(source, expected=expected, config=data.config, split=split)
        yield from self._fitting(self._rows(records), tally)
        if tally.skipped and not tally.kept:
            raise BadInput(f"{source}: every prompt is longer than {self._limit[1]}.")
        if not tally.kept:
            raise BadInput(f"{source} has no rows. Add some, or name another data set.")

    @property
    def _limit(self) -> tuple[float, str]:
        """The most tokens that a prompt may have, and why."""
        limits = [(float("inf"), "")]
        if own := self.data.max_prompt_tokens:
            limits.append((own, f"data.max_prompt_tokens, {own}"))
        if context := self.context_length:
            most = context - _LEAST_ROOM
            limits.append((most, f"the {most} that leave room in the model's context of {context}"))
        return min(limits)

    def _fitting(self, rows: Iterable[tuple[str, Row]], tally: Tally) -> Iterator[Row]:
        limit, reason = self._limit
        for place, row in rows:
            if len(row.tokens) <= limit:
                tally.longest = max(tally.longest, len(row.tokens))
                tally.kept += 1
                yield row
            elif self.data.overlong == "skip":
                tally.skipped += 1
            else:
                raise BadInput(
                    f"{place}: this prompt is too long: {len(row.tokens)} tokens, more than "
                    f"{reason}. Shorten it, or set data.overlong: skip."
                )

    def _rows(self, records: Iterator[Record]) -> Iterator[tuple[str, Row]]:
        while batch := [self._rendered(record) for record in islice(records, _BATCH)]:
            encoded = self.prompter.encode([text for _, _, text in batch])
            for (place, row, _), tokens in zip(batch, encoded, strict=True):
                yield place, replace(row, tokens=tokens, dataset=self.name)

    def _rendered(self, record: Record) -> tuple[str, Row, str]:
        try:
            columns = storable(record.columns)
            row = row_of(columns, self.data, self.needs_answers)
            if self.needs_numbers:
                _check_number(row.label)
            if self.name:
                row.metadata.setdefault("dataset", self.name)
            return record.place, row, self.prompter.render(row.prompt, columns)
        except BadInput as error:
            raise BadInput(f"{record.place}: {error}") from None


def row_of(columns: Mapping[str, Any], data: Data, needs_answers: bool = False) -> Row:
    """With no tokens yet."""
    prompt_column = _column(columns, data.prompt_key)
    answer_column = _column(columns, data.answer_key)
    if prompt_column is not None:
        prompt = columns[prompt_column]
    elif data.template and data.prompt_key == "prompt" and not _asks_for_prompt(data.template):
        prompt = fill(data.template, columns)
    else:
        raise _no_column(columns, "data.prompt_key", data.prompt_key)
    if _is_empty(prompt):
        raise BadInput(f'The prompt, "{data.prompt_key}", is empty. Fill it or remove the row.')

    if answer_column is None and (needs_answers or data.answer_key != "answer"):
        raise _no_column(columns, "data.answer_key", data.answer_key)
    label = None if answer_column is None else columns[answer_column]
    if needs_answers and _is_empty(label):
        raise BadInput(f'The reward needs "{answer_column}", which is empty. Fill it in.')
    others = {k: v for k, v in columns.items() if k not in (prompt_column, answer_column)}
    return Row(prompt, label, others, tokens=[])


def _check_number(label: Any) -> None:
    try:
        expected_number(label)
    except ValueError as error:
        raise BadInput(str(error)) from None


def _column(columns: Mapping[str, Any], wanted: str) -> str | None:
    if wanted in columns:
        return wanted
    return next((name for name in columns if folded(name) == folded(wanted)), None)


def _asks_for_prompt(template: str) -> bool:
    return "prompt" in map(folded, template_fields(template))


def _no_column(columns: Mapping[str, Any], key: str, wanted: str) -> BadInput:
    return BadInput(
        f'There is no column "{wanted}".{did_you_mean(wanted, columns)} '
        f"Set {key} to one of this row's: {', '.join(columns) or 'it has none'}."
    )


def _is_empty(value: Any) -> bool:
    # NaN, which is not equal to itself, is how pandas writes an empty cell.
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def storable(value: Any, depth: int = 0) -> Any:
    """What msgpack can't hold, such as a date or a 30-digit answer, becomes its text."""
    if depth > 32:
        raise BadInput("This row is nested more than 32 deep. Flatten it.")
    match value:
        case None | bool() | float() | bytes():
            return value
        case int() if -(2**63) <= value < 2**64:
            return value
        case dict():
            return {storable(str(k)): storable(v, depth + 1) for k, v in value.items()}
        case list() | tuple():
            return [storable(item, depth + 1) for item in value]
    try:
        return str(value).encode().decode()
    except UnicodeError:
        raise BadInput("This row has half a character, such as \\ud83d. Remove it.") from None
