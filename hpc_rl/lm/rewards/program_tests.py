"""Reading a label as the tests of a program: Python with asserts, or cases of input and output."""

import ast
import builtins
import json
import reprlib
import sys
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from hpc_rl.lm.data.columns import ABSENT, value_at

MAX_SOURCE_CHARACTERS = 2_000_000
_FORMS = 'Give Python with asserts, or a list of cases such as {"input": "1 2", "output": "3"}.'
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class Case(NamedTuple):
    """What a program gets on its standard input, and must print."""

    input: str
    output: str


class Asserts(NamedTuple):
    """Python that raises unless the program is right."""

    source: str
    # The calls of the test functions that it only defines. Test classes are found when it runs.
    calls: list[str]
    # The standard modules that it uses, perhaps counting on the program to import them.
    modules: list[str]
    # Python's own names that stand for the program's, as in a task to write `sum`.
    replaced: list[str]


def tests_in(label: Any, columns: Mapping[str, Any]) -> Asserts | list[Case]:
    """`columns` is the rest of the row. Raises ValueError for a label that would test nothing."""
    if isinstance(label, str) and label.lstrip().startswith(("[", "{")):
        # A table holds a list as its JSON.
        with suppress(ValueError, RecursionError):
            label = json.loads(label)
    if isinstance(label, list) and label and all(isinstance(line, str) for line in label):
        label = "\n".join(label)
    if isinstance(label, str):
        return _asserts(label, columns.get("entry_point"))
    if isinstance(label, Mapping):
        label = _listed(label)
    if not (isinstance(label, list) and label):
        raise ValueError(f"The label {reprlib.repr(label)} holds no tests. {_FORMS}")
    return [_case(each, number) for number, each in enumerate(label, 1)]


def _listed(label: Mapping[str, Any]) -> list[Any]:
    """One case, or a list of inputs with a list of outputs, as APPS and CodeContests have them."""
    _refuse_calls(label)
    for names in (("inputs", "outputs"), ("input", "output")):
        inputs, outputs = (value_at(label, name) for name in names)
        if isinstance(inputs, list) and isinstance(outputs, list):
            if len(inputs) != len(outputs):
                raise ValueError(f"The label has {len(inputs)} inputs, but {len(outputs)} outputs.")
            return [{"input": a, "output": b} for a, b in zip(inputs, outputs, strict=True)]
    return [label]


def _case(case: Any, number: int) -> Case:
    given, due = value_at(case, "input"), value_at(case, "output")
    if given is ABSENT or due is ABSENT or due is None:
        raise ValueError(
            f"Case {number} of the label, {reprlib.repr(case)}, needs an input and an output. "
            f"{_FORMS}"
        )
    _refuse_calls(case)
    return Case(_text(given), _text(due))


def _refuse_calls(case: Mapping[str, Any]) -> None:
    kinds = (case.get("testtype"), case.get("type"))
    if case.get("fn_name") or "functional" in kinds or "function_call" in kinds:
        raise ValueError(
            f"The label's cases are calls of {case.get('fn_name') or 'a function'}, and not "
            "standard input. Write them as asserts."
        )


def _text(value: Any) -> str:
    lines = value if isinstance(value, list) else [] if value is None else [value]
    return "\n".join(map(str, lines)).replace("\r\n", "\n").removesuffix("\n") + "\n"


def _asserts(source: str, entry_point: Any) -> Asserts:
    """Tests that the label only defines are called, or every program would pass."""
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise ValueError(f"The label's tests have over {MAX_SOURCE_CHARACTERS:,} characters.")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"The label is not Python ({error}). {_FORMS}") from None
    _refuse_what_cannot_run(tree)
    entry_point = entry_point.strip() if isinstance(entry_point, str) else ""
    defined = {node.name: node for node in tree.body if isinstance(node, _Definition)}
    starts = (n for n in tree.body if not isinstance(n, _Definition) or _is_test_class(n, defined))
    run = _reached(starts, defined)
    calls = [
        c for node in defined.values() if node not in run and (c := _call_of(node, entry_point))
    ]
    added = ast.parse("\n".join(calls))
    run += _reached(added.body, defined)
    if not any(_can_fail(node) for each in run for node in ast.walk(each)):
        fix = _FORMS
        if "check" in defined and defined["check"] not in run:
            fix = "It never calls its check(). Add the call, or a column entry_point."
        raise ValueError(f"The label {reprlib.repr(source)} holds no test that runs. {fix}")
    nodes = [*ast.walk(tree), *ast.walk(added)]
    owners = {
        n.value.id for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.value, ast.Name)
    }
    modules = owners & sys.stdlib_module_names
    replaced = {entry_point} & vars(builtins).keys() or _built_ins_under_test(nodes, modules)
    return Asserts(source, calls, sorted(modules), sorted(replaced))


def _refuse_what_cannot_run(tree: ast.Module) -> None:
    methods = (each for node in tree.body if isinstance(node, ast.ClassDef) for each in node.body)
    for node, own in [*((each, 0) for each in tree.body), *((each, 1) for each in methods)]:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith(
            "test"
        ):
            is_called = any(isinstance(n, ast.Name) and n.id == node.name for n in ast.walk(tree))
            needs = len(node.args.args) - len(node.args.defaults) > own
            is_special = needs or isinstance(node, ast.AsyncFunctionDef)
            if is_special and not is_called:
                raise ValueError(
                    f"The label's {node.name} is async or takes arguments, so only pytest could "
                    "run it. Call it in the label."
                )
    for each in ast.walk(tree):
        if isinstance(each, ast.Call) and "patch" in ast.unparse(each.func).split("."):
            raise ValueError(
                "The label's tests patch names, which can't reach the program in its own process. "
                "Pass the values as arguments, or give cases of input and output."
            )


def _is_test_class(node: ast.stmt, defined: Mapping[str, _Definition], depth: int = 0) -> bool:
    if not isinstance(node, ast.ClassDef) or depth > len(defined):
        return False
    bases = list(map(ast.unparse, node.bases))
    inherits = any(_is_test_class(defined[b], defined, depth + 1) for b in bases if b in defined)
    return inherits or node.name.startswith("Test") or any(b.endswith("TestCase") for b in bases)


def _call_of(node: _Definition, entry_point: str) -> str | None:
    """The statement that runs a test in the manner of HumanEval or pytest."""
    if isinstance(node, ast.ClassDef) or any(
        "fixture" in ast.unparse(d) for d in node.decorator_list
    ):
        return None
    if node.name == "check" and len(node.args.args) == 1:
        return f"check({entry_point})" if entry_point else None
    return f"{node.name}()" if node.name.startswith("test") else None


def _built_ins_under_test(nodes: list[ast.AST], modules: set[str]) -> set[str]:
    """If the tests use no other name of the program's, those that their asserts call first."""
    used, bound = set[str](), {*vars(builtins), *modules}
    for node in nodes:
        match node:
            case ast.Name(name, ast.Load()):
                used.add(name)
            case ast.ImportFrom("solution") | ast.alias("solution"):
                return set()
            case ast.Name(name) | ast.arg(name) | ast.FunctionDef(name) | ast.ClassDef(name):
                bound.add(name)
            case ast.alias(name, other):
                bound.add(other or name.partition(".")[0])
    if used - bound or used & {"eval", "exec", "globals"}:
        return set()
    tested = (getattr(n.test, "left", n.test) for n in nodes if isinstance(n, ast.Assert))
    called = {ast.unparse(each.func) for each in tested if isinstance(each, ast.Call)}
    if not (replaced := called & vars(builtins).keys()):
        raise ValueError("The label's tests never use the program, so any program would pass.")
    return replaced


def _reached(statements: Iterable[ast.stmt], defined: Mapping[str, _Definition]) -> list[ast.stmt]:
    """The statements, with the functions and classes that they name, and those that these do."""
    found = list(statements)
    for statement in found:
        names = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
        found += [defined[name] for name in names & defined.keys() if defined[name] not in found]
    return found


def _can_fail(node: ast.AST) -> bool:
    called = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""
    return isinstance(node, ast.Assert | ast.Raise) or called.startswith(("assert", "raises"))
