"""What a chat template does with tools, found out by rendering an example."""

import re
from contextlib import suppress
from functools import cached_property
from typing import Any

from hpc_rl.errors import BadInput
from hpc_rl.lm.agents.parsers import PARSERS, ToolCall, ToolParser, as_text, resolve_parser
from hpc_rl.lm.model.chat_template import MARK, ChatTemplate, Message
from hpc_rl.lm.model.reasoning import REASONING_MARKS, answer_start

EXAMPLE = ToolCall("tool_name", {"argument": "value"})

_CALL = ToolCall("probed_tool", {"code": "12", "count": 3, "exact": False})
_TYPES = {"code": "string", "count": "integer", "exact": "boolean"}
_PARAMETERS = {
    "type": "object",
    "properties": {name: {"type": kind, "description": "It."} for name, kind in _TYPES.items()},
    "required": list(_TYPES),
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": _CALL.name, "description": "A tool.", "parameters": _PARAMETERS},
    }
]
_QUESTION = {"role": "user", "content": MARK}


class ToolSupport:
    """Whether a template lists tools, writes calls and shows results, and which parser fits it."""

    def __init__(self, template: ChatTemplate, parser_name: str | None) -> None:
        self._template = template
        self._given_parser = parser_name

    @cached_property
    def lists_tools(self) -> bool:
        return _CALL.name in self._after_question([], whole=True)

    @property
    def writes_calls(self) -> bool:
        return bool(self.written_call)

    @cached_property
    def takes_arguments_as_text(self) -> bool:
        """Whether arguments must be JSON text. DeepSeek's older templates fail on a dict."""
        return not self._call_written(False) and bool(self._call_written(True))

    @cached_property
    def writes_several_calls(self) -> bool:
        second = ToolCall("second_tool", {})
        reply = reply_with([_CALL, second], self.takes_arguments_as_text)
        return second.name in self._after_question([reply])

    @cached_property
    def shows_results(self) -> bool:
        """Whether it shows results in a form that its model knows. Many would write any role."""
        if not (self.lists_tools or self.writes_calls or self._parser_in(self._template.source)):
            return False
        reply = reply_with([_CALL], self.takes_arguments_as_text)
        result = {"role": "tool", "name": _CALL.name, "tool_call_id": call_id(0), "content": "9981"}
        return "9981" in self._after_question([reply, result])

    @cached_property
    def written_call(self) -> str:
        """A reply that is one call, as the model is taught to write it. Empty if there is none."""
        return self._call_written(self.takes_arguments_as_text)

    @cached_property
    def parser_name(self) -> str:
        """The job's parser, or else the one that reads back what the template writes."""
        if self._given_parser:
            return self._given_parser
        if not self.writes_calls:
            tokens = "".join(self._template.vocabulary.added.values())
            return self._parser_in(self._template.source + tokens) or "hermes"
        if not self._readers:
            raise BadInput(
                f"No built-in parser reads tool calls as this chat template writes them: "
                f"{self.written_call!r}. Name a class of your own in rollout.tool_parser."
            )
        return self._readers[0]

    @cached_property
    def parser(self) -> ToolParser:
        return resolve_parser(self.parser_name)

    @cached_property
    def call_tokens(self) -> set[int]:
        """The added tokens that calls are made of. The parser must see them even if special."""
        return self._tokens_of(self.parser)

    def check_parser(self) -> None:
        """Refuses a built-in parser that would miss the calls which the model is told to write."""
        name = self.parser_name
        if name in PARSERS and self.lists_tools and self._readers and name not in self._readers:
            raise BadInput(
                f"rollout.tool_parser {name} can't read tool calls as this chat template writes "
                f"them: {self.written_call!r}. Remove it, or set it to {self._readers[0]}."
            )

    @cached_property
    def _readers(self) -> list[str]:
        return [name for name, kind in PARSERS.items() if self._reads_back(kind())]

    def _reads_back(self, parser: ToolParser) -> bool:
        vocabulary = self._template.vocabulary
        text = vocabulary.text_of(self._template.encode(self.written_call), self._tokens_of(parser))
        with suppress(ValueError):
            return parser.parse(text[answer_start(text) :], _TOOLS)[1] == [_CALL]
        return False

    def _tokens_of(self, parser: ToolParser) -> set[int]:
        vocabulary = self._template.vocabulary
        return vocabulary.ids_in(parser.write(_CALL) + self.written_call) - vocabulary.stop_ids

    def _parser_in(self, text: str) -> str | None:
        """The first parser whose opening tag is in the text."""
        tags = {name: re.match(r"<[^>]+>", kind().write(EXAMPLE)) for name, kind in PARSERS.items()}
        return next((name for name, tag in tags.items() if tag and tag[0] in text), None)

    def _call_written(self, arguments_as_text: bool) -> str:
        reply = reply_with([_CALL], arguments_as_text)
        text = self._after_question([reply], add_generation_prompt=False)
        # What leads to any reply, less the reasoning that a prompt may open or close.
        header = self._after_question([])
        for style in REASONING_MARKS:
            header = header.partition(style.opener)[0].partition(style.closer)[0]
        text = text.removeprefix(header)
        for end in self._template.vocabulary.stop_texts:
            text = text.partition(end)[0]
        return text if _CALL.name in text else ""

    def _after_question(self, messages: list[Message], whole: bool = False, **options: Any) -> str:
        """What it renders for the messages after a question. Empty if it refuses them."""
        try:
            text = self._template.render([_QUESTION, *messages], _TOOLS, **options)
        except BadInput:
            return ""
        return text if whole else text.rpartition(MARK)[2]


def call_id(number: int) -> str:
    """Nine letters and digits, which Mistral's templates insist on."""
    return f"call{number:05}"


def call_as_dict(
    call: ToolCall, identifier: str, arguments_as_text: bool = False
) -> dict[str, Any]:
    """The call as an entry of a message's `tool_calls`."""
    arguments = as_text(call.arguments) if arguments_as_text else call.arguments
    function = {"name": call.name, "arguments": arguments}
    return {"id": identifier, "type": "function", "function": function}


def reply_with(calls: list[ToolCall], arguments_as_text: bool) -> Message:
    listed = [call_as_dict(call, call_id(n), arguments_as_text) for n, call in enumerate(calls)]
    return {"role": "assistant", "content": "", "tool_calls": listed}
