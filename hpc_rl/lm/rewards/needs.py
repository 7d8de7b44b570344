"""What a job's rewards need of each row, so that a row which lacks it is refused at submission."""

from collections.abc import Callable
from dataclasses import dataclass, field

VERL_LABEL = "reward_model.ground_truth"


@dataclass
class Needs:
    """Plain data, since the user's code is imported in one process and the rows read in another."""

    # Those of the built-in rewards. Each raises ValueError for a label that it can't grade by.
    label_checks: list[Callable[[object], object]] = field(default_factory=list)
    # For a reward in verl's form: VERL_LABEL is the default label, and rows must have a label.
    verl_label: bool = False
    answer_column: bool = False
    # The columns that rewards in TRL's form take, each with a reward that does.
    columns: dict[str, str] = field(default_factory=dict)
    # The prompt and the label are passed under each of these names.
    prompt_keys: tuple[str, ...] = ()
    answer_keys: tuple[str, ...] = ()
