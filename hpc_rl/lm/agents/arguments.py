"""The value of a tool's argument that a model wrote as bare text."""

import ast
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

Schema = dict[str, Any]


def parameters_of(name: str, tools: list[Schema]) -> Schema:
    """Empty for a tool that there is not."""
    functions = (tool["function"] for tool in tools)
    return next((each.get("parameters") or {} for each in functions if each["name"] == name), {})


def typed(text: str, name: str, parameters: Schema) -> Any:
    """Only the schema tells the text 12 from the number. What fits no type stays text."""
    schemas = list(_choices(parameters.get("properties", {}).get(name), parameters))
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


def _choices(schema: Any, parameters: Schema, depth: int = 0) -> Iterator[Schema]:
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
        yield from _choices(each, parameters, depth + 1)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
