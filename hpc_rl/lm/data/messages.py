"""Chat messages as people write them, in the one form that chat templates take."""

import json
from typing import Any

from hpc_rl.errors import BadInput
from hpc_rl.lm.chat_template import Message

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
# ShareGPT's, Gemini's and OpenAI's words for them.
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}


def checked_messages(given: Any) -> list[Message]:
    """Copies, each with its content as one text."""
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
    """OpenAI's form has the arguments as JSON text."""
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
