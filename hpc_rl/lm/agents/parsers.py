"""Parsers for the formats in which model families write tool calls."""

# ruff: noqa: RUF001  # DeepSeek's tokens are spelt with full-width bars.

import ast
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from hpc_rl.errors import BadInput
from hpc_rl.lm.model.chat_template import Tools
from hpc_rl.lm.user_code import resolve_function

Schema = dict[str, Any]


class ToolCall(NamedTuple):
    """A model's request to run one tool."""

    name: str
    arguments: dict[str, Any]


class ToolParser(Protocol):
    """Reads and writes tool calls in one family's form."""

    def parse(self, reply: str, tools: Tools) -> tuple[str, list[ToolCall]]:
        """The reply's prose and its calls. A ValueError tells the model what it got wrong."""

    def write(self, call: ToolCall) -> str:
        """Write a call as the model would, for a chat template that knows nothing of tools."""


class _BlockParser:
    """A form in which calls stand in marked blocks, with prose around them."""

    # Its first group is the block's body. The last block may lack its closing mark.
    block: str

    def parse(self, reply: str, tools: Tools) -> tuple[str, list[ToolCall]]:
        pattern = re.compile(self.block, re.DOTALL)
        calls = [call for found in pattern.finditer(reply) for call in self.read(found[1], tools)]
        return pattern.sub("", reply), calls

    def read(self, body: str, tools: Tools) -> list[ToolCall]:
        """The calls in one block. Unless a format says otherwise, they are JSON."""
        return _calls_in_json(body)


class Hermes(_BlockParser):
    """JSON between tags, as Qwen2.5, Qwen3 and the Hermes models write it."""

    block = r"<tool_call>(.*?)(?:</tool_call>|\Z)"

    def write(self, call: ToolCall) -> str:
        return f"<tool_call>\n{as_text(call._asdict())}\n</tool_call>"


class BareJson(_BlockParser):
    """A reply that is only a JSON object or a list of them, as Llama 3 writes it."""

    block = r'\A\s*((?:\[\s*)?\{\s*"(?:name|type|parameters|arguments)".*)'

    def write(self, call: ToolCall) -> str:
        return as_text({"name": call.name, "parameters": call.arguments})


class QwenXml(_BlockParser):
    """A tag for the function and one for each argument, as Qwen3.5 and Qwen3-Coder write it."""

    block = r"(?:<tool_call>\s*|(?=<function=))(.*?(?:</function>|\Z))\s*(?:</tool_call>)?"

    def read(self, body: str, tools: Tools) -> list[ToolCall]:
        name, inside = _match_whole(
            r"<function=([^>]+)>(.*)</function>",
            body,
            "it must be <function=NAME> with its </function>",
        )
        pairs = _match_each(
            r"<parameter=([^>]+)>\n?(.*?)\n?", "<parameter=", "</parameter>", inside
        )
        return [_typed_call(name, pairs, tools)]

    def write(self, call: ToolCall) -> str:
        lines = ["<tool_call>", f"<function={call.name}>"]
        for name, value in call.arguments.items():
            lines += [f"<parameter={name}>", as_text(value), "</parameter>"]
        return "\n".join([*lines, "</function>", "</tool_call>"])


class Glm(_BlockParser):
    """The function's name, and then tags for each key and value, as GLM writes it."""

    block = Hermes.block

    def read(self, body: str, tools: Tools) -> list[ToolCall]:
        name, inside = _match_whole(r"\s*([\w.-]+)(.*)", body, "it must begin with the tool's name")
        pattern = r"<arg_key>([^<]+)</arg_key>\s*<arg_value>(.*?)"
        pairs = _match_each(pattern, "<arg_key>", "</arg_value>", inside)
        return [_typed_call(name, pairs, tools)]

    def write(self, call: ToolCall) -> str:
        pairs = (
            f"<arg_key>{key}</arg_key><arg_value>{as_text(value)}</arg_value>"
            for key, value in call.arguments.items()
        )
        return f"<tool_call>{call.name}{''.join(pairs)}</tool_call>"


class Harmony(_BlockParser):
    """A message addressed to the function, as gpt-oss writes it. Its JSON ends the reply."""

    # The address comes before the channel or after it. Within a message's text it is no call.
    block = (
        r"(?:\A|<\|end\|><\|start\|>assistant)(?:<\|channel\|>\w+)?"
        r" ?to=(\S.*?<\|message\|>.*)"
    )

    def read(self, body: str, tools: Tools) -> list[ToolCall]:
        pattern = r"(?:functions\.)?([\w.-]+).*?<\|message\|>(.*)"
        return [_call_of(*_match_whole(pattern, body, "it must be addressed to functions.NAME"))]

    def write(self, call: ToolCall) -> str:
        header = f"<|channel|>commentary to=functions.{call.name} <|constrain|>json"
        return f"{header}<|message|>{as_text(call.arguments)}"


class Mistral(_BlockParser):
    """The name and its JSON after [TOOL_CALLS], or in Mistral's older models a JSON list."""

    block = r"\[TOOL_CALLS\](.*?)(?=\[TOOL_CALLS\]|\Z)"

    def read(self, body: str, tools: Tools) -> list[ToolCall]:
        if body.lstrip().startswith("["):
            return _calls_in_json(body)
        pattern = r"\s*([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\](.*)"
        return [_call_of(*_match_whole(pattern, body, "it must be a name, [ARGS] and JSON"))]

    def write(self, call: ToolCall) -> str:
        return f"[TOOL_CALLS]{call.name}[ARGS]{as_text(call.arguments)}"


class DeepSeekV3(_BlockParser):
    """The name and fenced JSON between DeepSeek's tokens, as V3 and R1 write it."""

    block = r"<｜tool▁calls▁begin｜>(.*?)(?:<｜tool▁calls▁end｜>|\Z)"
    call = r"function<｜tool▁sep｜>(\S+)\s*```(?:json)?(.*?)```\s*"

    def read(self, body: str, tools: Tools) -> list[ToolCall]:
        opener, closer = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
        return [_call_of(*found) for found in _match_each(opener + self.call, opener, closer, body)]

    def write(self, call: ToolCall) -> str:
        inside = f"<｜tool▁call▁begin｜>{self.inside(call)}<｜tool▁call▁end｜>"
        return f"<｜tool▁calls▁begin｜>{inside}<｜tool▁calls▁end｜>"

    def inside(self, call: ToolCall) -> str:
        return f"function<｜tool▁sep｜>{call.name}\n```json\n{as_text(call.arguments)}\n```"


class DeepSeekV31(DeepSeekV3):
    """The same tokens around the name and bare JSON, as DeepSeek V3.1 writes it."""

    call = r"(\S+?)<｜tool▁sep｜>(.*?)"

    def inside(self, call: ToolCall) -> str:
        return f"{call.name}<｜tool▁sep｜>{as_text(call.arguments)}"


class DeepSeekV4(_BlockParser):
    """DeepSeek's own markup, in which each argument says whether it is text or JSON."""

    block = r"<｜DSML｜ ?\w*calls>(.*?)(?:</｜DSML｜ ?\w*calls>|\Z)"

    def read(self, body: str, tools: Tools) -> list[ToolCall]:
        body = re.sub(r"(</?｜DSML｜) ", r"\1", body)
        invoke = r'<｜DSML｜invoke name="([^"]+)">(.*?)'
        parameter = r'<｜DSML｜parameter name="([^"]+)" string="(true|false)">(.*?)'
        calls = []
        for name, inside in _match_each(invoke, "<｜DSML｜invoke", "</｜DSML｜invoke>", body):
            found = _match_each(parameter, "<｜DSML｜parameter", "</｜DSML｜parameter>", inside)
            given = {key: text if kind == "true" else json.loads(text) for key, kind, text in found}
            calls.append(ToolCall(name, given))
        return calls

    def write(self, call: ToolCall) -> str:
        lines = ["<｜DSML｜ calls>", f'<｜DSML｜ invoke name="{call.name}">']
        for name, value in call.arguments.items():
            tag = f'<｜DSML｜ parameter name="{name}" string="{as_text(isinstance(value, str))}">'
            lines.append(f"{tag}{as_text(value)}</｜DSML｜ parameter>")
        return "\n".join([*lines, "</｜DSML｜ invoke>", "</｜DSML｜ calls>"])


class Gemma(_BlockParser):
    """JSON with bare keys and a token for a quote, as Gemma 4 writes it."""

    block = r"<\|tool_call>(.*?)(?:<tool_call\|>|\Z)"
    _QUOTE = '<|"|>'

    def read(self, body: str, tools: Tools) -> list[ToolCall]:
        name, text = _match_whole(r"call:([\w.-]+)(\{.*)", body, "it must begin with call:NAME{")
        # Outside quotes, the older templates write Python's None.
        parts = text.split(self._QUOTE)
        parts[::2] = [re.sub(r"\bNone\b(?!:)", "null", part) for part in parts[::2]]
        quotes = [[self._QUOTE, self._QUOTE]]
        given = _parsed(self._QUOTE.join(parts), "json", unquoted_keys=True, string_delims=quotes)
        return [ToolCall(name, given)]

    def write(self, call: ToolCall) -> str:
        return f"<|tool_call>call:{call.name}{self._written(call.arguments)}<tool_call|>"

    def _written(self, value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ",".join(f"{k}:{self._written(v)}" for k, v in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self._written, value)) + "]"
        return f"{self._QUOTE}{value}{self._QUOTE}" if isinstance(value, str) else as_text(value)


class Lfm(_BlockParser):
    """A Python list of calls with keywords, as LFM2 writes it."""

    block = r"<\|tool_call_start\|>(.*?)(?:<\|tool_call_end\|>|\Z)"

    def read(self, body: str, tools: Tools) -> list[ToolCall]:
        return [ToolCall(**call) for call in _parsed(body, "python-call-list")]

    def write(self, call: ToolCall) -> str:
        return f"<|tool_call_start|>[{_in_python(call)}]<|tool_call_end|>"


class Olmo(_BlockParser):
    """A Python call with keywords on each line, as Olmo 3 writes it."""

    block = r"<function_calls>(.*?)(?:</function_calls>|\Z)"

    def read(self, body: str, tools: Tools) -> list[ToolCall]:
        listed = re.sub(r"\)\s*\n", "),", body.strip())
        return [ToolCall(**call) for call in _parsed(f"[{listed}]", "python-call-list")]

    def write(self, call: ToolCall) -> str:
        return f"<function_calls>{_in_python(call)}</function_calls>"


PARSERS: dict[str, type[ToolParser]] = {
    "hermes": Hermes,
    "qwen_xml": QwenXml,
    "glm": Glm,
    "gpt_oss": Harmony,
    "mistral": Mistral,
    "deepseek_v3": DeepSeekV3,
    "deepseek_v3_1": DeepSeekV31,
    "deepseek_v4": DeepSeekV4,
    "gemma": Gemma,
    "lfm": Lfm,
    "olmo": Olmo,
    "json": BareJson,
}


def resolve_parser(name: str) -> ToolParser:
    kind = resolve_function("rollout.tool_parser", name, PARSERS)
    if not (isinstance(kind, type) and hasattr(kind, "parse") and hasattr(kind, "write")):
        raise BadInput(
            f"rollout.tool_parser {name} must be a class with the methods parse(reply, tools) "
            "and write(call)."
        )
    parser: ToolParser = kind()
    return parser


def _match_whole(pattern: str, text: str, parse_error: str) -> tuple[str, ...]:
    if found := re.fullmatch(pattern, text, re.DOTALL):
        return found.groups()
    raise ValueError(parse_error)


def _match_each(pattern: str, opener: str, closer: str, text: str) -> Iterator[tuple[str, ...]]:
    """The groups of each element, where `pattern` fits one without its closing tag."""
    *elements, rest = text.split(closer)
    if rest.strip() or any(each.count(opener) > 1 for each in elements):
        raise ValueError(f"{closer} is missing")
    for element in elements:
        yield _match_whole(pattern, element.lstrip(), f"{opener} is missing or malformed")


def _calls_in_json(text: str) -> list[ToolCall]:
    found = json.loads(text)
    calls = []
    for each in found if isinstance(found, list) else [found]:
        if not isinstance(each, dict) or not isinstance(each.get("name"), str):
            raise ValueError('it must be an object with a "name", and an object of arguments')
        # Under any other key, arguments would be lost.
        others = each.keys() - {"name", "type", "id"}
        given = each.get("arguments", each.get("parameters", None if others else {}))
        calls.append(_call_of(each["name"], as_text(given)))
    return calls


def _call_of(name: str, text: str) -> ToolCall:
    if not isinstance(arguments := json.loads(text.strip() or "{}"), dict):
        raise ValueError("its arguments must be a JSON object")
    return ToolCall(name, arguments)


def _parsed(text: str, dialect: str, **options: Any) -> Any:
    """Parse with transformers' response parser, through one field that takes all the text."""
    from transformers.utils.chat_parsing import parse_response

    fields = {"value": {"content": dialect, "content_args": options}}
    message = parse_response(text, {"start_anchor": "\0", "fields": fields}, prefix="\0")
    # It leaves out a field that is empty.
    return message.get("value", {})


def _in_python(call: ToolCall) -> str:
    keywords = (f"{key}={json.dumps(v, ensure_ascii=False)}" for key, v in call.arguments.items())
    return f"{call.name}({', '.join(keywords)})"


def _typed_call(name: str, texts: Iterable[tuple[str, ...]], tools: Tools) -> ToolCall:
    """A call from arguments that the model wrote as bare text. The tool may not exist."""
    functions = (tool["function"] for tool in tools if tool["function"]["name"] == name)
    parameters = next(functions, dict[str, Any]()).get("parameters") or {}
    return ToolCall(name, {key: typed_argument(text, key, parameters) for key, text in texts})


def typed_argument(text: str, name: str, parameters: Schema) -> Any:
    """An argument's value by its schema, which alone tells "12" from 12. Text if no type fits."""
    schemas = list(_alternatives(parameters.get("properties", {}).get(name), parameters))
    types = {kind for each in schemas for kind in _listed(each.get("type"))}
    if any(text in each.get("enum", [each.get("const")]) for each in schemas):
        return text
    if text.strip() in ("null", "None") and "null" in types:
        return None
    if "string" in types:
        return text
    if text.strip().lower() in ("true", "false"):
        return text.strip().lower() == "true"
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    # Several templates show earlier calls in Python's spelling, and their models copy it.
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return json.loads(json.dumps(ast.literal_eval(text.strip())))
    return text


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _alternatives(schema: Any, parameters: Schema, depth: int = 0) -> Iterator[Schema]:
    """The schema, and those that it refers to or allows. A reference may lead back to itself."""
    if not isinstance(schema, dict) or depth > 8:
        return
    yield schema
    if schema.get("nullable"):
        yield {"type": "null"}
    definitions = parameters.get("$defs") or parameters.get("definitions") or {}
    referred = definitions.get(str(schema.get("$ref")).rpartition("/")[2])
    allowed = (each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, []))
    for each in (referred, *allowed):
        yield from _alternatives(each, parameters, depth + 1)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
