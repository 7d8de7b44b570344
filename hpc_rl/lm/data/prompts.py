"""Turning a row's prompt into checked chat messages, text and tokens."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from hpc_rl.errors import BadInput, closest
from hpc_rl.lm.data.columns import ABSENT, value_at
from hpc_rl.lm.model.chat_template import ChatTemplate, Message
from hpc_rl.lm.model.vocabulary import Vocabulary
from hpc_rl.lm.sample import Sample
from hpc_rl.spec.sections.data import DataSettings

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
# ShareGPT's, Gemini's and OpenAI's words for them.
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
# A LaTeX command's arguments are matched only to be skipped: \boxed{answer} must not be filled in
# with the answer.
_FIELD = re.compile(r"\\boxed\s*\{+[^{}]*\}+|\\[A-Za-z]{2,}(?:\{[^{}]*\})+|\{([^{}]+)\}")
_PREFILL: dict[str, Any] = {"add_generation_prompt": False, "continue_final_message": True}


def checked_messages(given: Any) -> list[Message]:
    """Copies in the one form that chat templates take, each with its content as one text."""
    if not isinstance(given, list) or not given or not all(map(_is_message, given)):
        raise BadInput(
            "The prompt must be text, or a list of messages such as "
            '{"role": "user", "content": "2+2?"}.'
        )
    return list(map(_checked, given))


def _is_message(item: Any) -> bool:
    if not isinstance(item, dict) or not isinstance(item.get("role"), str):
        return False
    content, calls = item.get("content"), item.get("tool_calls")
    is_typed = isinstance(content, str | list | None) and isinstance(calls, list | None)
    return is_typed and (content is not None or bool(calls))


def _checked(given: Message) -> Message:
    # Parquet gives every message the keys that any has.
    message = {key: value for key, value in given.items() if value is not None}
    message["role"] = _ROLES.get(given["role"].strip().lower(), given["role"])
    content = given.get("content") or ""
    message["content"] = content if isinstance(content, str) else "".join(map(_text_of, content))
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = list(map(_checked_call, calls))
    return message


def _text_of(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") or "text" if isinstance(part, dict) else type(part).__name__
    if kind not in ("text", "input_text", "output_text") or not isinstance(part.get("text"), str):
        raise BadInput(
            f'A message has a part of type "{kind}" with no text, and hpc-rl trains on text only. '
            "Remove that part, or the row."
        )
    return str(part["text"])


def _checked_call(call: Any) -> dict[str, Any]:
    """A call with its arguments as a dict. OpenAI's form has them as JSON text."""
    try:
        function = call.get("function") or call
        arguments = function.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        named = {"name": function["name"], "arguments": dict(arguments)}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise BadInput(
            'A tool call must be like {"function": {"name": "add", "arguments": {"a": 1}}}.'
        ) from None
    return {"id": call.get("id") or "", "type": "function", "function": named}


@lru_cache
def template_fields(template: str | None) -> tuple[str, ...]:
    """Every name in braces. Only those that name a column are filled in."""
    return tuple(name for name in _FIELD.findall(template or "") if name)


def fill_template(template: str, columns: Mapping[str, Any]) -> str:
    filled = []

    def value_of(match: re.Match[str]) -> str:
        name = (match[1] or "").strip()
        if name and (value := value_at(columns, name)) is not ABSENT:
            filled.append(name)
            return "" if value is None else str(value)
        column, dot, _ = name.partition(".")
        if dot and isinstance(inner := value_at(columns, column), dict):
            raise BadInput(f"data.template has {match[0]}, but {column} has only {list(inner)}.")
        if len(name) > 3 and name.isidentifier() and (meant := closest(name.lower(), columns, 0.8)):
            raise BadInput(f"data.template has {match[0]}, which is no column. Write {{{meant}}}.")
        return match[0]

    text = _FIELD.sub(value_of, template)
    if not filled:
        fields = ", ".join(f"{{{name}}}" for name in columns)
        raise BadInput(f"data.template uses no column, so all prompts are alike. Use {fields}.")
    return text


class PromptRenderer:
    """Renders prompts as a job's `data` section says. Raises BadInput for one that it can't."""

    def __init__(self, data: DataSettings, vocabulary: Vocabulary) -> None:
        tokenizer = self._tokenizer = vocabulary.tokenizer
        options = {
            k: v for k, v in data.chat_template_kwargs.items() if k != "continue_final_message"
        }
        self.template = ChatTemplate(vocabulary, options)
        if data.chat and not self.template.source:
            raise BadInput(
                "The model has no chat template. Use an instruction-tuned model, name a template "
                "in data.chat_template, or set data.chat: false and shape the prompt with "
                "data.template."
            )
        self._data = data
        # A chat template writes the token that begins a sequence. Plain text needs it added.
        start = [tokenizer.bos_token_id]
        self._start = start if not data.chat and tokenizer.encode("a")[:1] == start else []

    def tokens(self, prompt: Any, columns: Mapping[str, Any] | None = None) -> list[int]:
        return self._with_start_token(self.template.encode(self.render(prompt, columns or {})))

    def columns_of(self, sample: Sample) -> dict[str, Any]:
        """The rest of the row that the sample was made from."""
        return {self._data.answer_key: sample.label, **sample.metadata}

    def render(self, prompt: Any, columns: Mapping[str, Any]) -> str:
        """`prompt` is text or chat messages, and `columns` the rest of its row."""
        if not self._data.chat:
            if isinstance(prompt, str | int | float):
                return self._templated(str(prompt), columns)
            checked_messages(prompt)
            raise BadInput("The prompt is a list of chat messages. Remove data.chat: false.")
        messages = self.messages(prompt, columns)
        if messages[-1]["role"] != "assistant":
            return self.template.render_prompt(messages)
        return self.template.render_prompt(messages, **_PREFILL)

    def messages(self, prompt: Any, columns: Mapping[str, Any]) -> list[Message]:
        """The prompt as a chat. It ends with an assistant message only if that is a prefill."""
        data = self._data
        if isinstance(prompt, str | int | float):
            messages = [{"role": "user", "content": self._templated(str(prompt), columns)}]
        else:
            messages = checked_messages(without_last_reply(prompt, data))
            user_messages = [message for message in messages if message["role"] == "user"]
            if user_messages and not user_messages[-1]["content"].strip():
                raise BadInput("The last user message is empty. Fill it or remove the row.")
            if data.template and not user_messages:
                raise BadInput("data.template needs a user message, and this prompt has none.")
            if data.template:
                user_messages[-1]["content"] = self._templated(
                    user_messages[-1]["content"], columns
                )
            if messages[-1]["role"] == "assistant" and not data.continues_last_reply:
                raise BadInput(
                    "The prompt ends with an assistant message, which would show the model an "
                    "answer. Set data.last_assistant_message to drop, if it is a solution, or to "
                    "continue, if the model is to go on from it as a prefill."
                )
        if data.system is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": data.system})
        return messages

    def system_messages(self, prompt: Any) -> list[Message]:
        """Those that a prompt of messages has, or else the job's."""
        given = checked_messages(prompt) if isinstance(prompt, list) else []
        own = [message for message in given if message["role"] == "system"]
        system = self._data.system
        return own or ([] if system is None else [{"role": "system", "content": system}])

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenize many texts at once, and their common prefix only once."""
        if not texts or not self._tokenizer.is_fast:
            return [self._with_start_token(self.template.encode(text)) for text in texts]
        cut, shared = self._common_prefix(texts)
        rests = self._tokenizer.backend_tokenizer.encode_batch_fast(
            [text[cut:] for text in texts], add_special_tokens=False
        )
        has_escapes = self.template.has_escapes
        return [
            self._with_start_token(
                self.template.encode(text) if has_escapes(text) else shared + rest.ids
            )
            for text, rest in zip(texts, rests, strict=True)
        ]

    def _common_prefix(self, texts: Sequence[str]) -> tuple[int, list[int]]:
        """The common prefix's length and tokens. It ends at a control token: no merge spans one."""
        # This call also turns off any truncation and padding that the tokenizer was saved with.
        whole = self._tokenizer(
            texts[0], add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ids = whole["input_ids"]
        common = len(os.path.commonprefix(list(texts)))  # noqa: RUF071  # These are no paths.
        added = self.template.vocabulary.added
        for at, (start, end) in reversed(list(enumerate(whole["offset_mapping"]))):
            if end <= common and ids[at] in added and not self.template.has_escapes(texts[0]):
                is_exact = self.template.encode(texts[0][start:]) == ids[at:]
                return (start, ids[:at]) if is_exact else (0, [])
        return 0, []

    def _with_start_token(self, tokens: list[int]) -> list[int]:
        return tokens if not self._start or tokens[:1] == self._start else self._start + tokens

    def _templated(self, text: str, columns: Mapping[str, Any]) -> str:
        if not self._data.template:
            return text
        return fill_template(
            self._data.template, {"prompt": text, **columns, self._data.prompt_key: text}
        )


def without_last_reply(prompt: Any, data: DataSettings) -> Any:
    """The prompt as given, less the closing assistant messages if the job drops them."""
    if data.last_assistant_message != "drop" or not isinstance(prompt, list):
        return prompt
    roles = [message["role"] for message in checked_messages(prompt)]
    while roles and roles[-1] == "assistant":
        roles.pop()
    return prompt[: len(roles)]
