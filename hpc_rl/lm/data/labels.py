"""For supervised training: a row's label as the tokens that follow its prompt."""

import json
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from hpc_rl.errors import BadInput
from hpc_rl.lm.agents.chat_format import ChatFormat
from hpc_rl.lm.data.prompts import PromptRenderer, checked_messages
from hpc_rl.lm.data.rows import Row
from hpc_rl.lm.model.chat_template import Tools
from hpc_rl.spec.sections.data import DataSettings


def with_replies_as_label(row: Row) -> Row:
    """A whole chat with no label is trained on its assistant's messages."""
    if row.label is not None or not isinstance(row.prompt, list):
        return row
    roles = [message["role"] for message in checked_messages(row.prompt)]
    if "assistant" not in roles[1:]:
        return row
    first = roles.index("assistant", 1)
    return replace(row, prompt=row.prompt[:first], label=row.prompt[first:])


class LabelEncoder:
    """Gives a row the tokens that a rollout would have, had the model written the label."""

    def __init__(self, data: DataSettings, renderer: PromptRenderer) -> None:
        self._is_chat = data.chat
        self._renderer = renderer
        self._chat = ChatFormat(renderer.template, None)
        self._end = renderer.template.vocabulary.tokenizer.eos_token_id

    def with_response(self, row: Row, columns: Mapping[str, Any]) -> Row:
        """Raises BadInput."""
        label = row.label
        if isinstance(label, str | int | float):
            label = [{"role": "assistant", "content": str(label)}]
        try:
            replies = checked_messages([label] if isinstance(label, dict) else label)
        except BadInput as error:
            raise BadInput(str(error).replace("The prompt", "The label")) from None
        if replies[0]["role"] != "assistant":
            raise BadInput("The label's messages must begin with the assistant's.")
        if not self._is_chat:
            if len(replies) > 1:
                raise BadInput("The label is a list of chat messages. Remove data.chat: false.")
            tokens = self._renderer.template.encode(replies[0]["content"])
            tokens += [] if self._end is None else [self._end]
            return replace(row, response=tokens, loss_mask=[1] * len(tokens))
        messages, tools = (
            self._renderer.messages(row.prompt, columns),
            _tools_in(columns.get("tools")),
        )
        if messages[-1]["role"] == "assistant":
            raise BadInput("The prompt ends with an assistant message. Make it part of the label.")
        opening = self._chat.opening(messages, tools) if tools else []
        tokens, mask = list[int](), list[int]()
        while replies[-1]["role"] != "assistant":
            replies.pop()
        for is_reply, run in groupby(replies, lambda message: message["role"] == "assistant"):
            new = list(run)
            if is_reply and len(new) > 1:
                raise BadInput("Two assistant messages follow each other. Join them.")
            if is_reply:
                added = self._chat.reply_tokens(messages, new[0], tools)
            else:
                added = self._chat.continuation(messages, new, tools, tokens[-1])
            messages, tokens, mask = (
                messages + new,
                tokens + added,
                mask + [int(is_reply)] * len(added),
            )
        return replace(row, tokens=opening, response=tokens, loss_mask=mask)


def _tools_in(column: Any) -> Tools:
    """Data sets hold them as a list or as its JSON, and with or without OpenAI's wrapping."""
    try:
        listed = (
            json.loads(column) if isinstance(column, str) and column.strip() else column
        ) or []
        functions = [tool.get("function", tool) for tool in listed]
        if all(isinstance(each["name"], str) for each in functions):
            return [{"type": "function", "function": each} for each in functions]
    except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
        pass
    raise BadInput('The column tools must be a list such as [{"name": …, "parameters": {…}}].')
