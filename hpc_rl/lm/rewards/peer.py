"""Inside the sandbox: calls between a program's process and that of its tests, through a pipe.

Plain data is copied, and any other object stays in its process behind a `Remote`. So a result can't
be made equal to everything, and an expected value is never sent to the program.

It imports only the standard library, and an image may have an older Python than hpc-rl needs.
"""

from __future__ import annotations

import builtins
import collections
import io
import json
import operator
import os
import sys
import threading
import types
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from importlib import import_module

TYPE_CHECKING = False  # typing is slow to import.
if TYPE_CHECKING:
    from typing import Any, NoReturn

# A subclass is copied as the first of these that it has as a base.
_COLLECTIONS: dict[str, Any] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)
}
_MAPPINGS: dict[str, Any] = {
    kind.__name__: kind for kind in (collections.Counter, collections.OrderedDict, dict)
}
_BUILT_IN_TYPES = {
    name: kind
    for name, kind in vars(builtins).items()
    if kind in (bool, int, float, str, list, dict, tuple, set)
    or (isinstance(kind, type) and issubclass(kind, Exception))
}
# Other values, each with the arguments that make it again.
_VALUES: dict[str, Callable[[Any], list[Any]]] = {
    "builtins.complex": lambda x: [x.real, x.imag],
    "builtins.bytes": lambda x: [list(x)],
    "builtins.bytearray": lambda x: [list(x)],
    "builtins.range": lambda x: [x.start, x.stop, x.step],
    "builtins.slice": lambda x: [x.start, x.stop, x.step],
    "decimal.Decimal": lambda x: [str(x)],
    "fractions.Fraction": lambda x: [x.numerator, x.denominator],
    "datetime.date": lambda x: [x.year, x.month, x.day],
    "datetime.time": lambda x: [x.hour, x.minute, x.second, x.microsecond, x.tzinfo],
    "datetime.datetime": lambda x: [*x.timetuple()[:6], x.microsecond, x.tzinfo],
    "datetime.timedelta": lambda x: [x.days, x.seconds, x.microseconds],
    "datetime.timezone": lambda x: [x.utcoffset(None)],
    "pathlib.PosixPath": lambda x: [str(x)],
}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": lambda function, arguments, keywords: function(*arguments, **keywords),
    "instancecheck": lambda kind, value: isinstance(value, kind),
    **{f.__name__: f for f in (getattr, setattr, iter, next, len, bool, str, repr, hash)},
    **{f.__name__: f for f in (int, float, abs, reversed, dir)},
    **{n: getattr(operator, n) for n in ("getitem", "setitem", "delitem", "contains", "neg")},
    **{n: getattr(operator, n) for n in ("add", "mul", "truediv", "matmul", "pow", "and_", "or_")},
    "enter": lambda manager: manager.__enter__(),
    "exit": lambda manager, kind, error: manager.__exit__(kind, error, None),
}
# Tests hold a result against its expected value with these, so both sides must be the program's.
_COMPARISONS = {n: getattr(operator, n) for n in ("eq", "ne", "lt", "le", "gt", "ge", "sub")}
_ON_ATTRIBUTES = ("getattr", "setattr", "refill")


class Remote:
    """An object of the other process."""

    def __init__(self, peer: Peer, number: int) -> None:
        vars(self).update(_peer=peer, _number=number)


def _forward(name: str) -> Callable[..., Any]:
    def method(self: Remote, *arguments: Any, **keywords: Any) -> Any:
        if name in _COMPARISONS and not isinstance(arguments[0], Remote):
            return NotImplemented
        given = (arguments, keywords) if name == "call" else arguments
        # The third argument of __exit__ is a traceback, which leads to the tests' source.
        return vars(self)["_peer"].ask(name, self, *given[: 2 if name == "exit" else None])

    return method


for _name in (*_OPERATIONS, *_COMPARISONS):
    setattr(Remote, f"__{_name.rstrip('_')}__", _forward(_name))


class Peer:
    """One end of the pipe. While either side waits for an answer, it answers the other's calls."""

    def __init__(
        self, incoming: int, outgoing: int, is_tests: bool, on_end: Callable[[], NoReturn]
    ) -> None:
        """`on_end` is called when the other side has ended, or has sent nonsense."""
        self._incoming, self._outgoing = os.fdopen(incoming), os.fdopen(outgoing, "w")
        self._is_tests = is_tests
        self._on_end = on_end
        self._asking = threading.RLock()
        self._own: dict[int, Any] = {}
        self._theirs: dict[int, Any] = {}
        # Copies of the other side's attributes: the owner, the name, the copy, and how it was.
        self._borrowed: list[tuple[Remote, str, Any, Any]] = []

    def ask(self, operation: str, *arguments: Any) -> Any:
        with self._asking:
            self._return_changes()
            self.send(operation, sys.stdout is not sys.__stdout__, *arguments)
            kind, value, printed, *changed = self.listen()
            if operation == "getattr" and _is_mutable(value):
                self._borrowed.append((arguments[0], arguments[1], value, self._encode(value, ())))
        print(printed, end="")
        given = _mutable_arguments(operation, arguments)
        for argument, now in zip(given, changed):  # noqa: B905
            _refill(argument, now)
        if kind == "raised":
            raise value if isinstance(value, Exception) else RuntimeError(value)
        return given[value] if kind == "argument" else value

    def listen(self) -> list[Any]:
        """Answer calls until a result comes."""
        while True:
            try:
                message = list(self._decode(json.loads(self._incoming.readline())))
                operation, is_captured, *arguments = message
            except Exception:
                self._on_end()
            if operation in ("returned", "argument", "raised"):
                return message
            printed, given = io.StringIO(), _mutable_arguments(operation, arguments)
            try:
                with redirect_stdout(printed) if is_captured else nullcontext():
                    value = self._perform(operation, arguments)
                same = [number for number, each in enumerate(given) if each is value]
                answer = ("argument", same[0]) if same else ("returned", value)
            except Exception as error:
                answer = "raised", error
            self.send(*answer, printed.getvalue(), *given)

    def send(self, *message: Any) -> None:
        try:
            self._outgoing.write(json.dumps(self._encode(message, ())) + "\n")
            self._outgoing.flush()
        except OSError:
            self._on_end()

    def _return_changes(self) -> None:
        """So that `node.children.append(child)` changes the node, and not only a copy."""
        borrowed, self._borrowed, kept = self._borrowed, [], []
        for entry in borrowed:
            if (now := self._encode(entry[2], ())) != entry[3]:
                self.ask("refill", *entry[:3])
            # The entry and this call hold it. Anything more is the tests' own reference.
            if sys.getrefcount(entry[2]) > 2:
                kept.append((*entry[:3], now))
        self._borrowed += kept

    def _perform(self, operation: str, arguments: Any) -> Any:
        if self._is_tests and operation in _ON_ATTRIBUTES:
            # From a function or a generator of the tests, attributes lead to their source.
            owner, name = arguments[:2]
            if type(owner).__module__ != "__main__" or name.startswith("_"):
                raise AttributeError(name)
        if operation == "refill":
            return _refill(getattr(*arguments[:2]), arguments[2])
        if operation == "await":
            return import_module("asyncio").run(arguments[0])
        return {**_OPERATIONS, **_COMPARISONS}[operation](*arguments)

    async def _awaited(self, coroutine: Remote) -> Any:
        return self.ask("await", coroutine)

    def _encode(self, value: Any, parents: tuple[int, ...]) -> Any:
        if type(value) is Remote:
            return ["yours", vars(value)["_number"]]
        if value is None or isinstance(value, (bool, float, str)):
            return value
        if isinstance(value, int):
            return int(value) if abs(value) < 2**63 else ["int", hex(value)]
        inside = (*parents, id(value))
        parts = None if id(value) in parents else self._parts_of(value)
        if parts is None:
            self._own[id(value)] = value
            return ["coroutine" if isinstance(value, types.CoroutineType) else "mine", id(value)]
        return [parts[0], *(self._encode(each, inside) for each in parts[1:])]

    def _parts_of(self, value: Any) -> list[Any] | None:
        """What `_decode` makes a copy from. None if the object must stay here."""
        kind = type(value)
        if isinstance(value, type):
            return self._parts_of_type(value)
        if (name := _full_name(kind)) in _VALUES:
            return [name, *_VALUES[name](value)]
        if kind.__module__ == "numpy" and hasattr(value, "tolist"):
            return ["array", value.tolist(), value.dtype.str, value.shape]
        if isinstance(value, Exception):
            return ["error", kind, value.args, str(value)]
        if name in ("builtins.dict_keys", "builtins.dict_items"):
            return [kind.__name__, *value]
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return ["named", value._fields, *value]
        # A copy of the program's own kind of list would lack its methods.
        for name, base in {**_COLLECTIONS, **_MAPPINGS}.items():
            if isinstance(value, base) and kind.__module__ != "solution":
                return [name, *(value.items() if name in _MAPPINGS else value)]
        return None

    def _parts_of_type(self, kind: type) -> list[Any] | None:
        if kind in _BUILT_IN_TYPES.values() or _full_name(kind) in _VALUES:
            return ["type", _full_name(kind)]
        if not issubclass(kind, Exception):
            return None
        if numbers := [number for number, each in self._theirs.items() if each is kind]:
            return ["yours", numbers[0]]
        self._own[id(kind)] = kind
        base = next(each for each in kind.__bases__ if issubclass(each, Exception))
        return ["error type", id(kind), _full_name(kind), base]

    def _decode(self, value: Any) -> Any:
        if isinstance(value, dict):
            raise TypeError("No message holds one.")
        if not isinstance(value, list):
            return value
        name, parts = value[0], list(map(self._decode, value[1:]))
        if name in _COLLECTIONS:
            return _COLLECTIONS[name](parts)
        if name in _MAPPINGS:
            return _MAPPINGS[name](dict(parts))
        if name in _VALUES:
            return _type_named(name)(*parts)
        readers: dict[str, Callable[..., Any]] = {
            "mine": lambda number: self._theirs.setdefault(number, Remote(self, number)),
            "yours": self._own.__getitem__,
            "coroutine": lambda number: self._awaited(Remote(self, number)),
            "int": lambda text: int(text, 16),
            "array": _array,
            "dict_keys": lambda *keys: dict.fromkeys(keys).keys(),
            "dict_items": lambda *items: dict(items).items(),
            "named": lambda fields, *items: collections.namedtuple("Result", fields)(*items),
            "type": _type_named,
            "error type": lambda n, *rest: self._theirs.setdefault(n, _error_type(*rest)),
            "error": _error,
        }
        return readers[name](*parts)


def _full_name(kind: type) -> str:
    return f"{kind.__module__.partition('._')[0]}.{kind.__name__}"


def _type_named(name: str) -> Any:
    module, _, own = name.rpartition(".")
    return getattr(import_module(module), own) if name in _VALUES else _BUILT_IN_TYPES[own]


def _array(rows: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    return import_module("numpy").array(rows, dtype).reshape(shape)[()]


def _error_type(name: str, base: Any) -> Any:
    """A library's own class if this side has loaded that, and else one that stands for it."""
    module, _, own = name.rpartition(".")
    is_library = module not in ("solution", "__main__") and module in sys.modules
    found = vars(sys.modules[module]).get(own) if is_library else None
    if isinstance(found, type) and issubclass(found, Exception):
        return found
    if not issubclass(base, Exception):
        raise TypeError("Only an Exception may cross.")
    return type(own, (base,), {"__str__": lambda self: getattr(self, "text_elsewhere", "")})


def _error(kind: Any, arguments: tuple[Any, ...], text: str) -> Exception:
    if not issubclass(kind, Exception):
        raise TypeError("Only an Exception may cross.")
    error: Exception = kind.__new__(kind)
    error.args = arguments
    vars(error)["text_elsewhere"] = text
    return error


def _is_mutable(value: Any) -> bool:
    is_array = _full_name(type(value)) == "numpy.ndarray"
    return is_array or isinstance(value, (list, dict, set, bytearray, collections.deque))


def _mutable_arguments(operation: str, arguments: Any) -> list[Any]:
    given = [*arguments[1], *arguments[2].values()] if operation == "call" else []
    return list(filter(_is_mutable, given))


def _refill(container: Any, now: Any) -> None:
    if not _is_mutable(now):
        return
    if hasattr(container, "dtype"):
        container[...] = now
    else:
        container.clear()
        (container.update if isinstance(container, (dict, set)) else container.extend)(now)
