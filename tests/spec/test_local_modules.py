import pytest

from hpc_rl.host.children import call_isolated
from hpc_rl.spec.local_modules import local_modules

FILES = ["a.py", "b.py", "tasks/one.py", "tasks/two.py"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("import json, numpy, hpc_rl.stats, absent", []),
        ("import a", ["a.py"]),
        ("from tasks import one", ["tasks/one.py"]),
        ("importlib.import_module('tasks.two')", ["tasks/two.py"]),
        ("importlib.import_module(f'tasks.{name}')", FILES[2:]),
        ("importlib.import_module(name)", FILES[:2]),
    ],
)
def test_what_a_function_imports_when_it_runs_is_found(tmp_path, line, expected):
    (tmp_path / "tasks").mkdir()
    for name in FILES:
        (tmp_path / name).touch()
    (main := tmp_path / "main.py").write_text(f"def f(name):\n    {line}")
    found = call_isolated("", local_modules, [f"{main}:Any-v0"], "/")
    assert found == sorted([main, *(tmp_path / name for name in expected)])


def test_a_library_that_pip_put_into_a_target_folder_is_not_the_users_code(tmp_path):
    for name in ("library/__init__.py", "single.py", "helper.py", "library-1.dist-info/METADATA"):
        (file := tmp_path / "lib" / name).parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    record = "library/__init__.py,sha256=x,0\nsingle.py,sha256=x,0\n../../bin/library,,\n"
    (tmp_path / "lib/library-1.dist-info/RECORD").write_text(record)
    lines = (
        f"import sys; sys.path.append({str(tmp_path / 'lib')!r}); import library, single, helper"
    )
    (main := tmp_path / "main.py").write_text(lines)
    found = call_isolated("", local_modules, [f"{main}:Any-v0"], "/")
    assert found == [tmp_path / "lib/helper.py", main]
