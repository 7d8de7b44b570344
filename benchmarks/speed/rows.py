"""The table that the benchmark prints."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

HEADING = "| work | ours | against | ratio | target | floor |\n|---|---|---|---|---|---|"


class Series(NamedTuple):
    values: Sequence[float]
    unit: str = ""
    name: str = ""

    @property
    def median(self) -> float:
        return median(self.values)

    def __str__(self) -> str:
        least, most = map(rounded, (min(self.values), max(self.values)))
        spread = f" ({least} to {most})" if least != most else ""
        name = f"{self.name}: " if self.name else ""
        return f"{name}{rounded(self.median)} {self.unit}".rstrip() + spread


class Row(NamedTuple):
    work: str
    ours: Series
    against: Series | None = None
    ratio: float | None = None
    # Bounds on the ratio, or on our median where there is none.
    at_least: float | None = None
    at_most: float | None = None
    floor: str = ""

    @property
    def is_missed(self) -> bool:
        judged = self.ours.median if self.ratio is None else self.ratio
        too_low = self.at_least is not None and judged < self.at_least
        return too_low or (self.at_most is not None and judged > self.at_most)

    def __str__(self) -> str:
        bounds = {"≥": self.at_least, "≤": self.at_most}.items()
        target = ", ".join(f"{sign} {rounded(each)}" for sign, each in bounds if each is not None)
        ratio = "" if self.ratio is None else rounded(self.ratio)
        cells = [self.work, self.ours, self.against or "", ratio]
        cells += [target + " **missed**" * self.is_missed, self.floor]
        return f"| {' | '.join(map(str, cells))} |"


def faster(work: str, ours: Series, against: Series, times: float | None, floor: str = "") -> Row:
    """Both are durations."""
    return Row(work, ours, against, against.median / ours.median, at_least=times, floor=floor)


def share(work: str, ours: Series, against: Series, floor: str = "", **bounds: float) -> Row:
    return Row(work, ours, against, ours.median / against.median, floor=floor, **bounds)


def rounded(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
