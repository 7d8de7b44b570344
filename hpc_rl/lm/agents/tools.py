"""Plain Python functions, as tools that a model can be told about and can call."""

import inspect
import json
import typing
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from hpc_rl.errors import BadInput, SandboxError
from hpc_rl.lm.agents.parsers import ToolCall
from hpc_rl.lm.agents.python_tool import python
from hpc_rl.lm.repeatable import is_repeatable
from hpc_rl.lm.served.client import NotStarted
from hpc_rl.lm.user_code import call_off_loop, resolve_function


class ToolError(Exception):
    """A tool call that gave no result. The message is shown to the model."""


class Toolbox:
    """The tools of `rollout.tools`: their schemas, and a way to call them."""

    def __init__(self, import_strings: Sequence[str]) -> None:
        self._tools: dict[str, _Tool] = {}
        for import_string in import_strings:
            tool = _tool_named(import_string)
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise BadInput(f"rollout.tools has two functions named {tool.name}. Rename one.")
        # In the form that chat templates and OpenAI's API share.
        self.schemas: list[dict[str, Any]] = [tool.schema for tool in self._tools.values()]

    @property
    def is_repeatable(self) -> bool:
        return all(is_repeatable(tool.function) for tool in self._tools.values())

    async def call(self, call: ToolCall) -> str:
        if call.name not in self._tools:
            raise ToolError(f"There is no tool {call.name}. Use {', '.join(self._tools)}.")
        return await self._tools[call.name].call(call.arguments)


class _Tool:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name = name
        self.function = function
        self._arguments = _arguments_of(function)
        shapes = msgspec.json.schema(self._arguments)["$defs"]
        own = shapes.pop(self._arguments.__name__)
        parameters = {key: own[key] for key in ("type", "properties", "required")}
        definition = {
            "name": name,
            "description": inspect.getdoc(function) or "",
            "parameters": parameters | ({"$defs": shapes} if shapes else {}),
        }
        self.schema = {"type": "function", "function": definition}

    async def call(self, given: dict[str, Any]) -> str:
        try:
            arguments = msgspec.convert(given, self._arguments, strict=False)
        except msgspec.ValidationError as error:
            raise ToolError(f"Wrong arguments for {self.name}: {error}") from None
        try:
            result = await call_off_loop(self.function, **msgspec.structs.asdict(arguments))
        except (SandboxError, NotStarted):
            raise
        except Exception as error:  # The model chose the input, and may do better next time.
            raise ToolError(f"{type(error).__name__}: {error}") from None
        if isinstance(result, dict | list):
            return json.dumps(result, ensure_ascii=False, default=str)
        return str(result)


def _tool_named(import_string: str) -> _Tool:
    function = resolve_function("rollout.tools", import_string, {"python": python})
    if not inspect.isroutine(function):
        raise BadInput(f'rollout.tools "{import_string}" is not a function. Name a function.')
    try:
        return _Tool(function.__name__, function)
    except (TypeError, NameError, ValueError) as error:
        raise BadInput(
            f'rollout.tools "{import_string}" can\'t be described to a model: {error}. Give it '
            "named parameters of types that JSON has, such as str, float or list[int]."
        ) from None


def _arguments_of(function: Callable[..., Any]) -> type[msgspec.Struct]:
    types = typing.get_type_hints(function, include_extras=True)
    fields: list[Any] = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"its parameter {name} is {parameter.kind.description}")
        default = msgspec.NODEFAULT if parameter.default is parameter.empty else parameter.default
        fields.append((name, types.get(name, Any), default))
    return msgspec.defstruct("ToolArguments", fields, kw_only=True, forbid_unknown_fields=True)
