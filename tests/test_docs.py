"""What the docs point at exists, and each of their examples has a test."""

import ast
import re

import pytest

from tests.conftest import CHECKOUT
from tests.examples import PAGES, all_examples, find_example


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_each_failure_names_a_test_that_exists():
    named = re.findall(
        r"`(\w+/test_\w+\.py)(?:::(\w+))?` \|", (CHECKOUT / "docs/failures.md").read_text()
    )
    assert named
    for file, test in named:
        assert f"def {test}" in (CHECKOUT / "tests" / file).read_text()


def test_each_example_is_used_by_a_test():
    used = {
        find_example(*map(ast.literal_eval, node.args))
        for file in CHECKOUT.glob("tests/*/test_*.py")
        if "from tests.examples import" in (code := file.read_text())
        for node in ast.walk(ast.parse(code))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "example"
    }
    unused = [each for each in all_examples() if each.language and each not in used]
    places = [f"{each.page}:{each.line}" for each in unused]
    assert not places, "Run each in tests/runs/test_examples.py, with example(page, words)."
