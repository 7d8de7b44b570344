"""The JSON of OpenAI's /v1/responses, to and from our messages."""

import itertools
import json
import time
import uuid
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct, to_builtins

from hpc_rl.lm.agents.apis.request import (
    ApiError,
    ChatRequest,
    Choice,
    Json,
    TokenCount,
    arguments_in,
    function_tool,
    read_body,
)
from hpc_rl.lm.agents.parsers import ToolCall
from hpc_rl.lm.agents.tool_support import call_as_dict
from hpc_rl.lm.model.chat_template import Message

_UNSUPPORTED: dict[str, list[Any]] = {
    "background": [False],
    "conversation": [],
    "prompt": [],
    "text.format.type": ["text"],
    "top_logprobs": [0],
    "truncation": ["disabled"],
}


class _Part(Struct):
    type: Literal["input_text", "output_text", "reasoning_text"]
    text: str


class _Item(Struct):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[_Part] | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: str | list[_Part] = ""


class _FunctionTool(Struct):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None


class _ResponsesBody(Struct):
    input: str | list[_Item]
    model: str = ""
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[_FunctionTool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _FunctionTool | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: TokenCount | None = None
    stream: bool | None = None


class ResponsesExchange:
    """An `Exchange`. `earlier` has the rollout's chats by response id, and gets this one's."""

    def __init__(self, data: bytes, earlier: dict[str, list[Message]]) -> None:
        body = self._body = read_body(data, _ResponsesBody, _UNSUPPORTED)
        if (previous := body.previous_response_id) and previous not in earlier:
            raise ApiError(f"This rollout has no response {previous}.", 404)
        items = [_Item(content=body.input)] if isinstance(body.input, str) else body.input
        self._earlier, self._chat = (
            earlier,
            [*earlier.get(previous or "", []), *_messages_of(items)],
        )
        if not self._chat:
            raise ApiError("input is empty. Give a text, or a list of messages.")
        system = [{"role": "system", "content": body.instructions}] if body.instructions else []
        choice = body.tool_choice or "auto"
        self.request = ChatRequest(
            model=body.model,
            messages=system + self._chat,
            tools=[function_tool(t.name, t.description, t.parameters) for t in body.tools or []],
            tool_choice=choice if isinstance(choice, str) else "required",
            tool_name=None if isinstance(choice, str) else choice.name,
            parallel_calls=body.parallel_tool_calls is not False,
            max_tokens=body.max_output_tokens,
            stream=bool(body.stream),
        )
        self._id = uuid.uuid4().hex
        self._numbers = itertools.count()
        self._has_sent_text = False

    def whole(self, choices: list[Choice]) -> Json:
        [choice] = choices
        self._earlier[f"resp_{self._id}"] = [*self._chat, choice.message]
        is_cut = choice.finish_reason == "length"
        usage = {
            "input_tokens": choice.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": choice.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": choice.prompt_tokens + choice.completion_tokens,
        }
        # A reply that was cut off is scored as it stands. The Agents SDK would raise for one
        # whose status is "incomplete", and a retry would favour short replies.
        return self._response("completed", list(self._items(choice.message))) | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": usage,
        }

    def text_events(self, index: int, text: str) -> list[Json]:
        events = []
        if not self._has_sent_text:
            self._has_sent_text = True
            events = [self._created(), *self._opening(0, self._text_item(""))]
        return [*events, self._text_event("delta", 0, delta=text)]

    def last_events(self, choices: list[Choice]) -> list[Json | str]:
        response = self.whole(choices)
        events: list[Json | str] = [] if self._has_sent_text else [self._created()]
        for at, item in enumerate(response["output"]):
            events += [] if self._has_sent_text else self._opening(at, item)
            events += self._closing(at, item)
        return [*events, self._event("completed", response=response)]

    def _items(self, message: Message) -> Iterator[Json]:
        if reasoning := message.get("reasoning_content"):
            content = [{"type": "reasoning_text", "text": reasoning}]
            yield {"type": "reasoning", "id": f"rs_{self._id}", "summary": [], "content": content}
        if message["content"] or "tool_calls" not in message:
            yield self._text_item(message["content"])
        for call in message.get("tool_calls", []):
            yield {
                "type": "function_call",
                "id": f"fc_{call['id']}",
                "status": "completed",
                "call_id": call["id"],
                "name": call["function"]["name"],
                "arguments": json.dumps(call["function"]["arguments"]),
            }

    def _text_item(self, text: str) -> Json:
        part = {"type": "output_text", "text": text, "annotations": []}
        head = {"type": "message", "id": f"msg_{self._id}", "status": "completed"}
        return head | {"role": "assistant", "content": [part]}

    def _opening(self, at: int, item: Json) -> Iterator[Json]:
        emptied: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        yield self._event("output_item.added", output_index=at, item=item | emptied)
        if item["type"] == "message":
            part = self._text_item("")["content"][0]
            yield self._event("content_part.added", **self._part_at(at), part=part)

    def _closing(self, at: int, item: Json) -> Iterator[Json]:
        if item["type"] == "message":
            [part] = item["content"]
            if not self._has_sent_text:
                yield self._text_event("delta", at, delta=part["text"])
            yield self._text_event("done", at, text=part["text"])
            yield self._event("content_part.done", **self._part_at(at), part=part)
        elif item["type"] == "function_call":
            place, text = {"output_index": at, "item_id": item["id"]}, item["arguments"]
            yield self._event("function_call_arguments.delta", **place, delta=text)
            yield self._event("function_call_arguments.done", **place, arguments=text)
        yield self._event("output_item.done", output_index=at, item=item)

    def _created(self) -> Json:
        return self._event("created", response=self._response("in_progress", []))

    def _text_event(self, kind: str, at: int, **fields: Any) -> Json:
        return self._event(f"output_text.{kind}", **self._part_at(at), logprobs=[], **fields)

    def _part_at(self, at: int) -> Json:
        return {"output_index": at, "item_id": f"msg_{self._id}", "content_index": 0}

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str, output: list[Json]) -> Json:
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.request.model,
            "status": status,
            "output": output,
            "tools": to_builtins(self._body.tools or []),
            "tool_choice": to_builtins(self._body.tool_choice or "auto"),
            "parallel_tool_calls": self.request.parallel_calls,
        }


def _messages_of(items: list[_Item]) -> list[Message]:
    """One reply's reasoning, text and calls come as several items."""
    messages: list[Message] = []
    for item in items:
        text = _text_in(item.content or "")
        if item.type == "function_call_output":
            result = _text_in(item.output)
            messages.append({"role": "tool", "content": result, "tool_call_id": item.call_id})
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role.replace("developer", "system"), "content": text})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            reply = messages[-1]
            if item.type == "function_call":
                call = ToolCall(item.name, arguments_in(item.arguments))
                reply.setdefault("tool_calls", []).append(call_as_dict(call, item.call_id))
            elif text:
                key = "reasoning_content" if item.type == "reasoning" else "content"
                reply[key] = reply.get(key, "") + text
    return messages


def _text_in(content: str | list[_Part]) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)
