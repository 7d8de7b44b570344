"""The mark of the user's code that may safely run again with the same input."""

from typing import TypeVar

T = TypeVar("T")

_MARK = "hpc_rl_repeatable"


def repeatable(function: T) -> T:
    """Mark a tool, a workflow, an agent or an environment's class as having no side effects.

    A rollout that is interrupted then goes on from its tokens. To get back to where it was, it
    runs that code again.
    """
    setattr(function, _MARK, True)
    return function


def is_repeatable(function: object) -> bool:
    """A subclass may add side effects, so it does not inherit the mark."""
    return bool(getattr(function, "__dict__", {}).get(_MARK))
