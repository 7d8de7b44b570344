"""The JSON of Anthropic's /v1/messages, to and from our messages."""

import json
import uuid
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from hpc_rl.lm.agents.apis.request import (
    ApiError,
    ChatRequest,
    Choice,
    Json,
    TokenCount,
    function_tool,
    read_body,
)
from hpc_rl.lm.agents.parsers import ToolCall
from hpc_rl.lm.agents.tool_support import call_as_dict
from hpc_rl.lm.model.chat_template import Message

_UNSUPPORTED: dict[str, list[Any]] = {
    "container": [],
    "mcp_servers": [[]],
    "output_format": [],
    "output_config.format": [],
}
_TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# By a block's type: the field that a stream fills, its delta's type, and the delta's field.
_DELTAS = {
    "text": ("text", "text_delta", "text"),
    "thinking": ("thinking", "thinking_delta", "thinking"),
    "tool_use": ("input", "input_json_delta", "partial_json"),
}


class _TextBlock(Struct):
    type: Literal["text"]
    text: str


class _Block(Struct):
    type: Literal["text", "thinking", "tool_use", "tool_result"]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: str | list[_TextBlock] = ""


class _Turn(Struct):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Block]


class _ClientTool(Struct):
    name: str
    input_schema: Json
    description: str | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _MessagesBody(Struct):
    messages: Annotated[list[_Turn], Meta(min_length=1)]
    model: str = ""
    system: str | list[_TextBlock] | None = None
    tools: list[_ClientTool] | None = None
    tool_choice: _ToolChoice | None = None
    max_tokens: TokenCount | None = None
    stop_sequences: list[str] | None = None
    stream: bool | None = None


class MessagesExchange:
    """An `Exchange`."""

    def __init__(self, data: bytes) -> None:
        body = read_body(data, _MessagesBody, _UNSUPPORTED)
        if body.messages[-1].role == "assistant":
            raise ApiError("A prefilled reply is not supported in training. End with the user's.")
        system = [{"role": "system", "content": _joined(body.system)}] if body.system else []
        choice = body.tool_choice or _ToolChoice()
        self.request = ChatRequest(
            model=body.model,
            messages=[
                *system,
                *(each for turn in body.messages for each in _turn_as_messages(turn)),
            ],
            tools=[function_tool(t.name, t.description, t.input_schema) for t in body.tools or []],
            tool_choice=_TOOL_CHOICES[choice.type],
            tool_name=choice.name if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            max_tokens=body.max_tokens,
            stop=[each for each in body.stop_sequences or [] if each],
            stream=bool(body.stream),
        )
        self._id = f"msg_{uuid.uuid4().hex}"
        self._has_sent_text = False

    def whole(self, choices: list[Choice]) -> Json:
        [choice] = choices
        content = list(_blocks_of(choice.message))
        return self._empty() | _ending(choice) | {"content": content, "usage": _usage(choice)}

    def text_events(self, index: int, text: str) -> list[Json]:
        start, delta = _block_events(0, {"type": "text", "text": text})
        events = [delta] if self._has_sent_text else [self._start(), start, delta]
        self._has_sent_text = True
        return events

    def last_events(self, choices: list[Choice]) -> list[Json | str]:
        [choice] = choices
        events: list[Json | str] = [] if self._has_sent_text else [self._start()]
        for at, block in enumerate(_blocks_of(choice.message)):
            events += [] if self._has_sent_text else _block_events(at, block)
            events.append({"type": "content_block_stop", "index": at})
        ending = {"type": "message_delta", "delta": _ending(choice), "usage": _usage(choice)}
        return [*events, ending, {"type": "message_stop"}]

    def _start(self) -> Json:
        return {"type": "message_start", "message": self._empty()}

    def _empty(self) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant", "model": self.request.model}
        return head | {"content": [], "usage": {"input_tokens": 0, "output_tokens": 0}}


def _turn_as_messages(turn: _Turn) -> Iterator[Message]:
    """The results of tools come in the user's turn, before any text."""
    blocks = [_Block("text", turn.content)] if isinstance(turn.content, str) else turn.content
    for block in blocks:
        if block.type == "tool_result":
            result = _joined(block.content)
            yield {"role": "tool", "content": result, "tool_call_id": block.tool_use_id}
    calls = [call_as_dict(ToolCall(b.name, b.input), b.id) for b in blocks if b.type == "tool_use"]
    others = {"tool_calls": calls, "reasoning_content": "".join(each.thinking for each in blocks)}
    if not blocks or any(block.type != "tool_result" for block in blocks):
        text = "\n\n".join(block.text for block in blocks if block.type == "text")
        yield {"role": turn.role, "content": text} | {k: v for k, v in others.items() if v}


def _joined(content: str | list[_TextBlock]) -> str:
    return content if isinstance(content, str) else "\n\n".join(block.text for block in content)


def _blocks_of(message: Message) -> Iterator[Json]:
    if reasoning := message.get("reasoning_content"):
        yield {"type": "thinking", "thinking": reasoning, "signature": ""}
    if message["content"] or "tool_calls" not in message:
        yield {"type": "text", "text": message["content"]}
    for call in message.get("tool_calls", []):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        yield {"type": "tool_use", "id": call["id"], "name": name, "input": arguments}


def _block_events(at: int, block: Json) -> list[Json]:
    """The event that opens the block, and the one that fills it."""
    filled, kind, key = _DELTAS[block["type"]]
    value = block[filled]
    delta = {"type": kind, key: value if isinstance(value, str) else json.dumps(value)}
    empty = block | {filled: type(value)()}
    return [
        {"type": "content_block_start", "index": at, "content_block": empty},
        {"type": "content_block_delta", "index": at, "delta": delta},
    ]


def _ending(choice: Choice) -> Json:
    reason = "stop_sequence" if choice.stop_string else _STOP_REASONS[choice.finish_reason]
    return {"stop_reason": reason, "stop_sequence": choice.stop_string}


def _usage(choice: Choice) -> Json:
    return {"input_tokens": choice.prompt_tokens, "output_tokens": choice.completion_tokens}
