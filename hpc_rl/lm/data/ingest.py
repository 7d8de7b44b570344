"""Turning a data set into rows: finding its columns, rendering prompts and checking lengths."""

import math
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace

from hpc_rl.errors import BadInput, did_you_mean
from hpc_rl.lm.data.columns import (
    ABSENT,
    VERL_LABEL,
    RawRow,
    RowRequirements,
    column_named,
    normalized_name,
    scalar_keys,
    storable,
    value_at,
)
from hpc_rl.lm.data.labels import LabelEncoder, with_replies_as_label
from hpc_rl.lm.data.prompts import (
    PromptRenderer,
    fill_template,
    template_fields,
    without_last_reply,
)
from hpc_rl.lm.data.rows import Row, encode_row
from hpc_rl.lm.data.sources import read_raw_rows
from hpc_rl.spec.sections.data import DataSet, DataSettings

# The engines keep a few tokens of the context to themselves, and a response needs one.
_MIN_RESPONSE_ROOM = 8
# Tokenizing takes about 150 bytes a character, so this bounds a prompt, and a batch of them.
MAX_PROMPT_CHARACTERS = 2_000_000
_BATCH_ROWS = 512
# What data sets call their answers, the likeliest first.
_ANSWER_NAMES = ("ground_truth", "answer", "solution", "label", "target", "gold", "expected")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content)["']\s*:""")


@dataclass
class RowCounts:
    """How many of a data set's rows were kept and skipped, and its longest prompt in tokens."""

    kept: int = 0
    skipped: int = 0
    longest: int = 0


class _Rendered(NamedTuple):
    place: str
    row: Row
    text: str


class Ingester:
    """Turns one data set into encoded rows. Raises BadInput, with the file and the row."""

    def __init__(
        self,
        name: str,
        dataset: DataSet,
        renderer: PromptRenderer,
        needs: RowRequirements,
        context: int | None,
    ) -> None:
        self.row_counts = RowCounts()
        self._name = name
        self._dataset = dataset
        self._data = dataset.settings
        self._renderer = renderer
        self._needs = needs
        self._context = context or math.inf
        self._labels = LabelEncoder(self._data, renderer) if needs.response else None
        self._limit, self._limit_reason = _limit_of(self._data, context)

    def encoded_rows(self) -> Iterator[bytes]:
        # The tokenizer releases the GIL, so it works on one batch while the next is read.
        with ThreadPoolExecutor(1) as tokenizing:
            previous = None
            for batch in self._batches():
                current = batch, tokenizing.submit(self._renderer.encode, [r.text for r in batch])
                if previous:
                    yield from self._fitting(previous[0], previous[1].result())
                previous = current
            if previous:
                yield from self._fitting(previous[0], previous[1].result())
        sources = ", ".join(self._dataset.paths)
        if self.row_counts.skipped and not self.row_counts.kept:
            raise BadInput(f"{sources}: every prompt is longer than {self._limit_reason}.")
        if not self.row_counts.kept:
            raise BadInput(f"{sources} has no rows. Add some, or name another data set.")

    def _batches(self) -> Iterator[list[_Rendered]]:
        batch, size = [], 0
        for raw in self._raw_rows():
            rendered = self._rendered(raw)
            if len(rendered.text) > MAX_PROMPT_CHARACTERS:
                limit = f"the {MAX_PROMPT_CHARACTERS:,} that any prompt may have"
                self._too_long(raw.place, f"{len(rendered.text):,} characters", limit)
                continue
            batch.append(rendered)
            size += len(rendered.text)
            if len(batch) == _BATCH_ROWS or size > MAX_PROMPT_CHARACTERS // 4:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def _raw_rows(self) -> Iterator[RawRow]:
        data = self._data
        for source in self._dataset.paths:
            yield from read_raw_rows(
                source,
                prompt_keys=[data.prompt_key, *template_fields(data.template)],
                answer_key=data.answer_key,
                config=data.config,
                split=self._dataset.split,
            )

    def _rendered(self, raw: RawRow) -> _Rendered:
        try:
            columns = storable(raw.columns)
            data = self._settings_for(columns)
            if not (self._needs.prompt or _has_prompt(columns, data)):
                return _Rendered(raw.place, _row_without_prompt(columns, data, self._name), "")
            row = row_of(columns, data, self._name)
            if self._labels:
                # An evaluation may drop a chat's last reply, but here that is what is trained.
                whole = row_of(columns, replace(data, last_assistant_message="error"), self._name)
                row = with_replies_as_label(whole) if row.label is None else row
                _check_label(row, columns, data)
                row = self._labels.with_response(row, columns)
            else:
                check_needs(row, columns, data, self._needs)
            return _Rendered(raw.place, row, self._renderer.render(row.prompt, columns))
        except BadInput as error:
            raise BadInput(f"{raw.place}: {error}") from None

    def _settings_for(self, columns: Mapping[str, Any]) -> DataSettings:
        """For a reward in verl's form, verl's own column wins over our default one."""
        is_verls = self._needs.verl_label and self._data.answer_key == "answer"
        if is_verls and value_at(columns, VERL_LABEL) is not ABSENT:
            return replace(self._data, answer_key=VERL_LABEL)
        return self._data

    def _fitting(self, batch: list[_Rendered], encoded: list[list[int]]) -> Iterator[bytes]:
        for (place, row, _), tokens in zip(batch, encoded, strict=True):
            tokens = row.tokens or tokens
            if len(tokens) > self._limit:
                self._too_long(place, f"{len(tokens)} tokens", self._limit_reason)
                continue
            if (whole := len(tokens) + len(row.response)) > self._context:
                limit = f"the model's context of {self._context}"
                self._too_long(place, f"{whole} tokens with its label", limit)
                continue
            self.row_counts.longest = max(self.row_counts.longest, len(tokens))
            self.row_counts.kept += 1
            yield encode_row(replace(row, tokens=tokens), place)

    def _too_long(self, place: str, length: str, limit: str) -> None:
        if self._data.overlong == "error":
            raise BadInput(
                f"{place}: this prompt is too long: {length}, more than {limit}. "
                "Shorten it, or set data.overlong: skip."
            )
        self.row_counts.skipped += 1


def row_of(columns: Mapping[str, Any], data: DataSettings, dataset: str = "") -> Row:
    """The row that these columns make, with no tokens yet."""
    prompt, label = value_at(columns, data.prompt_key), value_at(columns, data.answer_key)
    fields = list(map(normalized_name, template_fields(data.template)))
    if prompt is ABSENT:
        if not data.template or data.prompt_key != "prompt" or "prompt" in fields:
            raise BadInput(
                f'There is no column "{data.prompt_key}".{did_you_mean(data.prompt_key, columns)} '
                f"Set data.prompt_key to one of this row's: {', '.join(columns) or 'it has none'}."
            )
        prompt = fill_template(data.template, columns)
    elif fields and {"prompt", normalized_name(data.prompt_key)}.isdisjoint(fields):
        raise BadInput(
            f'data.template leaves out the prompt, "{data.prompt_key}". Add {{prompt}} to it, or '
            "set data.prompt_key to a column that it uses."
        )
    _check_prompt(prompt, columns, data)
    if label is ABSENT and data.answer_key != "answer":
        raise _no_answer(columns, data)
    metadata = dict(columns)
    for key in (data.prompt_key, data.answer_key):
        metadata.pop(column_named(columns, key) or "", None)
    if dataset:
        metadata.setdefault("dataset", dataset)
    label = None if label is ABSENT else label
    return Row(without_last_reply(prompt, data), label, metadata, [], dataset)


def _has_prompt(columns: Mapping[str, Any], data: DataSettings) -> bool:
    is_named = data.template or data.prompt_key != "prompt"
    return bool(is_named) or value_at(columns, data.prompt_key) is not ABSENT


def _row_without_prompt(columns: Mapping[str, Any], data: DataSettings, dataset: str) -> Row:
    return replace(row_of({**columns, data.prompt_key: "-"}, data, dataset), prompt="")


def _check_prompt(prompt: Any, columns: Mapping[str, Any], data: DataSettings) -> None:
    if _is_empty(prompt):
        raise BadInput(f'The prompt, "{data.prompt_key}", is empty. Fill it or remove the row.')
    if isinstance(prompt, str) and _MESSAGES_AS_TEXT.match(prompt):
        raise BadInput(
            "The prompt is a list of messages that was saved as text, so the model would see its "
            "brackets and quotes. Save it as a list, in JSON Lines or Parquet."
        )
    if columns.get("images") and "<image>" in str(prompt):
        raise BadInput("The prompt has an image, and hpc-rl trains on text only. Remove the row.")


def check_needs(
    row: Row, columns: Mapping[str, Any], data: DataSettings, needs: RowRequirements
) -> None:
    if needs.answer_column and not _has_answer(columns, data):
        raise _no_answer(columns, data)
    if needs.label_checks:
        _check_label(row, columns, data, "The reward")
    for check in needs.label_checks:
        try:
            check(row.label, row.metadata)
        except ValueError as error:
            inner = list(scalar_keys(row.label, data.answer_key))
            fields = f" These are: {', '.join(inner)}." if isinstance(row.label, dict) else ""
            raise BadInput(f"{error}{fields}") from None
    for name, reward in needs.columns.items():
        is_passed = name in needs.prompt_keys or (
            name in needs.answer_keys and row.label is not None
        )
        if not is_passed and name not in row.metadata:
            raise BadInput(
                f'The reward {reward} takes "{name}", and there is no such column. This row has '
                f"{', '.join(columns)}. Rename one, or give it in the reward's keywords."
            )


def _check_label(
    row: Row, columns: Mapping[str, Any], data: DataSettings, reader: str = "Training"
) -> None:
    if _is_empty(row.label):
        if not _has_answer(columns, data):
            raise _no_answer(columns, data)
        raise BadInput(f'{reader} needs "{data.answer_key}", which is empty. Fill it in.')


def _has_answer(columns: Mapping[str, Any], data: DataSettings) -> bool:
    return value_at(columns, data.answer_key) is not ABSENT


def _no_answer(columns: Mapping[str, Any], data: DataSettings) -> BadInput:
    keys = [
        key
        for key in scalar_keys(columns)
        if normalized_name(key) != normalized_name(data.prompt_key)
    ]
    likely = [
        key for name in _ANSWER_NAMES for key in keys if name in normalized_name(key.split(".")[-1])
    ]
    hint = did_you_mean(data.answer_key, keys) if data.answer_key != "answer" else ""
    hint = hint or (f" Did you mean {likely[0]}?" if likely else "")
    return BadInput(
        f'There is no column "{data.answer_key}".{hint} '
        f"Set data.answer_key to one of this row's: {', '.join(keys[:30]) or 'it has none'}."
    )


def _is_empty(value: Any) -> bool:
    # NaN, which is not equal to itself, is how pandas writes an empty cell.
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def _limit_of(data: DataSettings, context: int | None) -> tuple[float, str]:
    """The most tokens that a prompt may have, and why."""
    limits = [(math.inf, "")]
    if own := data.max_prompt_tokens:
        limits.append((own, f"data.max_prompt_tokens, {own}"))
    if context:
        most = context - _MIN_RESPONSE_ROOM
        limits.append((most, f"the {most} that leave room in the model's context of {context}"))
    return min(limits)
