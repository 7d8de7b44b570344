"""The errors that a user sees as a message and not as a traceback, and help in wording them."""

import traceback
from collections.abc import Iterable
from difflib import get_close_matches


class BadInput(Exception):
    """An error in something that the user gave. The message says what, where and how to fix it."""


class RunError(Exception):
    """An error that ends the run, because starting it again unchanged would not help."""


class WorkflowContractError(RunError):
    """A workflow's breach of a rule. The message names the workflow, the task and the rule."""


class SandboxError(Exception):
    """A fault of the sandbox itself. It says nothing about the program that was to run."""


class ServedModelError(Exception):
    """A call that a served model can't answer, however often it is made."""


def closest(name: str, known: Iterable[str], cutoff: float = 0.7) -> str | None:
    """The known name that is most like `name`, if one is like enough."""
    by_lower_case = {option.lower(): option for option in known}
    matches = get_close_matches(name.lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A suggestion to append to a message, with its leading space. Empty if no name is near."""
    match = closest(name, known)
    return f" Did you mean {match}?" if match else ""


def user_traceback(error: BaseException, hide: tuple[str, ...], *, chain: bool = True) -> str:
    """The traceback as text, without the frames of files whose paths start with one of `hide`."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(hide)]
    return "".join(report.format(chain=chain)).rstrip()
