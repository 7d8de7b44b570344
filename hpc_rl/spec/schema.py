"""A JSON Schema of the job file, for editors. msgspec's own would describe the parsed values."""

from typing import Any

from msgspec import inspect

from hpc_rl.spec.job import Job
from hpc_rl.spec.parsing.sbatch import OPTIONS
from hpc_rl.spec.sections.base import dotted, kind_of

Schema = dict[str, Any]

_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_KINDS: dict[str | None, Schema] = {
    "duration": {"type": ["number", "string"], "examples": ["90s", "30m", "1:30:00"]},
    "size": {"type": ["integer", "string"], "examples": ["512M", "2G"]},
    "sbatch": {"type": ["object", "null"], "properties": {name: {} for name in OPTIONS}},
}


def job_schema() -> Schema:
    """No key is required, since a site profile or an override may give it."""
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "hpc-rl job"}
    return head | _schema(inspect.type_info(Job))


def keys_of(schema: Schema, parent: str = "") -> list[str]:
    """The dotted keys that take a value."""
    sections = (each.get("properties", {}) for each in schema.get("anyOf", [schema]))
    inner = [item for section in sections for item in section.items()]
    return [key for name, each in inner for key in keys_of(each, dotted(parent, name))] or [parent]


def _schema(shape: inspect.Type) -> Schema:
    match shape:
        case inspect.Metadata():
            return _KINDS.get(kind_of(shape)) or _schema(shape.type)
        case inspect.StructType(fields=fields):
            properties = {field.encode_name: _field(field) for field in fields}
            return {
                "type": ["object", "null"],
                "properties": properties,
                "additionalProperties": False,
            }
        case inspect.UnionType(types=options):
            return {"anyOf": [_schema(option) for option in options]}
        case inspect.DictType(value_type=inner):
            return {"type": ["object", "null"], "additionalProperties": _schema(inner)}
        case inspect.CollectionType(item_type=inner):
            # One item stands for a list of one.
            return {"anyOf": [{"type": ["array", "null"], "items": _schema(inner)}, _schema(inner)]}
        case inspect.LiteralType(values=values):
            return {"enum": list(values)}
        case inspect.IntType() | inspect.FloatType():
            bounds = {word: getattr(shape, name) for name, word in _BOUNDS.items()}
            kind = "integer" if isinstance(shape, inspect.IntType) else "number"
            return {"type": kind} | {word: at for word, at in bounds.items() if at is not None}
        case inspect.BoolType():
            return {"type": "boolean"}
        case inspect.StrType():
            # Text is taken as it was typed.
            return {"type": ["string", "number", "boolean"]}
        case inspect.NoneType():
            return {"type": "null"}
    return {}


def _field(field: inspect.Field) -> Schema:
    is_plain = isinstance(field.default, str | int | float)
    return _schema(field.type) | ({"default": field.default} if is_plain else {})
