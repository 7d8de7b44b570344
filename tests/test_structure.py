"""What keeps the source easy to find one's way in."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter

import grimp
import pytest

from tests.conftest import CHECKOUT

FILES = sorted((CHECKOUT / "hpc_rl").glob("**/*.py"))
SOURCES = {
    str(file.relative_to(CHECKOUT)): file.read_text()
    for file in FILES
    if file.relative_to(CHECKOUT).parts[1] not in ("jobs", "templates")
}


@pytest.fixture(scope="module")
def trees():
    return {name: ast.parse(text) for name, text in SOURCES.items()}


def classes_in(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]


def test_there_is_no_import_cycle_even_inside_functions_or_for_type_checking():
    graph = grimp.build_graph("hpc_rl", exclude_type_checking_imports=False, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    # It raises a CycleError that names the modules.
    assert len(list(TopologicalSorter(imports).static_order())) == len(SOURCES)


def test_no_class_name_is_used_twice(trees):
    names = Counter(each.name for tree in trees.values() for each in classes_in(tree))
    assert [name for name, count in names.items() if count > 1] == []


def test_no_folder_has_more_than_15_modules():
    files = [*FILES, *(CHECKOUT / "tests").glob("**/*.py")]
    sizes = Counter(file.parent for file in files if file.name != "__init__.py")
    assert {str(folder): size for folder, size in sizes.items() if size > 15} == {}


def test_every_module_and_public_class_has_a_docstring(trees):
    lacking = [
        f"{name} {getattr(node, 'name', '')}"
        for name, tree in trees.items()
        for node in [tree, *classes_in(tree)]
        if not (ast.get_docstring(node) or getattr(node, "name", "").startswith("_"))
    ]
    assert lacking == []


@pytest.mark.parametrize(
    ("folder", "knowledge"),
    [
        ("train/backends/deepspeed", r"(import|from) [\w.]*deepspeed|\.ds_\w+|\"DS_"),
        ("lm/engines/sglang", r"(import|from) [\w.]*sglang|SGLANG_"),
        ("cluster/slurm", r"\"SLURMD?_|\"(squeue|sacct|scontrol|scancel|sinfo|srun)\""),
    ],
)
def test_each_outside_system_is_known_in_one_folder(folder, knowledge):
    knowing = {name for name, text in SOURCES.items() if re.search(knowledge, text)}
    assert knowing and {name for name in knowing if f"/{folder}/" not in name} == set()
