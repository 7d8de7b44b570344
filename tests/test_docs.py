"""The docs' links and the tests that they name exist, and each of their examples has a test."""

import ast
import re

import pytest

from tests.conftest import CHECKOUT
from tests.examples import PAGES, all_examples, find_example


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_heading_that_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_readme_links_to_every_page():
    readme = (CHECKOUT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}) |" not in readme] == []


def test_each_test_that_the_docs_name_exists():
    text = "\n".join(page.read_text() for page in PAGES)
    named = re.findall(r"`(tests/[\w/.-]+)(?:::(\w+))?`", text)
    assert any(test for _, test in named)
    missing = [
        f"{path}::{test}"
        for path, test in named
        if not (CHECKOUT / path).exists()
        or (test and f"def {test}(" not in (CHECKOUT / path).read_text())
    ]
    assert missing == []


def test_each_example_is_used_by_a_test():
    used = {
        find_example(*map(ast.literal_eval, node.args))
        for file in CHECKOUT.glob("tests/**/test_*.py")
        if "from tests.examples import" in (code := file.read_text())
        for node in ast.walk(ast.parse(code))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "example"
    }
    unused = [each for each in all_examples() if each.language and each not in used]
    places = [f"{each.page}:{each.line}" for each in unused]
    assert not places, (
        "Run each in tests/runs/commands/test_examples.py, with example(page, words)."
    )


@pytest.mark.parametrize("page", ["architecture.md", "maintaining.md"])
def test_the_files_and_classes_that_maintainers_are_sent_to_exist(page):
    text = (CHECKOUT / "docs" / page).read_text()
    source = "".join(file.read_text() for file in CHECKOUT.glob("hpc_rl/**/*.py"))
    paths = re.findall(r"`((?!tests/)\w+/[\w/]+\.py)`", text)
    assert paths and [path for path in paths if not (CHECKOUT / "hpc_rl" / path).exists()] == []
    for name, method in re.findall(r"`([A-Z][a-z]\w+)(?:\.(\w+))?`", text):
        assert f"class {name}" in source and f"def {method}" in source, (name, method)
