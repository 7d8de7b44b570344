"""The errors that a user sees as a message, with no traceback of ours."""

from collections.abc import Iterable
from difflib import get_close_matches


class BadInput(Exception):
    """Something that the user gave is wrong. The message names the place and the mend."""


class RunError(Exception):
    """The run can't go on, and starting it again unchanged would not help."""


class WorkflowContractError(RunError):
    """A workflow broke a rule. The message names the workflow, the task and the rule."""


# MERGED: What a person probably meant by a name that doesn't exist.


def closest(name: str, known: Iterable[str], cutoff: float = 0.7) -> str | None:
    by_lower_case = {option.lower(): option for option in known}
    matches = get_close_matches(name.lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence with a space before it, or nothing if no name is near."""
    match = closest(name, known)
    return f" Did you mean {match}?" if match else ""
