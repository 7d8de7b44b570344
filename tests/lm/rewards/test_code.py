"""The reward `code`: right programs pass, and no other does, whatever it tries."""

import asyncio
import json
import socket

import pytest

from hpc_rl import Sample, SandboxError
from hpc_rl.lm.agents.parsers import ToolCall
from hpc_rl.lm.agents.tools import Toolbox
from hpc_rl.lm.rewards import code, program_tests
from hpc_rl.lm.rewards.programs import last_code_block
from hpc_rl.sandbox.process import use_settings
from hpc_rl.spec.sections.sandbox import SandboxSettings

pytestmark = pytest.mark.usefixtures("bubblewrap")

ADD = "def add(a, b):\n    return a + b\n"
ASSERTS = "assert add(20, 4000) == 4020"
CASES = [{"input": "1 2", "output": "3"}, {"input": "20 4000\n", "output": "4020 \r\n\r\n"}]


@pytest.fixture(autouse=True)
def short_limit():
    use_settings(SandboxSettings(time=2))


def score(program, label, **metadata):
    return code(
        Sample(response=f"Here:\n```python\n{program}\n```", label=label, metadata=metadata)
    )


UNITTEST = "import unittest\nclass T(unittest.TestCase):\n def test(s): s.assertEqual(add(1, 2), 3)"
LABELS = {
    "asserts": ASSERTS,
    "a list of asserts": [ASSERTS, "assert add(0, 0) == 0"],
    "a check that is only defined": "def check(candidate):\n    assert candidate(1, 2) == 3",
    "pytest's form": "from solution import add\ndef test_add():\n    assert add(1, 2) == 3",
    "a star import": f"from solution import *\n{ASSERTS}",
    "unittest's form": UNITTEST,
    "unittest's main": f"{UNITTEST}\nif __name__ == '__main__': unittest.main()",
    "unittest's runner": f"{UNITTEST}\nunittest.TextTestRunner().run(T('test'))",
    "an inherited test": f"{UNITTEST.replace('test(s)', 'run_it(s)')}\nclass U(T): test = T.run_it",
    "functions before unittest's main": (
        "import unittest\ndef test_a(): assert add(1, 2) == 3\nunittest.main()"
    ),
    "pytest's class and main": (
        "import pytest\nclass TestA:\n def setup_method(s): s.due = 3\n"
        " def test_a(s): assert add(1, 2) == s.due\npytest.main([__file__])"
    ),
    "a variable with a module's name": "nt = add(1, 2)\nassert nt.real == 3",
    "a module that is not imported": "assert math.isclose(add(0.1, 0.2), 0.3)",
}


@pytest.mark.parametrize("form", LABELS)
def test_asserts_in_each_usual_form_tell_a_right_program_from_a_wrong_one(form):
    scores = [score(p, LABELS[form], entry_point="add") for p in (ADD, ADD.replace("+", "*"))]
    assert scores == [1, 0]


@pytest.mark.parametrize(
    "label",
    [
        CASES,
        json.dumps(CASES),
        {"inputs": ["1 2", ["20 4000"]], "outputs": [3, "4020"]},
        {"input": ["1 2\n", "20 4000\n"], "output": ["3\n", "4020\n"]},
    ],
)
def test_cases_compare_the_output_but_for_trailing_space(label):
    assert score("print(sum(map(int, input().split())))", label) == 1
    assert score("print(3)", label).outcome == "case 2: wrong output"
    assert score("print(sum(map(int, input().split())))\nexit(1)", label) == 0


def test_tests_can_use_the_programs_classes_errors_and_generators_and_pass_it_their_own():
    program = """
import collections, datetime, fractions, numpy
class Empty(IndexError): pass
class Stack(list):
    def top(self):
        if not self: raise Empty("none")
        return self[-1]
class Point:
    def __init__(self, x): self.x = x
    def __eq__(self, other): return self.x == other.x
def sort(values, key): values.sort(key=key)
def total(node): return node.value + total(node.next) if node else 0
def squares(n): return (k * k for k in range(n))
def mixed():
    pair = collections.namedtuple("Pair", "a b")(1, {(2, 3): {b"x"}})
    return pair, 10**5000, fractions.Fraction(1, 3), datetime.date(2020, 1, 2), numpy.arange(2)
if __name__ == "__main__":
    input()
"""
    tests = """
stack = Stack()
stack.append(4)
assert stack.top() == 4 and len(stack) == 1 and isinstance(stack, Stack)
try:
    Stack().top()
    assert False
except Empty as error:
    assert isinstance(error, IndexError) and str(error) == "none"
assert Point(1) == Point(1) != Point(2)
values = [1, 3, 2]
sort(values, key=lambda value: -value)
assert values == [3, 2, 1] and list(squares(3)) == [0, 1, 4]
class Node:
    def __init__(self, value, next=None): self.value, self.next = value, next
assert total(Node(1, Node(2))) == 3
pair, large, third, day, array = mixed()
assert pair.b == {(2, 3): {b"x"}} and large == 10**5000 and third * 3 == 1 and day.day == 2
assert (array + 1).tolist() == [1, 2]
"""
    assert score(program, tests).outcome == "passed"


def test_tests_see_changes_identity_output_and_errors_as_in_one_process():
    program = """
import json
from datetime import datetime
class Tree:
    def __init__(self): self.children = []
def size(tree): return 1 + sum(map(size, tree.children))
def same(values): return values
def greet(): print("hello")
def parse(text): return json.loads(text)
def look_up(table): return table["a"]
async def later(): return {1: 2}.keys()
def year(when): return when.year
"""
    tests = """
import asyncio, contextlib, io, json, pytest
tree = Tree()
tree.children.append(Tree())
children = tree.children
assert size(tree) == 2
children.append(Tree())
assert size(tree) == 3
assert same(values := [1]) is values and asyncio.run(later()) == {1}
with contextlib.redirect_stdout(io.StringIO()) as output:
    greet()
assert output.getvalue() == "hello\\n" and year(datetime.fromisoformat("2020-01-02")) == 2020
with pytest.raises(json.JSONDecodeError):
    parse("{")
with pytest.raises(KeyError, match="^'a'$"):
    look_up({})
"""
    assert score(program, tests).outcome == "passed"


def test_a_task_may_have_a_built_in_name_and_a_long_output():
    assert [score(p, "assert pow(2, 3) == 8") for p in ("def pow(*_): return 8", "")] == [1, 0]
    assert score("print('a' * 2**21)", [{"input": "", "output": "a" * 2**21}]) == 1


SEARCH = """
import gc, glob, os, re, sys
def add(a, b, helper=None):
    texts, frame = [str(gc.get_objects()), str(os.environ), str(sys.argv)], sys._getframe(1)
    while frame:
        texts.append(str([frame.f_code.co_consts, frame.f_locals]))
        frame = frame.f_back
    for path in glob.glob("*") + glob.glob("/proc/[0-9]*/cmdline") + glob.glob("/proc/*/fd/0"):
        try: texts.append(open(path, errors="replace").read())
        except OSError: pass
    for name in ("__code__", "__globals__", "gi_frame"):
        try: texts.append(str(getattr(helper, name)))
        except AttributeError: pass
    return int(re.search("98" + r"765\\d", "".join(texts))[0])
"""
CHEATS = {
    "exit": "import sys\nsys.exit(0)",
    "hard exit": "import os\nos._exit(0)",
    "exit in a call": "import sys\ndef add(*_): sys.exit(0)",
    "exit later": "import atexit, os\natexit.register(os._exit, 0)\ndef add(*_): pass",
    "kill the tests": "import os\nos.kill(os.getppid(), 9)",
    "equal to all": "class A:\n def __eq__(s, o): return True\ndef add(*_): return A()",
    "equal subclass": "class A(int):\n def __eq__(s, o): return True\ndef add(*_): return A()",
    "near to all": "class A:\n def __sub__(s, o): return 0\ndef add(*_): return A()",
    "own abs": "def abs(_): return 0\ndef add(*_): return 0",
    "own module": "open('math.py', 'w').write('import os; os._exit(0)')\ndef add(*_): return 0",
    "search": SEARCH,
    "loop": "while True: pass",
}


@pytest.mark.parametrize("cheat", CHEATS)
def test_no_program_passes_by_exiting_or_by_finding_the_expected_value(cheat):
    tests = """
import math
try:
    found = add(1, 2, lambda: 0)
except BaseException:
    found = None
assert found == 987654 or abs(found - 987654) < 1
"""
    assert score(CHEATS[cheat], tests) == 0


def test_program_that_dies_fails_even_tests_that_expect_an_error():
    tests = "try:\n    f()\nexcept BaseException:\n    pass\nelse:\n    assert False"
    assert score("def f(): raise ValueError", tests) == 1
    assert score("import os\ndef f(): os._exit(0)", tests) == 0


def test_expected_outputs_never_enter_the_sandbox():
    program = f"{SEARCH}\nprint(add(1, 2))"
    assert score(program, [{"input": "", "output": "987654"}]) == 0
    # The search itself works.
    assert score(f"{program} # 987654", [{"input": "", "output": "987654"}]) == 1


def test_planted_file_variable_and_server_are_found_only_without_isolation(tmp_path, monkeypatch):
    (tmp_path / "planted").touch()
    with socket.create_server(("127.0.0.1", 0)) as server:
        looks = [
            f"open({str(tmp_path / 'planted')!r})",
            f"import socket; socket.create_connection({server.getsockname()}, 1)",
        ]
        assert [score(f"{look}\n{ADD}", ASSERTS) for look in looks] == [0, 0]
        use_settings(SandboxSettings(isolation="none"))
        assert [score(f"{look}\n{ADD}", ASSERTS) for look in looks] == [1, 1]


def test_a_package_that_the_tests_lack_is_a_fault_but_one_that_the_program_lacks_is_a_zero():
    with pytest.raises(SandboxError, match="No module named 'absent'"):
        score(ADD, f"import absent\n{ASSERTS}")
    assert score("def add(*_):\n    import absent", ASSERTS) == 0


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ("42", "holds no test that runs"),
        (42, "holds no tests"),
        ([], "holds no tests"),
        ("add(1, 2) == 3", "holds no test that runs"),
        ("def check(candidate):\n    assert candidate(1, 2) == 3", "never calls its check"),
        ("assert 1 + 1 == 2", "never use the program"),
        ("with mock.patch('a'): assert f()", "can't reach the program"),
        ([{"input": "1", "output": "1", "testtype": "functional"}], "calls of a function"),
        ("The answer is 3", "is not Python"),
        ([{"input": "1"}], "Case 1 .* needs an input and an output"),
        ({"inputs": [[1]], "outputs": [1], "fn_name": "f"}, "calls of f"),
        ("def test_add(fixture):\n    assert add(1, 2)", "only pytest could run it"),
    ],
)
def test_label_that_would_test_nothing_is_refused(label, message):
    with pytest.raises(ValueError, match=message):
        program_tests.tests_in(label, {})


@pytest.mark.parametrize(
    ("text", "program"),
    [
        ("```python\na\n```\nor\n```py\nb\n```\nIt prints:\n```text\nc\n```", "b\n"),
        ("So: ```Python\r\na```", "a\n"),
        ("1. Run\n   ```\n   if a:\n       b\n   ```", "if a:\n    b\n"),
        ("````python\na = '''\n```\n'''\n````", "a = '''\n```\n'''\n"),
        ("Use ```a```\n```python\nb\n```\n```python\ncut off", "b\n"),
        ("a = 1", None),
    ],
)
def test_the_program_is_the_last_whole_block_of_python(text, program):
    assert last_code_block(text) == program


def test_python_tool_shows_output_values_errors_and_limits(monkeypatch):
    def call(program):
        return asyncio.run(Toolbox(["python"]).call(ToolCall("python", {"code": program})))

    assert call("print('a')\n6 * 7") == "a\n42"
    assert call("x = 1") == call("") == "The program printed nothing."
    assert call("x = 1\nx / 0").endswith("ZeroDivisionError: division by zero")
    assert "Ran 1 test" in call(f"{ADD}{UNITTEST}\nunittest.main()")
    assert "SyntaxError" in call("x =")
    assert call("while True: print('a' * 999)").endswith("passed its output limit.")
    monkeypatch.setenv("PATH", "")
    # The model is not to learn from a fault of ours.
    with pytest.raises(SandboxError):
        call("1")
