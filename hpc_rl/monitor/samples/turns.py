"""A sample's text in parts for people to read: messages, reasoning, tool calls and results."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import msgspec

from hpc_rl.lm.model.reasoning import split_reasoning


class TextPart(NamedTuple):
    """One stretch of a sample's text."""

    kind: Literal["input", "reasoning", "reply", "call", "result"]
    title: str
    text: str


def parts_of(rollout: Mapping[str, Any]) -> list[TextPart]:
    """A control task's rollout has none."""
    prompt, messages = rollout.get("prompt"), rollout.get("messages")
    chat = messages or (prompt if isinstance(prompt, list) else [])
    parts = [part for message in chat for part in _message_parts(message)]
    if not chat and prompt is not None:
        parts.append(TextPart("input", "prompt", as_text(prompt)))
    if not messages and "response" in rollout:
        response = rollout["response"]
        is_open = rollout.get("only_reasoning")
        reasoning, answer = (response, "") if is_open else split_reasoning(response)
        parts += _reply_parts("response", reasoning, answer, is_all=True)
    return parts


def as_text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _message_parts(message: Any) -> Iterator[TextPart]:
    """A workflow may have put anything into `messages`."""
    fields = message if isinstance(message, Mapping) else {"content": message}
    role, text = str(fields.get("role", "message")), as_text(fields.get("content") or "")
    if role == "tool":
        yield TextPart("result", f"result of {fields.get('name') or 'the tool'}", text)
    elif role != "assistant":
        yield TextPart("input", role, text)
    else:
        calls, (reasoning, answer) = fields.get("tool_calls") or [], split_reasoning(text)
        reasoning = as_text(fields.get("reasoning_content") or reasoning)
        yield from _reply_parts(role, reasoning, answer, is_all=not calls)
        for call in calls:
            function = (
                call.get("function", call) if isinstance(call, Mapping) else {"arguments": call}
            )
            yield TextPart(
                "call", f"call of {function.get('name')}", as_text(function.get("arguments"))
            )


def _reply_parts(title: str, reasoning: str, answer: str, is_all: bool) -> Iterator[TextPart]:
    """An empty answer is shown if nothing follows it, since it may explain the score."""
    if reasoning:
        yield TextPart("reasoning", "reasoning", reasoning)
    if answer or is_all:
        yield TextPart("reply", title, answer)
