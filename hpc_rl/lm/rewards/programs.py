"""The built-in reward `code`, which runs the response's program in the sandbox."""

import json
import re
import textwrap
from contextlib import closing
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from hpc_rl.errors import SandboxError
from hpc_rl.lm.rewards.program_tests import Asserts, Case, tests_in
from hpc_rl.lm.rewards.scores import ExplainedReward
from hpc_rl.lm.sample import Sample
from hpc_rl.sandbox.process import ProgramResult, SandboxProcess, job_settings

_FENCE = re.compile(r"(?P<before>.*?)(?P<ticks>`{3,}) *(?P<language>[\w+#-]*) *")
_PYTHON = ("", "py", "python", "python3")
# What checker.py exits with if the tests themselves import a package that is not there.
_MISSING_PACKAGE = 3


def code(sample: Sample) -> float:
    """1 if the response's last Python block passes all the label's tests, and else 0."""
    tests, program = tests_in(sample.label, sample.metadata), last_code_block(sample.answer)
    if program is None:
        return ExplainedReward(0, "no code block")
    settings = job_settings()
    if not isinstance(tests, Asserts):
        # No right program may be stopped for printing what it must.
        longest = max(len(case.output.encode(errors="replace")) for case in tests)
        settings = replace(settings, output=max(settings.output, 2 * longest))
    with closing(SandboxProcess(settings)) as box:
        if isinstance(tests, Asserts):
            failure = _failed_assert(box, program, tests)
        else:
            failure = _failed_case(box, program, tests)
    return ExplainedReward(not failure, failure or "passed")


def last_code_block(text: str) -> str | None:
    """Blocks in other languages don't count, nor does one that was never closed."""
    found, lines, opened = None, list[str](), None
    for line in text.replace("\r\n", "\n").split("\n"):
        fence = _FENCE.fullmatch(line[-200:]) if "```" in line else None
        if not opened:
            # Backticks before the fence would make it the end of code within a line.
            opened, lines = fence if fence and "```" not in fence["before"] else None, []
        elif fence and not fence["language"] and fence["ticks"].startswith(opened["ticks"]):
            if opened["language"].lower() in _PYTHON:
                last = line.rstrip().removesuffix(fence["ticks"])
                found = textwrap.dedent("\n".join([*lines, last])).rstrip() + "\n"
            opened = None
        else:
            lines.append(line)
    return found


def _failed_assert(box: SandboxProcess, program: str, tests: Asserts) -> str | None:
    files = _checker_files() | {"solution.py": program}
    result = box.run(
        [
            "python3",
            "-s",
            "checker.py",
        ],
        files,
        stdin=json.dumps(tests),
    )
    if result.returncode == _MISSING_PACKAGE:
        raise SandboxError(
            f"The label's tests can't run in the sandbox: {_how_it_failed(result)}. "
            "Install the package beside hpc-rl, or in sandbox.image."
        )
    return _how_it_failed(result)


def _failed_case(box: SandboxProcess, program: str, cases: list[Case]) -> str | None:
    """The expected outputs never enter the sandbox."""
    for number, case in enumerate(cases, 1):
        result = box.run(["python3", "main.py"], {"main.py": program}, case.input)
        is_right = _lines(result.stdout) == _lines(case.output)
        if failure := _how_it_failed(result) or (not is_right and "wrong output"):
            return f"case {number}: {failure}"
    return None


def _how_it_failed(result: ProgramResult) -> str | None:
    if result.limit:
        return f"{result.limit} limit"
    if result.returncode:
        return result.stderr.strip().rpartition("\n")[2][:200] or f"status {result.returncode}"
    return None


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().split("\n")]


@cache
def _checker_files() -> dict[str, str]:
    return {name: Path(__file__).with_name(name).read_text() for name in ("checker.py", "peer.py")}
