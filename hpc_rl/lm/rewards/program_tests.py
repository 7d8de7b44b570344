"""Reading a label as the tests of a program: Python with asserts, or cases of input and output."""

import ast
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
    # The standard modules that it uses, perhaps counting on the program to import them.
    modules: list[str]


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
    """One case, or a list of inputs with a list of outputs, as APPS and TACO have them."""
    if label.get("fn_name"):
        raise ValueError(
            f"The label's cases are calls of {label['fn_name']}, and not standard input. "
            "Write them as asserts."
        )
    inputs, outputs = value_at(label, "inputs"), value_at(label, "outputs")
    if not (isinstance(inputs, list) and isinstance(outputs, list)):
        return [label]
    if len(inputs) != len(outputs):
        raise ValueError(f"The label has {len(inputs)} inputs, but {len(outputs)} outputs.")
    return [{"input": given, "output": due} for given, due in zip(inputs, outputs, strict=True)]


def _case(case: Any, number: int) -> Case:
    given, due = value_at(case, "input"), value_at(case, "output")
    if given is ABSENT or due is ABSENT or due is None:
        raise ValueError(
            f"Case {number} of the label, {reprlib.repr(case)}, needs an input and an output. "
            f"{_FORMS}"
        )
    return Case(_text(given), _text(due))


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
    defined = {node.name: node for node in tree.body if isinstance(node, _Definition)}
    run = _reached((node for node in tree.body if not isinstance(node, _Definition)), defined)
    calls = [
        call
        for node in defined.values()
        if node not in run and (call := _call_of(node, entry_point))
    ]
    run += _reached(ast.parse("\n".join(calls)).body, defined)
    if not any(_can_fail(node) for each in run for node in ast.walk(each)):
        fix = _FORMS
        if "check" in defined and defined["check"] not in run:
            fix = "It never calls its check(). Add the call, or a column entry_point."
        raise ValueError(f"The label {reprlib.repr(source)} holds no test that runs. {fix}")
    owners = (node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    modules = {owner.id for owner in owners if isinstance(owner, ast.Name)}
    return Asserts("\n".join([source, *calls]), sorted(modules & sys.stdlib_module_names))


def _call_of(node: _Definition, entry_point: Any) -> str | None:
    """The statement that runs a test in the manner of HumanEval, pytest or unittest."""
    if isinstance(node, ast.ClassDef):
        is_unittest = any(ast.unparse(base).endswith("TestCase") for base in node.bases)
        if is_unittest or node.name.startswith("Test"):
            return f"__run_tests__({node.name})"
    elif node.name == "check" and len(node.args.args) == 1:
        if isinstance(entry_point, str) and entry_point.strip():
            return f"check({entry_point.strip()})"
    elif node.name.startswith("test"):
        if isinstance(node, ast.AsyncFunctionDef) or len(node.args.args) > len(node.args.defaults):
            raise ValueError(
                f"The label's {node.name} is async or takes arguments, so only pytest could run "
                "it. Call it in the label."
            )
        return f"{node.name}()"
    return None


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
