"""What a reward may return, and how that becomes a sample's reward."""

import math
import reprlib
from collections.abc import Mapping
from decimal import Decimal
from numbers import Real
from typing import Any, Self

from msgspec import Struct

from hpc_rl.lm.sample import Sample


class Score(Struct, frozen=True):
    """A reward, with the named parts and the notes that are only reported."""

    total: float
    parts: dict[str, float] = {}
    notes: dict[str, Any] = {}

    def assign_to(self, sample: Sample) -> None:
        sample.reward = self.total
        sample.reward_parts = sample.reward_parts | self.parts
        sample.reward_notes = sample.reward_notes | self.notes


class ExplainedReward(float):
    """A built-in reward's number, with a note of how it came about."""

    outcome: str

    def __new__(cls, value: float, outcome: str = "") -> Self:
        reward = super().__new__(cls, value)
        reward.outcome = outcome
        return reward


def score_of(value: Any, total: str = "reward") -> Score:
    """Read a number, or named parts, which add up unless one is named as the `total`."""
    if isinstance(value, ExplainedReward):
        return Score(float(value), notes={"outcome": value.outcome})
    if not isinstance(value, Mapping) or not value:
        return Score(as_score(value))
    parts, notes = {}, {}
    for name, part in value.items():
        try:
            parts[str(name)] = as_score(part)
        except ValueError as error:
            # In a sum, a part such as None may be a reward that failed.
            if name == total or not (total in value or isinstance(part, str)):
                raise ValueError(f"{error} That is its part {name!r}.") from None
            notes[str(name)] = None if part is None else str(part).encode(errors="replace").decode()
    if not parts:
        raise ValueError(f"A reward must have a finite number, but it was {reprlib.repr(value)}.")
    return Score(parts.pop(total) if total in parts else sum(parts.values()), parts, notes)


def as_score(value: Any) -> float:
    # NumPy's and torch's scalars, known by their shape so that neither is imported.
    if getattr(value, "shape", None) in [(), (1,)]:
        value = value.item()
    if not isinstance(value, Real | Decimal) or not math.isfinite(value):
        raise ValueError(f"A reward must be a finite number, but it was {reprlib.repr(value)}.")
    return float(value)


def weighted_sum(scores: Mapping[str, Score | None], weights: Mapping[str, float]) -> Score:
    """Combine named rewards. None stands for one that does not apply to the sample."""
    given = {name: score for name, score in scores.items() if score is not None}
    if not given:
        raise ValueError("Every reward returned None, so the sample has no reward.")
    parts: dict[str, float] = {}
    notes: dict[str, Any] = {}
    for name, score in given.items():
        # A job's only reward has no name.
        prefix = f"{name}/" if name else ""
        parts |= {name: score.total} if name else {}
        parts |= {prefix + part: value for part, value in score.parts.items()}
        notes |= {prefix + note: value for note, value in score.notes.items()}
    return Score(sum(weights[name] * score.total for name, score in given.items()), parts, notes)
