"""The base class of all sections, and the value types that say how a setting's text is read."""

from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct, inspect

Positive = Annotated[int, Meta(ge=1)]
Natural = Annotated[int, Meta(ge=0)]
Fraction = Annotated[float, Meta(ge=0, le=1)]

# Written as 90, 90s, 30m, 2h or 1:30:00.
Seconds = Annotated[float, Meta(ge=0, extra={"kind": "duration"})]
# Written as 1000, 512M or 2G.
Bytes = Annotated[int, Meta(ge=0, extra={"kind": "size"})]
# Made absolute by the reader.
LocalPath = Annotated[str, Meta(extra={"kind": "path"})]
# A path, made absolute, or else a name on the Hugging Face hub.
PathOrHubName = Annotated[str, Meta(extra={"kind": "path_or_hub_name"})]
# A path, a hub name or a glob.
DataSource = Annotated[str, Meta(extra={"kind": "data_source"})]
# `package.module:name`, `file.py:name` with the file made absolute, or a built-in's bare name.
ImportString = Annotated[str, Meta(extra={"kind": "import"})]
# Long option names without their dashes. True is a flag, and False takes an option away.
SbatchOptions = Annotated[dict[str, str | bool], Meta(extra={"kind": "sbatch"})]


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A mapping with known keys. Its defaults are a language job's: see `spec.defaults`."""


def kind_of(shape: inspect.Type) -> str | None:
    """The `kind` that a type is annotated with above."""
    if isinstance(shape, inspect.Metadata) and shape.extra:
        return str(shape.extra["kind"])
    return None


def values_of_kind(section: Section, kind: str) -> Iterator[tuple[str, Any]]:
    """The dotted key and the value of each text setting of one kind, at any depth."""
    return _find(section, inspect.type_info(type(section)), kind, "")


def _find(value: Any, shape: inspect.Type, kind: str, key: str) -> Iterator[tuple[str, Any]]:
    if value is None:
        return
    match shape:
        case inspect.Metadata() if kind_of(shape) == kind and isinstance(value, str):
            yield key, value
        case inspect.UnionType(types=options):
            for option in options:
                yield from _find(value, option, kind, key)
        case inspect.StructType(fields=fields) if isinstance(value, Section):
            for field in fields:
                inner = getattr(value, field.name)
                yield from _find(inner, field.type, kind, dotted(key, field.encode_name))
        case inspect.DictType(value_type=inner_shape) if isinstance(value, dict):
            for name, inner in value.items():
                yield from _find(inner, inner_shape, kind, dotted(key, name))
        case inspect.ListType(item_type=inner_shape) if isinstance(value, list):
            for inner in value:
                yield from _find(inner, inner_shape, kind, key)


def dotted(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name
