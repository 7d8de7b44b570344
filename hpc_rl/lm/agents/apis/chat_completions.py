"""The JSON of OpenAI's /v1/chat/completions, to and from our messages."""

import json
import time
import uuid
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from hpc_rl.lm.agents.apis.request import (
    ChatRequest,
    Choice,
    Json,
    TokenCount,
    arguments_in,
    read_body,
)
from hpc_rl.lm.agents.parsers import ToolCall
from hpc_rl.lm.agents.tool_support import call_as_dict
from hpc_rl.lm.model.chat_template import Message

# Fields that would change sampling in a way that the trainer can't follow, or ask for output that
# we don't give. Each is listed with its harmless values.
_UNSUPPORTED: dict[str, list[Any]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "logprobs": [False],
    "functions": [[]],
    "modalities": [["text"]],
    "response_format": [{"type": "text"}],
    **{name: [] for name in ("audio", "web_search_options")},
    # What vLLM and SGLang add to the API.
    "add_generation_prompt": [True],
    "repetition_penalty": [1],
    "skip_special_tokens": [True],
    **{name: [False] for name in ("continue_final_message", "echo", "ignore_eos")},
    **{name: [False] for name in ("include_stop_str_in_output", "no_stop_trim", "use_beam_search")},
    **{name: [[]] for name in ("allowed_token_ids", "bad_words", "documents", "stop_token_ids")},
    **{name: [0] for name in ("min_tokens", "min_new_tokens")},
    **{name: [] for name in ("chat_template", "truncate_prompt_tokens", "stop_regex")},
    **{name: [] for name in ("ebnf", "json_schema", "regex", "structured_outputs")},
    **{f"guided_{name}": [] for name in ("choice", "grammar", "json", "regex")},
}


class _TextPart(Struct):
    type: Literal["text"]
    text: str


class _Function(Struct):
    name: str
    arguments: str


class _RequestToolCall(Struct):
    id: str
    function: _Function


class _RequestMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart] | None = None
    tool_calls: list[_RequestToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None


class _Signature(Struct, omit_defaults=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _ToolDefinition(Struct):
    type: Literal["function"]
    function: _Signature


class _StreamOptions(Struct):
    include_usage: bool = False


class _Body(Struct):
    messages: Annotated[list[_RequestMessage], Meta(min_length=1)]
    model: str = ""
    tools: list[_ToolDefinition] | None = None
    tool_choice: Literal["auto", "none", "required"] | _ToolDefinition | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


class ChatExchange:
    """An `Exchange`."""

    def __init__(self, data: bytes) -> None:
        body = read_body(data, _Body, _UNSUPPORTED)
        choice = body.tool_choice or "auto"
        effort = {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
        stop = [body.stop] if isinstance(body.stop, str) else body.stop or []
        self.request = ChatRequest(
            model=body.model,
            messages=list(map(_message_of, body.messages)),
            tools=msgspec.to_builtins(body.tools or []),
            tool_choice=choice if isinstance(choice, str) else "required",
            tool_name=None if isinstance(choice, str) else choice.function.name,
            parallel_calls=body.parallel_tool_calls is not False,
            template_options=effort | (body.chat_template_kwargs or {}),
            max_tokens=body.max_completion_tokens or body.max_tokens,
            choices=body.n or 1,
            stop=[each for each in stop if each],
            stream=bool(body.stream),
        )
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._begun: set[int] = set()
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": body.model,
        }

    def whole(self, choices: list[Choice]) -> dict[str, Any]:
        listed = [
            {
                "index": index,
                "message": _in_openai_form(each.message),
                "finish_reason": each.finish_reason,
            }
            for index, each in enumerate(choices)
        ]
        return {**self._head, "object": "chat.completion", "choices": listed, **_totals(choices)}

    def text_events(self, index: int, text: str) -> list[Json]:
        return [self._chunk(index, {"content": text}, None)]

    def last_events(self, choices: list[Choice]) -> list[Json | str]:
        chunks = [self._last_chunk(index, choice) for index, choice in enumerate(choices)]
        usage = {**self._head, "object": "chat.completion.chunk", "choices": [], **_totals(choices)}
        return [*chunks, *[usage] * self._streams_usage, "[DONE]"]

    def _last_chunk(self, index: int, choice: Choice) -> dict[str, Any]:
        """The closing chunk, which has the whole message if none of it has been sent."""
        delta = {} if index in self._begun else _in_openai_form(choice.message)
        for at, call in enumerate(delta.get("tool_calls", [])):
            call["index"] = at
        return self._chunk(index, delta, choice.finish_reason) | _fingerprint([choice])

    def _chunk(self, index: int, delta: Message, finish_reason: str | None) -> dict[str, Any]:
        if index not in self._begun:
            self._begun.add(index)
            delta = {"role": "assistant", **delta}
        choice = {"index": index, "delta": delta, "finish_reason": finish_reason}
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice]}


def _message_of(given: _RequestMessage) -> Message:
    content = given.content or ""
    message: Message = {
        "role": "system" if given.role == "developer" else given.role,
        "content": content if isinstance(content, str) else "".join(part.text for part in content),
    }
    if given.tool_call_id:
        message["tool_call_id"] = given.tool_call_id
    if given.reasoning_content:
        message["reasoning_content"] = given.reasoning_content
    for call in given.tool_calls or []:
        arguments = arguments_in(call.function.arguments)
        listed = call_as_dict(ToolCall(call.function.name, arguments), call.id)
        message.setdefault("tool_calls", []).append(listed)
    return message


def _in_openai_form(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [
        call
        | {"function": {**call["function"], "arguments": json.dumps(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return message | {"content": message["content"] or None, "tool_calls": calls}


def _totals(choices: list[Choice]) -> dict[str, Any]:
    read, written = choices[0].prompt_tokens, sum(each.completion_tokens for each in choices)
    usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    return {"usage": usage, **_fingerprint(choices)}


def _fingerprint(choices: list[Choice]) -> dict[str, str]:
    return {"system_fingerprint": f"version-{min(each.version for each in choices)}"}
