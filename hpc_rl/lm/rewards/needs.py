"""What a job's rewards need of each row, so that a row which lacks it is refused at submission."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Needs:
    """Plain data, since the user's code is imported in one process and the rows read in another."""

    # Those of the built-in rewards. Each raises ValueError for a label that it can't grade by.
    label_checks: list[Callable[[object], object]] = field(default_factory=list)
    # A reward in verl's form takes a ground truth.
    ground_truth: bool = False
    # The columns that rewards in TRL's form take, each with a reward that does.
    columns: dict[str, str] = field(default_factory=dict)
    # The label is passed under each of these names.
    answer_keys: tuple[str, ...] = ()
