"""Reading YAML into a tree of text that remembers where each piece was typed.

No scalar is given a type here: `12:00:00` and `no` mean what their key needs them to mean.
"""

import itertools
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import webencodings
import yaml

from hpc_rl.errors import BadInput
from hpc_rl.spec.sections.base import dotted

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 50_000
COMMAND_LINE = "command line"
MAPPING = "the job's mapping"

_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# Mistakes from copying and pasting that are hard to see. The parser fails there or just after.
_PASTE_ERRORS = {
    r" *\t": "this line begins with a tab. Indent with spaces.",
    r"[ \w.-]*:?\xa0": "this line has a no-break space, as from a web page. Type a plain one.",
    r"```": "this line is a Markdown fence (```). Remove it, and the one at the end.",
}


@dataclass(frozen=True)
class YamlNode:
    """A scalar, a list or a mapping, with its file and line."""

    content: "str | list[YamlNode] | dict[str, YamlNode]"
    # Where it was typed, as in `job.yaml:14`.
    place: str
    quoted: bool = False
    # An override's value as it was typed, for when its key takes text.
    typed: str | None = None

    @property
    def is_blank(self) -> bool:
        return self.content == "" and not self.quoted

    @property
    def is_null(self) -> bool:
        return not self.quoted and self.content in ("", "~", "null", "Null", "NULL")


def read_small_text(path: Path, kind: str) -> str:
    """The text of a file of settings, in UTF-8, or in UTF-16 with a byte order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise BadInput(f"{path} is over 1 MB, too large for {kind}. Is it the right file?")
        return str(webencodings.decode(data, "utf-8", "strict")[0])
    except OSError as error:
        raise BadInput(f"Can't read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}:{line}: this line is not UTF-8. Save the file as UTF-8.") from None


def read_document(path: Path) -> YamlNode:
    text = read_small_text(path, "a job file")
    try:
        return _TreeBuilder(text, str(path)).document()
    except yaml.MarkedYAMLError as error:
        raise BadInput(_syntax_message(path, text, error)) from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise BadInput(
            f"{path}:{line}: this line has a control character. Remove it, or save as UTF-8."
        ) from None


def read_override(override: str) -> YamlNode:
    """`a.b=value`, as the document `a: {b: value}`."""
    key, equals, text = override.partition("=")
    names = key.strip().split(".")
    if not equals or not all(names) or len(names) > MAX_DEPTH:
        raise BadInput(f'"{override}" is not an override. Write key=value, as in trainer.lr=3e-6.')
    return nested(names, _override_value(text))


def nested(names: list[str], node: YamlNode) -> YamlNode:
    """The document that has only this value, under these keys."""
    for name in reversed(names):
        node = YamlNode({name: node}, node.place)
    return node


def read_mapping(mapping: Mapping[str, Any]) -> YamlNode:
    """A job that a program gives, as the document that has the same keys."""
    counter = itertools.count()

    def node(value: Any, key: str, depth: int) -> YamlNode:
        if depth > MAX_DEPTH or next(counter) > MAX_VALUES:
            limits = f"{MAX_VALUES:,} values, nested at most {MAX_DEPTH} deep"
            raise BadInput(f"{MAPPING}: it may have {limits}. Keep data in a file of its own.")
        # NumPy's scalars and arrays, known by their method so that it is not imported.
        value = value.tolist() if hasattr(value, "tolist") else value
        match value:
            case Mapping():
                inner = {str(k): node(v, dotted(key, str(k)), depth + 1) for k, v in value.items()}
                return YamlNode(inner, MAPPING)
            case list() | tuple():
                return YamlNode([node(each, key, depth + 1) for each in value], MAPPING)
            case str() | os.PathLike():
                return YamlNode(os.fspath(value), MAPPING, quoted=True)
            case None | bool() | int() | float():
                return YamlNode(json.dumps(value), MAPPING)
        raise BadInput(
            f"{MAPPING}: {key} is a {type(value).__name__}, which can't be sent to other jobs. "
            'Keep data and functions in files, and name them, as in "mine.py:score".'
        )

    return node(mapping, "", 0)


def _override_value(text: str) -> YamlNode:
    if not text.startswith(("[", "{", '"', "'")):
        return YamlNode(text, COMMAND_LINE)
    try:
        node = _TreeBuilder(text, None).document()
    except yaml.YAMLError:
        return YamlNode(text, COMMAND_LINE)
    return node if node.quoted else replace(node, typed=text)


def _syntax_message(path: Path, text: str, error: yaml.MarkedYAMLError) -> str:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    for number, content in list(enumerate(text.splitlines(), 1))[max(0, line - 3) : line]:
        for pattern, cause in _PASTE_ERRORS.items():
            if re.match(pattern, content):
                return f"{path}:{number}: {cause}"
    context = ""
    if error.context and error.context_mark:
        context = f", {error.context} from line {error.context_mark.line + 1}"
    return (
        f"{path}:{line}: this is not valid YAML ({error.problem}{context}). Indent with spaces, "
        "close brackets and quotes, and put 'single quotes' around text that has \\, { or : in it."
    )


class _TreeBuilder:
    """A builder of YamlNodes from the parser's events, so that a limit stops the parsing itself.

    `yaml.compose` would recurse before any limit applies, and can't tell `!!str 1` from `1`.
    """

    def __init__(self, text: str, file: str | None) -> None:
        self._events = yaml.parse(text, _Parser)
        self._file = file
        self._anchors: dict[str, YamlNode] = {}
        self._values = 0

    def document(self) -> YamlNode:
        root = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, depth=0)
                if root and not node.is_blank:
                    raise BadInput(
                        f"{node.place}: a second YAML document starts here. Remove the ---."
                    )
                root = root or node
        return root or YamlNode("", self._file or COMMAND_LINE)

    def _node(self, event: Any, depth: int) -> YamlNode:
        place = f"{self._file}:{event.start_mark.line + 1}" if self._file else COMMAND_LINE
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, place, depth)
        self._count(place, depth)
        if event.tag and not event.tag.endswith((":str", ":int", ":float", ":bool", ":null")):
            raise BadInput(f"{place}: {event.tag} is a YAML tag. Remove it, or quote the text.")
        if isinstance(event, yaml.ScalarEvent):
            quoted = event.tag.endswith(":str") if event.tag else bool(event.style)
            node = YamlNode(event.value, place, quoted)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = YamlNode(self._children(depth), place)
        else:
            node = YamlNode(_mapping(self._children(depth)), place)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _children(self, depth: int) -> list[YamlNode]:
        children = []
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            children.append(self._node(event, depth + 1))
        return children

    def _alias(self, event: Any, place: str, depth: int) -> YamlNode:
        if event.anchor not in self._anchors:
            raise BadInput(f"{place}: *{event.anchor} needs a complete &{event.anchor} above it.")
        node = self._anchors[event.anchor]
        self._count_expansion(node, place, depth)
        return replace(node, place=place)

    def _count_expansion(self, node: YamlNode, place: str, depth: int) -> None:
        if isinstance(node.content, str):
            # A long text that is repeated costs as much as many short ones.
            self._count(place, depth, 1 + len(node.content) // 100)
            return
        self._count(place, depth)
        for child in node.content.values() if isinstance(node.content, dict) else node.content:
            self._count_expansion(child, place, depth + 1)

    def _count(self, place: str, depth: int, values: int = 1) -> None:
        self._values += values
        if depth > MAX_DEPTH:
            raise BadInput(f"{place}: this is nested more than {MAX_DEPTH} deep. Flatten it.")
        if self._values > MAX_VALUES:
            raise BadInput(
                f"{place}: with its aliases expanded, this has over {MAX_VALUES:,} values. "
                "Keep data in a file of its own."
            )


def _mapping(children: list[YamlNode]) -> dict[str, YamlNode]:
    own: dict[str, YamlNode] = {}
    inherited: dict[str, YamlNode] = {}
    for key, value in zip(children[::2], children[1::2], strict=True):
        if not isinstance(key.content, str):
            raise BadInput(f"{key.place}: a key must be plain text. Quote it if it has braces.")
        if key.content == "<<" and not key.quoted:
            inherited = _merge_sources(value) | inherited
        elif key.content in own:
            raise BadInput(
                f"{key.place}: {key.content} is given twice, first at {own[key.content].place}. "
                "Keep one."
            )
        else:
            own[key.content] = replace(value, place=key.place)
    return inherited | own


def _merge_sources(value: YamlNode) -> dict[str, YamlNode]:
    merged: dict[str, YamlNode] = {}
    for source in value.content if isinstance(value.content, list) else [value]:
        if not isinstance(source.content, dict):
            raise BadInput(f"{source.place}: << takes a mapping, as in <<: *defaults.")
        merged = source.content | merged
    return merged
