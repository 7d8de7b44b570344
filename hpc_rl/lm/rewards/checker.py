"""Inside the sandbox: runs the tests on standard input against solution.py. Status 0 is a pass.

The program runs in a child process, forked before the tests are read, so it can neither see them
nor choose the exit status. `peer.py` carries the calls between the two.

It imports only the standard library, and an image may have an older Python than hpc-rl needs.
"""

from __future__ import annotations

import builtins
import ctypes
import json
import os
import signal
import sys
import types
from importlib import import_module

TYPE_CHECKING = False  # typing is slow to import.
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from hpc_rl.lm.rewards.peer import Peer, Remote
else:
    from peer import Peer, Remote

_FAILED, _MISSING_PACKAGE = 1, 3
_PR_SET_DUMPABLE = 4


class _Names(dict):  # type: ignore[type-arg]
    """Python's own names, and behind them the program's, which so can't replace `abs`."""

    program: Any
    modules: list[str]

    def __missing__(self, name: str) -> Any:
        found = getattr(self.program, name, self)
        # The program's `math.isclose` would be told the expected value.
        if name in self.modules and (found is self or isinstance(found, Remote)):
            return self.setdefault(name, import_module(name))
        if found is self:
            raise KeyError(name)
        return found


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


def _run_tests(peer: Peer) -> NoReturn:
    kind, program = peer.listen()[:2]
    if kind != "returned":
        _exit(_FAILED, str(program))
    source, calls, modules, replaced = json.load(sys.stdin)
    names = _Names({name: each for name, each in vars(builtins).items() if name not in replaced})
    names.program, names.modules = program, modules
    solution = sys.modules["solution"] = types.ModuleType("solution")
    solution.__getattr__ = lambda name: _public(program, name)  # type: ignore[method-assign]
    tests = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(tests).update(__builtins__=names, __file__="tests.py")
    try:
        have_run = _make_runners_strict(source)
        try:
            exec(compile(source, "tests.py", "exec", dont_inherit=True), vars(tests))
        except SystemExit as ending:  # Only the tests can raise it here, as unittest.main() does.
            if ending.code and "unittest" not in source:
                raise
        exec("\n".join(calls), vars(tests))
        for each in list(vars(tests).values()):
            if isinstance(each, type) and each.__module__ == "__main__" and each not in have_run:
                _run_test_class(each)
    except BaseException as error:
        frames, place = error.__traceback__, "the tests"
        while frames:
            if frames.tb_frame.f_code.co_filename == "tests.py":
                place = f"line {frames.tb_lineno} of the tests"
            frames = frames.tb_next
        is_ours = isinstance(error, ModuleNotFoundError) and not hasattr(error, "text_elsewhere")
        reason = f"{place}: {type(error).__name__}: {error}".rstrip(": ")
        _exit(_MISSING_PACKAGE if is_ours else _FAILED, reason)
    _exit(0)


def _make_runners_strict(source: str) -> set[type]:
    """A label's own runner might only print a failure. Returns the classes that it has run."""
    have_run: set[type] = set()
    if "pytest" in source and "main" in source:
        # It would load a conftest.py that the program wrote. We run the tests in its place.
        vars(import_module("pytest"))["main"] = lambda *_, **__: 0
    if "unittest" in source:

        def fail(_: object, test: object, *details: Any) -> None:
            if error := details[-1]:
                _exit(_FAILED, f"{test}: {error[0].__name__}: {error[1]}")

        result = import_module("unittest").TestResult
        result.addError = result.addFailure = result.addSubTest = fail
        result.stopTest = lambda _, test: have_run.add(type(test))
    return have_run


def _run_test_class(kind: Any) -> None:
    unittest = sys.modules.get("unittest")
    if unittest and issubclass(kind, unittest.TestCase):
        unittest.defaultTestLoader.loadTestsFromTestCase(kind).run(unittest.TestResult())
    elif kind.__name__.startswith("Test"):
        getattr(kind, "setup_class", bool)()
        for name in filter(lambda name: name.startswith("test"), dir(kind)):
            method = getattr(case := kind(), name)
            if set_up := getattr(case, "setup_method", None):
                set_up(*[method][: set_up.__code__.co_argcount - 1])
            if callable(method):
                method()


def _public(program: Any, name: str) -> Any:
    """An attribute of the module `solution`, from which tests may import."""
    if name == "__all__":
        return [each for each in dir(program) if each[0] != "_" and each not in vars(builtins)]
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(program, name)


def _after_program(child: int, pipe: int) -> NoReturn:
    """The program has ended. No `except` in the tests may turn that into a pass."""
    os.close(pipe)
    number = os.waitpid(child, 0)[1] & 127
    if number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        # The sandbox looks whether the whole job was given notice.
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
    _exit(_FAILED, "The program ended before its tests did.")


def _exit(status: int, reason: str = "") -> NoReturn:
    try:
        print(*reason.splitlines()[:1], sep="", file=sys.__stderr__, flush=True)
        sys.stdout.flush()
    finally:
        os._exit(status)


def _main() -> None:
    # The program can write modules into this file's folder.
    del sys.path[0]
    # Otherwise it could read this process's memory and standard input through /proc.
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    (from_tests, to_program), (from_program, to_tests) = os.pipe(), os.pipe()
    child = os.fork()
    for pipe in (from_tests, to_tests) if child else (from_program, to_program):
        os.close(pipe)
    if child:
        _run_tests(Peer(from_program, to_program, True, lambda: _after_program(child, to_program)))
    _run_program(Peer(from_tests, to_tests, False, lambda: _exit(0)))


if __name__ == "__main__":
    _main()
