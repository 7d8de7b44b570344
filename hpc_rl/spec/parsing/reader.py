"""Converting a YAML tree into plain values, by the types of the job's sections.

A new setting needs nothing here: its annotation says how its text is read.
"""

import operator
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from msgspec import inspect

from hpc_rl.errors import BadInput, closest
from hpc_rl.spec.job import Job
from hpc_rl.spec.parsing import sbatch, scalars
from hpc_rl.spec.parsing.document import COMMAND_LINE, MAPPING, YamlNode
from hpc_rl.spec.sections.base import dotted, kind_of

_JOB = inspect.type_info(Job)
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "under"}


class SettingsReader:
    """The converter of one layer of a job, which may leave out any key."""

    def __init__(self, folder: Path) -> None:
        # Where each dotted key was set.
        self.places: dict[str, str] = {}
        self._converters: dict[str, Callable[[str], Any]] = {
            "duration": scalars.duration,
            "size": scalars.size,
            "path": lambda text: scalars.absolute_path(text, folder),
            "path_or_hub_name": lambda text: scalars.path_or_hub_name(text, folder),
            "data_source": lambda text: scalars.path_or_hub_name(text, folder),
            "import": lambda text: scalars.import_string(text, folder),
        }

    def read(self, document: YamlNode) -> dict[str, Any]:
        return dict(self._value(document, _JOB, ""))

    def _value(self, node: YamlNode, shape: inspect.Type, key: str) -> Any:
        self.places[key] = node.place
        match shape:
            case inspect.AnyType():
                return self._untyped(node, key)
            case inspect.UnionType():
                return self._union(node, shape, key)
            case inspect.StructType():
                return self._section(node, shape, key)
            case inspect.Metadata() if kind_of(shape) == "sbatch":
                return sbatch.read_options(_entries(node, key), key)
            case inspect.DictType(value_type=inner):
                entries = _entries(node, key).items()
                return {name: self._value(n, inner, dotted(key, name)) for name, n in entries}
            case inspect.CollectionType(item_type=inner):
                return [self._value(item, inner, key) for item in _items(node)]
            case inspect.TupleType(item_types=inners):
                if len(items := _items(node)) != len(inners):
                    raise _wrong(node, key, f"a list of {len(inners)} values")
                return [self._value(*pair, key) for pair in zip(items, inners, strict=True)]
        return self._scalar(node, shape, key)

    def _section(self, node: YamlNode, shape: inspect.StructType, key: str) -> dict[str, Any]:
        fields = {field.encode_name: field.type for field in shape.fields}
        values = {}
        for name, child in _entries(node, key).items():
            if name not in fields:
                hint = _unknown_key_hint(name, key, list(fields), child.place)
                raise BadInput(f"{child.place}: there is no key {dotted(key, name)}. {hint}")
            values[name] = self._value(child, fields[name], dotted(key, name))
        return values

    def _union(self, node: YamlNode, shape: inspect.UnionType, key: str) -> Any:
        if node.is_null and shape.includes_none:
            return None
        options = [option for option in shape.types if not isinstance(option, inspect.NoneType)]
        # Choose by its form, so that a mistake inside a mapping gets its own message.
        options = [each for each in options if isinstance(node.content, _form_of(each))] or options
        # Anything can be read as text, so that comes last.
        *others, last = sorted(options, key=lambda option: isinstance(option, inspect.StrType))
        for option in others:
            try:
                return self._value(node, option, key)
            except BadInput:
                continue
        return self._value(node, last, key)

    def _untyped(self, node: YamlNode, key: str) -> Any:
        if isinstance(node.content, dict):
            return self._value(node, inspect.DictType(inspect.StrType(), inspect.AnyType()), key)
        if isinstance(node.content, list):
            return [self._untyped(item, key) for item in node.content]
        if node.quoted:
            return node.content
        try:
            return None if node.is_null else scalars.untyped(node.content)
        except ValueError as expected:
            raise _wrong(node, key, str(expected)) from None

    def _scalar(self, node: YamlNode, shape: inspect.Type, key: str) -> Any:
        text = node.typed or node.content
        if not isinstance(text, str):
            raise _wrong(node, key, "one value. If it is text that starts with { or [, quote it")
        if node.is_null:
            raise BadInput(f"{node.place}: {key} has no value. Give it one, or remove the key.")
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise BadInput(f"{node.place}: {key} is not valid UTF-8. Type it again.")
        inner = shape.type if isinstance(shape, inspect.Metadata) else shape
        convert = self._converters.get(kind_of(shape) or "")
        try:
            return _within_bounds(convert(text) if convert else _plain(text, inner), inner)
        except ValueError as expected:
            raise _wrong(node, key, str(expected)) from None


def _form_of(shape: inspect.Type) -> type:
    """The type of content that a node needs in order to be read as `shape`."""
    if isinstance(shape, inspect.DictType | inspect.StructType):
        return dict
    return list if isinstance(shape, inspect.CollectionType | inspect.TupleType) else str


def _plain(text: str, shape: inspect.Type) -> Any:
    match shape:
        case inspect.BoolType():
            return scalars.boolean(text)
        case inspect.IntType():
            return scalars.integer(text)
        case inspect.FloatType():
            return scalars.number(text)
        case inspect.LiteralType(values=values):
            choices = {str(value).lower(): value for value in values}
            if text.lower() not in choices:
                raise ValueError(" or ".join(choices))
            return choices[text.lower()]
    return text


def _within_bounds(value: Any, shape: inspect.Type) -> Any:
    bounds = {name: getattr(shape, name, None) for name in _BOUNDS}
    bounds = {name: bound for name, bound in bounds.items() if bound is not None}
    if not all(getattr(operator, name)(value, bound) for name, bound in bounds.items()):
        raise ValueError(" and ".join(f"{_BOUNDS[name]} {bound}" for name, bound in bounds.items()))
    return value


def _entries(node: YamlNode, key: str) -> dict[str, YamlNode]:
    if isinstance(node.content, dict):
        return node.content
    if node.is_null:
        return {}
    form = f"{key}.name=value" if node.place == COMMAND_LINE else "name: value"
    raise _wrong(node, key or "the file", f"keys with values, each written as {form}")


def _items(node: YamlNode) -> list[YamlNode]:
    if isinstance(node.content, list):
        return node.content
    return [] if node.is_null else [node]


def _wrong(node: YamlNode, key: str, expected: str) -> BadInput:
    if isinstance(node.content, str):
        found = f'"{node.content[:80]}"'
    else:
        found = "a list" if isinstance(node.content, list) else "a mapping"
    return BadInput(f"{node.place}: {key} is {found}, but must be {expected}.")


def _unknown_key_hint(name: str, section: str, siblings: list[str], place: str) -> str:
    every_key = list(_keys(_JOB, ""))
    if dotted(section, name) in every_key:
        return f"In a file, write it as {name.replace('.', ': {')}: ...{'}' * name.count('.')}."
    found = [key for key in every_key if key.rpartition(".")[2] == name]
    if not found and (near := closest(name.replace("-", "_"), siblings)):
        return f"Did you mean {dotted(section, near)}?"
    if not found and (near := closest(name, (key.rpartition(".")[2] for key in every_key), 0.8)):
        found = [key for key in every_key if key.rpartition(".")[2] == near]
    if not found and sbatch.is_option(name):
        found = [f"{section if 'sbatch' in siblings else 'cluster'}.sbatch.{name}"]
    if found:
        hint = "" if place in (COMMAND_LINE, MAPPING) else " Check the indentation."
        return f"Did you mean {' or '.join(found)}?{hint}"
    return f"The keys here are {', '.join(siblings)}."


def _keys(shape: inspect.Type, parent: str) -> Iterator[str]:
    for option in shape.types if isinstance(shape, inspect.UnionType) else [shape]:
        if isinstance(option, inspect.StructType):
            for field in option.fields:
                yield dotted(parent, field.encode_name)
                yield from _keys(field.type, dotted(parent, field.encode_name))
