"""A tokenizer's control tokens: which end a turn, and which stay in a response's text."""

import json
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any, Self

from hpc_rl.lm.model.reasoning import REASONING_MARKS, ReasoningMarks


class Vocabulary:
    """A tokenizer with its model's stop tokens. It needs no torch."""

    def __init__(self, tokenizer: Any, stop_ids: frozenset[int]) -> None:
        self.tokenizer = tokenizer
        self.stop_ids = stop_ids
        added = tokenizer.added_tokens_decoder
        # By id. Some tokenizers also add runs of white space, which are ordinary text.
        self.added = {n: each.content for n, each in added.items() if len(each.content.strip()) > 1}
        self.special = {n: each.content for n, each in added.items() if each.special}
        all_marks = [marks for marks in REASONING_MARKS if self.ids_in(marks.opener)]
        self.reasoning_ids = self.ids_in("".join(mark for marks in all_marks for mark in marks))
        self.has_special_reasoning = not self.reasoning_ids.isdisjoint(self.special)
        self.stop_texts = [self.added[token] for token in stop_ids if token in self.added]
        self._hidden = (self.special.keys() - self.reasoning_ids) | stop_ids

    @classmethod
    def read(cls, folder: Path, config: Any, tokenizer: Any) -> Self:
        """The stop tokens are those of the tokenizer, config.json and generation_config.json."""
        file = folder / "generation_config.json"
        settings = [
            tokenizer.eos_token_id,
            getattr(config, "eos_token_id", None),
            json.loads(file.read_bytes()).get("eos_token_id") if file.exists() else None,
        ]
        lists = ([setting] if isinstance(setting, int) else setting or [] for setting in settings)
        return cls(tokenizer, frozenset(token for tokens in lists for token in tokens))

    def use_template(self, template: str | None) -> None:
        """Replace the model's chat template with the user's own, if there is one."""
        if template is not None:
            self.tokenizer.chat_template = template

    def ids_in(self, text: str) -> set[int]:
        """The added tokens that this text spells."""
        return {token for token, content in self.added.items() if content in text}

    def text_of(self, tokens: Sequence[int], keep: Container[int] = ()) -> str:
        """Decode without stop tokens and special tokens, but with the marks around reasoning."""
        return self.raw_text_of([n for n in tokens if n not in self._hidden or n in keep])

    def raw_text_of(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def open_reasoning(self, prompt: Sequence[int]) -> ReasoningMarks | None:
        """The marks of the reasoning that a prompt leaves open for the model, if it does."""
        start = len(prompt)
        while start and (
            prompt[start - 1] not in self.added or prompt[start - 1] in self.reasoning_ids
        ):
            start -= 1
        turn = self.raw_text_of(prompt[start:])
        for marks in REASONING_MARKS:
            before, opened, reasoning = turn.rpartition(marks.opener)
            # With no control token to mark the model's turn, the prompt may only mention the tag.
            is_models = start > 1 or not reasoning.strip() or before.rstrip(" \n").endswith(":")
            if opened and is_models and marks.closer not in reasoning:
                return marks
        return None

    def never_closes_reasoning(self, prompt: Sequence[int], response: str) -> bool:
        marks = self.open_reasoning(prompt)
        return marks is not None and marks.closer not in response
