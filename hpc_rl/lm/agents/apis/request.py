"""What all the APIs have in common: a checked request, its replies, and errors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, Protocol, TypeVar

import msgspec
from msgspec import Meta

from hpc_rl.lm.model.chat_template import Message, Tools

T = TypeVar("T")
Json = dict[str, Any]
TokenCount = Annotated[int, Meta(ge=1)]


class ApiError(Exception):
    """An error for the agent, in a form that OpenAI's and Anthropic's clients both read."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        error = {"message": message, "type": kind, "param": None, "code": code}
        self.body = {"type": "error", "error": error}


@dataclass(frozen=True, kw_only=True)
class ChatRequest:
    """The job decides how to sample, so `temperature` and the like are not here."""

    model: str
    messages: list[Message]
    tools: Tools
    # "auto", "none" or "required".
    tool_choice: str = "auto"
    # The one tool that is required, if any.
    tool_name: str | None = None
    parallel_calls: bool = True
    template_options: dict[str, Any] = field(default_factory=dict)
    max_tokens: int | None = None
    choices: int = 1
    stop: list[str] = field(default_factory=list)
    stream: bool = False

    def __post_init__(self) -> None:
        if self.tool_choice == "required" and not self.required_tools:
            raise ApiError(
                f"tool_choice asks for {self.tool_name or 'a tool'}, which is not in tools."
            )

    @property
    def max_calls(self) -> int | None:
        """The most calls that a reply may make. None is any number."""
        if self.tool_choice == "none":
            return 0
        return None if self.parallel_calls and not self.tool_name else 1

    @property
    def required_tools(self) -> list[str]:
        """The tools of which the reply must call one. Empty if it need not."""
        names = (tool["function"]["name"] for tool in self.tools if self.tool_choice == "required")
        return [name for name in names if self.tool_name in (None, name)]


class Choice(NamedTuple):
    """One generated reply to a request."""

    message: Message
    # "stop", "length" or "tool_calls".
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    version: int
    # The request's stop string that ended it.
    stop_string: str | None = None


class Exchange(Protocol):
    """One request in one API's JSON, and the answer to it, whole or as the events of a stream."""

    request: ChatRequest

    def whole(self, choices: list[Choice]) -> Json: ...

    def text_events(self, index: int, text: str) -> list[Json]:
        """For the next piece of a choice's text."""

    def last_events(self, choices: list[Choice]) -> list[Json | str]:
        """They hold whatever `text_events` has not been given."""


def read_body(data: bytes, shape: type[T], unsupported: Mapping[str, list[Any]]) -> T:
    """`unsupported` has the harmless values of each field that we can't honour, by dotted name."""
    try:
        raw = msgspec.json.decode(data, type=Json)
        for name, harmless in unsupported.items():
            value: Any = raw
            for part in name.split("."):
                value = value.get(part) if isinstance(value, dict) else None
            if value not in [None, *harmless]:
                raise ApiError(f"{name}={value!r} is not supported in training. Leave it out.")
        return msgspec.convert(raw, shape)
    except msgspec.DecodeError as error:
        raise not_a_request(error) from None


def not_a_request(error: Exception) -> ApiError:
    return ApiError(f"This is not a chat request with text messages: {error}")


def arguments_in(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text or "{}", type=Json)
    except msgspec.DecodeError as error:
        raise not_a_request(error) from None


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    """A tool in the form that chat templates take."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}
