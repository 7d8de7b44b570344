import os
import subprocess
import sys
from pathlib import Path

import pytest

from hpc_rl.errors import BadInput
from hpc_rl.spec.imports import load, python_files, use_copies
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.rollout import RolloutSettings


@pytest.fixture(autouse=True)
def own_imports(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("HPC_RL_SOURCE_COPIES", "")
    yield
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize("text", ["os.path:join", "os.path.join", "os:path.join"])
def test_a_module_is_named_with_a_colon_or_a_dot(text):
    assert load(text) is os.path.join


def test_file_runs_once_even_when_its_neighbour_imports_it(tmp_path):
    first = write(tmp_path / "first.py", "token = object()")
    second = write(tmp_path / "second.py", "from first import token")
    assert load(f"{second}:token") is load(f"{first}:token") is load(f"{first}:token")


def test_files_of_one_name_stay_apart_and_replace_no_library(tmp_path):
    files = [write(tmp_path / folder / "json.py", f"x = {folder!r}") for folder in ("a", "b c")]
    assert [load(f"{file}:x") for file in files] == ["a", "b c"]
    assert load("json:dumps")([]) == "[]"


@pytest.mark.parametrize("statement", ["1 / 0", "import no_such_thing", "raise SystemExit(3)"])
def test_failure_shows_the_users_traceback_alone(tmp_path, statement):
    file = write(tmp_path / "mine.py", f"x = 1\n{statement}\n")
    for text in (f"{file}:x", f"{file}:x", "mine:x"):
        with pytest.raises(BadInput) as caught:
            load(text)
        assert f'"{file}", line 2' in str(caught.value)
        assert statement in str(caught.value)
        assert str(caught.value).count("File ") == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("os.path:joim", "Did you mean join"),
        ("no_such.module:x", "no such module"),
        ("/no/such.py:x", "no such file"),
        ("mine.py", r"mine\.py:name"),
        ("word", "not an import string"),
        (".relative:x", "not an import string"),
    ],
)
def test_wrong_string_says_how_to_fix_it(text, message):
    with pytest.raises(BadInput, match=message):
        load(text)


def test_copies_outlive_edits_and_deletion_here_and_in_children(tmp_path):
    edited = write(tmp_path / "user/edited.py", "x = 'new'")
    deleted = tmp_path / "user/deleted.py"
    use_copies(
        {
            edited: write(tmp_path / "copies/1.py", "x = 'old'"),
            deleted: write(tmp_path / "copies/2.py", "from edited import x\ny = x + __file__"),
        }
    )
    assert load(f"{deleted}:y") == f"old{deleted}"
    code = f"from hpc_rl.spec.imports import load; print(load('{deleted}:y'))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"old{deleted}\n"


def test_python_files_are_those_the_job_names():
    rollout = RolloutSettings(reward="/a/r.py:f", workflow="pkg.mod:w")
    job = Job(name="x", run_dir="/x", rollout=rollout, callbacks=["/a/r.py:g", "/b/h.py:H"])
    assert python_files(job) == [Path("/a/r.py"), Path("/b/h.py")]


def test_file_in_a_package_can_import_relatively_and_from_its_copy(tmp_path):
    write(tmp_path / "lab/__init__.py", "base = 1")
    file = write(tmp_path / "lab/rewards.py", "x = None")
    use_copies({file: write(tmp_path / "copy.py", "from . import base\nx = base + 1")})
    assert load(f"{file}:x") == 2
