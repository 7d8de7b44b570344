"""Reads the fenced examples of the README and docs/ from their pages, and helps to run them."""

import os
import re
import shlex
import subprocess
import sys
import textwrap
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import yaml

from tests.conftest import CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
_FENCE = re.compile(r"^( *)```([^\n]*)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


class Example(NamedTuple):
    """One fenced code block of a page."""

    page: str
    line: int
    # Empty for a block that can't be run, such as a formula or a command's output.
    language: str
    text: str


def all_examples():
    for page in PAGES:
        text = page.read_text()
        for fence in _FENCE.finditer(text):
            line = text.count("\n", 0, fence.start()) + 1
            yield Example(page.name, line, fence[2], textwrap.dedent(fence[3]))


def find_example(page, words):
    found = [each for each in all_examples() if each.page == page and words in each.text]
    assert len(found) == 1, f"{page} has {len(found)} examples with {words!r}, and must have one."
    return found[0]


def example(page, words):
    """The text of the page's one example that has these words.

    Give both as literals: tests/test_docs.py reads the calls, to see that every example has a test.
    """
    return find_example(page, words).text


def write_job(trial, *parts, name="job.yaml"):
    """Merge YAML texts and dicts into one job file. Later parts override earlier ones."""
    # Merge nodes, not values: PyYAML reads 1e-5 and 12:00:00 differently from a job file.
    nodes = [yaml.compose(part if isinstance(part, str) else yaml.dump(part)) for part in parts]
    (trial.folder / name).write_text(yaml.serialize(reduce(_merged, nodes)))


def _merged(base, change):
    if not (isinstance(base, yaml.MappingNode) and isinstance(change, yaml.MappingNode)):
        return change
    pairs = {key.value: (key, value) for key, value in base.value}
    for key, value in change.value:
        _, earlier = pairs.get(key.value, (key, None))
        pairs[key.value] = key, _merged(earlier, value)
    return yaml.MappingNode(base.tag, list(pairs.values()))


def write_files(trial, files):
    for name, text in files.items():
        (trial.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (trial.folder / name).write_text(text)


def stand_in_for_models(trial, model):
    """Make the examples' model names load `model`. A local folder wins over a hub name."""
    trial.environment["HF_HUB_OFFLINE"] = "1"
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen2.5-1.5B-Instruct"):
        (trial.folder / name).parent.mkdir()
        (trial.folder / name).symlink_to(model)


def run_shell(trial, script, **added):
    """Return the script's output. `added` has extra arguments for each hpc-rl command."""
    cases = "".join(f'{name}) set -- "$@" {shlex.join(more)};; ' for name, more in added.items())
    wrapper = f'hpc-rl() {{ case $1 in {cases}esac; command hpc-rl "$@"; }}; export -f hpc-rl'
    programs = f"{Path(sys.executable).parent}{os.pathsep}{trial.environment['PATH']}"
    inside = ["env", f"--chdir={trial.workdir}", f"PATH={programs}"]
    command = [*trial.launcher, *inside, "bash", "-ec", f"{wrapper}\n{script}"]
    done = subprocess.run(command, env=trial.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_python(trial, script):
    write_files(trial, {"example.py": script})
    return run_shell(trial, "python example.py")
