"""Inside the sandbox: runs the tests on standard input against solution.py. Status 0 is a pass.

The program runs in a child process, forked before the tests are read, so it can neither see them
nor choose the exit status. The tests call it through a pipe. Plain data is copied, and any other
object stays in its process behind a `Remote`. So a result can't be made equal to everything, and
an expected value is never sent to the program.

It imports only the standard library, and an image may have an older Python than hpc-rl needs.
"""

from __future__ import annotations

import sys

if __name__ == "__main__":
    # The program can write modules into this file's folder.
    del sys.path[0]

import builtins
import collections
import ctypes
import json
import operator
import os
import signal
import types
from collections.abc import Callable
from importlib import import_module

TYPE_CHECKING = False  # typing is slow to import.
if TYPE_CHECKING:
    from typing import Any, NoReturn

_FAILED, _MISSING_PACKAGE = 1, 3
_PR_SET_DUMPABLE = 4
# A subclass is copied as the first of these that it has as a base.
_COLLECTIONS: dict[str, Any] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)
}
_MAPPINGS: dict[str, Any] = {
    kind.__name__: kind for kind in (collections.Counter, collections.OrderedDict, dict)
}
_TYPES = {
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


class Remote:
    """An object of the other process."""

    def __init__(self, peer: Peer, number: int) -> None:
        vars(self).update(_peer=peer, _number=number)


def _forward(name: str) -> Callable[..., Any]:
    def method(self: Remote, *arguments: Any, **keywords: Any) -> Any:
        if name in _COMPARISONS and not isinstance(arguments[0], Remote):
            return NotImplemented
        # The third argument of __exit__ is a traceback, which leads to the tests' source.
        given = (arguments, keywords) if name == "call" else arguments
        return vars(self)["_peer"].ask(name, self, *given[: 2 if name == "exit" else None])

    return method


for _name in (*_OPERATIONS, *_COMPARISONS):
    setattr(Remote, f"__{_name.rstrip('_')}__", _forward(_name))


class Peer:
    """One end of the pipe. While either side waits for an answer, it answers the other's calls."""

    def __init__(self, incoming: int, outgoing: int, child: int = 0) -> None:
        """`child` is the program's process, on the side of the tests."""
        self._incoming, self._outgoing = os.fdopen(incoming), os.fdopen(outgoing, "w")
        self._child = child
        self._own: dict[int, Any] = {}
        self._theirs: dict[int, Any] = {}

    def ask(self, operation: str, *arguments: Any) -> Any:
        self.send(operation, *arguments)
        kind, value, *changed = self.listen()
        # A call may have changed its arguments in place.
        for given, now in zip(_mutable(operation, arguments), changed):  # noqa: B905
            if type(given) is type(now) or isinstance(given, dict):
                given.clear()
                (given.update if isinstance(given, (dict, set)) else given.extend)(now)
        if kind == "raised":
            raise value if isinstance(value, Exception) else RuntimeError(value)
        return value

    def listen(self) -> list[Any]:
        """Answer calls until a result comes."""
        while True:
            try:
                operation, *arguments = message = self._decode(
                    json.loads(self._incoming.readline())
                )
            except Exception:
                self._lost()
            if operation in ("returned", "raised"):
                return list(message)
            try:
                answer = "returned", self._perform(operation, arguments)
            except Exception as error:
                answer = "raised", error
            self.send(*answer, *_mutable(operation, arguments))

    def send(self, *message: Any) -> None:
        try:
            self._outgoing.write(json.dumps(self._encode(message, ())) + "\n")
            self._outgoing.flush()
        except OSError:
            self._lost()

    def _perform(self, operation: str, arguments: Any) -> Any:
        if self._child and operation in ("getattr", "setattr"):
            # From a function or a generator of the tests, attributes lead to their source.
            is_theirs = type(arguments[0]).__module__ == "__main__"
            if not is_theirs or isinstance(arguments[0], Remote) or arguments[1].startswith("_"):
                raise AttributeError(arguments[1])
        return {**_OPERATIONS, **_COMPARISONS}[operation](*arguments)

    def _lost(self) -> NoReturn:
        """The other side has ended. No `except` in the tests may turn that into a pass."""
        if not self._child:
            _exit(0)
        self._outgoing.buffer.close()
        number = os.waitpid(self._child, 0)[1] & 127
        if number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            # The sandbox looks whether the whole job was given notice.
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
        _exit(_FAILED, "The program ended before its tests did.")

    def _encode(self, value: Any, parents: tuple[int, ...]) -> Any:
        kind, inside = type(value), (*parents, id(value))
        if kind is Remote:
            return ["yours", vars(value)["_number"]]
        if value is None or isinstance(value, (bool, float, str)):
            return value
        if isinstance(value, int):
            return int(value) if abs(value) < 2**63 else ["int", hex(value)]
        if kind.__module__ == "numpy" and hasattr(value, "tolist"):
            plain = self._encode(value.tolist(), inside)
            return ["array", plain] if value.shape else plain
        if (name := f"{kind.__module__}.{kind.__name__}") in _VALUES:
            return [name, *(self._encode(each, inside) for each in _VALUES[name](value))]
        if isinstance(value, Exception):
            return ["error", self._encode(kind, inside), str(value)]
        # A copy of the program's own kind of list would lack its methods.
        is_plain = kind.__module__ != "solution" or isinstance(value, tuple)
        for name, base in {**_COLLECTIONS, **_MAPPINGS}.items():
            if isinstance(value, base) and is_plain and id(value) not in parents:
                items = value.items() if name in _MAPPINGS else value
                fields = ["named", value._fields] if hasattr(value, "_fields") else [name]
                return [*fields, *(self._encode(item, inside) for item in items)]
        if isinstance(value, type) and value in _TYPES.values():
            return ["type", value.__name__]
        for number, mirror in self._theirs.items() if isinstance(value, type) else ():
            if mirror is value:
                return ["yours", number]
        self._own[id(value)] = value
        if isinstance(value, type) and issubclass(value, Exception):
            base = next(each for each in value.__bases__ if issubclass(each, Exception))
            return ["error type", id(value), value.__name__, self._encode(base, inside)]
        return ["mine", id(value)]

    def _decode(self, value: Any) -> Any:
        if not isinstance(value, list):
            if isinstance(value, dict):
                raise TypeError("No message holds one.")
            return value
        name, *rest = value
        if name == "named":
            return collections.namedtuple("Result", rest[0])(*map(self._decode, rest[1:]))
        parts = list(map(self._decode, rest))
        if name in _COLLECTIONS:
            return _COLLECTIONS[name](parts)
        if name in _MAPPINGS:
            return _MAPPINGS[name](dict(parts))
        if name in _VALUES:
            module, _, kind = name.partition(".")
            return getattr(import_module(module), kind)(*parts)
        if name == "mine":
            return self._theirs.setdefault(parts[0], Remote(self, parts[0]))
        if name == "error type" and issubclass(parts[2], Exception):
            return self._theirs.setdefault(parts[0], type(parts[1], (parts[2],), {}))
        if name == "error" and issubclass(parts[0], Exception):
            error = parts[0].__new__(parts[0])
            error.args, error.is_the_programs = (parts[1],), True
            return error
        readers: dict[str, Callable[[Any], Any]] = {
            "yours": self._own.__getitem__,
            "type": _TYPES.__getitem__,
            "int": lambda text: int(text, 16),
            "array": lambda rows: import_module("numpy").array(rows),
        }
        return readers[name](*parts)


def _mutable(operation: str, arguments: Any) -> list[Any]:
    given = [*arguments[1], *arguments[2].values()] if operation == "call" else []
    return [each for each in given if isinstance(each, (list, dict, set, bytearray))]


class _Names(dict):  # type: ignore[type-arg]
    """Python's own names, and behind them the program's, which so can't replace `abs`."""

    program: Any

    def __missing__(self, name: str) -> Any:
        try:
            return getattr(self.program, name)
        except AttributeError:
            raise KeyError(name) from None


def _run_program(peer: Peer) -> NoReturn:
    """Its name is not `__main__`, so an example or an `input()` under that guard doesn't run."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.argv[:] = ["solution.py"]
    module = sys.modules["solution"] = types.ModuleType("solution")
    try:
        with open("solution.py", encoding="utf-8") as file:
            exec(compile(file.read(), "solution.py", "exec", dont_inherit=True), vars(module))
        peer.send("returned", module)
        peer.listen()
    except Exception as error:
        peer.send("raised", f"{type(error).__name__}: {error}")
    finally:
        _exit(0)


def _run_test_class(kind: Any) -> None:
    import unittest

    if issubclass(kind, unittest.TestCase):
        unittest.defaultTestLoader.loadTestsFromTestCase(kind).debug()
    else:
        for name in filter(lambda name: name.startswith("test"), dir(kind)):
            getattr(kind(), name)()


def _run_tests(peer: Peer) -> NoReturn:
    modules, sys.argv[1:] = sys.argv[1:], []
    kind, program = peer.listen()[:2]
    if kind != "returned":
        _exit(_FAILED, str(program))
    names = _Names(vars(builtins), __run_tests__=_run_test_class)
    names.program = program
    solution = sys.modules["solution"] = types.ModuleType("solution")
    solution.__getattr__ = lambda name: _public(program, name)  # type: ignore[method-assign]
    tests = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(tests).update({name: import_module(name) for name in modules}, __builtins__=names)
    try:
        exec(compile(sys.stdin.read(), "tests.py", "exec", dont_inherit=True), vars(tests))
    except SystemExit as error:  # Only the tests can raise it here, as unittest.main() does.
        _exit(_FAILED if error.code else 0, "The tests failed." if error.code else "")
    except BaseException as error:
        is_ours = isinstance(error, ModuleNotFoundError) and not hasattr(error, "is_the_programs")
        frames, line = error.__traceback__, 0
        while frames:
            line = frames.tb_lineno if frames.tb_frame.f_globals is vars(tests) else line
            frames = frames.tb_next
        reason = f"line {line} of the tests: {type(error).__name__}: {error}".rstrip(": ")
        _exit(_MISSING_PACKAGE if is_ours else _FAILED, reason)
    _exit(0)


def _public(program: Any, name: str) -> Any:
    """An attribute of the module `solution`, from which tests may import."""
    if name == "__all__":
        return [each for each in dir(program) if each[0] != "_" and each not in vars(builtins)]
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(program, name)


def _exit(status: int, reason: str = "") -> NoReturn:
    try:
        print(*reason.splitlines()[:1], sep="", file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def _main() -> None:
    # Otherwise the program could read this process's memory and standard input through /proc.
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    (from_tests, to_program), (from_program, to_tests) = os.pipe(), os.pipe()
    child = os.fork()
    for pipe in (from_tests, to_tests) if child else (from_program, to_program):
        os.close(pipe)
    if child:
        _run_tests(Peer(from_program, to_program, child))
    _run_program(Peer(from_tests, to_tests))


if __name__ == "__main__":
    _main()
