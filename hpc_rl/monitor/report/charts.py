"""Figures as the coordinates of line charts. The page's template draws them."""

import math
from array import array
from collections.abc import Iterable, Mapping
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from hpc_rl.fs.lines import Line
from hpc_rl.monitor.wording import number

# A longer curve is drawn as means, in a band from the least to the most.
_POINTS = 240
_MOST_FIGURES = 120


class Curve:
    def __init__(self) -> None:
        self.steps = array("q")
        self.values = array("d")


class Point(NamedTuple):
    """In percent of the plot, from its top left."""

    x: float
    y: float
    top: float
    bottom: float
    hint: str


class Tick(NamedTuple):
    at: float
    label: str


class Chart(NamedTuple):
    title: str
    series: dict[str, list[Point]]
    across: list[Tick]
    up: list[Tick]
    # Where the trainer started again.
    restarts: list[float]


def curves_of(lines: Iterable[Line]) -> dict[str, Curve]:
    curves: dict[str, Curve] = {}
    for line in lines:
        step = line.pop("step", None)
        for name, value in line.items() if isinstance(step, int) else ():
            if isinstance(value, int | float) and abs(value) < 1e300:
                if name not in curves and len(curves) < _MOST_FIGURES:
                    curves[name] = Curve()
                if curve := curves.get(name):
                    curve.steps.append(step)
                    curve.values.append(value)
    return curves


def chart(title: str, curves: Mapping[str, Curve], last: int, restarts: Iterable[int]) -> Chart:
    low = min(min(curve.values) for curve in curves.values())
    high = max(max(curve.values) for curve in curves.values())
    if high - low <= 1e-9 * abs(high):
        low, high = min(0, low), max(0, high) or (0 if low else 1)
    is_whole = all(value.is_integer() for curve in curves.values() for value in curve.values)
    gap = max(_round_gap(high - low, 4), is_whole)
    levels = [n * gap for n in range(math.floor(low / gap), math.ceil(high / gap) + 1)]

    def y(value: float) -> float:
        return round(100 * (levels[-1] - value) / (levels[-1] - levels[0]), 2)

    def x(step: float) -> float:
        return round(100 * step / last, 2)

    def points(curve: Curve) -> Iterable[Point]:
        count = min(_POINTS, len(curve.steps))
        for first, end in pairwise(len(curve.steps) * n // count for n in range(count + 1)):
            steps, values = curve.steps[first:end], curve.values[first:end]
            span = f"steps {steps[0]} to {steps[-1]}" if steps[1:] else f"step {steps[0]}"
            mean = fmean(values)
            hint = f"{span}: {number(mean)}"
            yield Point(x(fmean(steps)), y(mean), y(max(values)), y(min(values)), hint)

    marked = range(0, last + 1, math.ceil(_round_gap(last, 6)))
    return Chart(
        title,
        {name: list(points(curve)) for name, curve in curves.items()},
        [
            Tick(x(step), f"{step / 1000:g}k" if step and last > 3000 else str(step))
            for step in marked
        ],
        [Tick(y(level), number(float(level))) for level in levels],
        sorted({x(step) for step in restarts}),
    )


def _round_gap(span: float, most: int) -> float:
    """1, 2 or 5 times a power of ten, of which at most `most` make up the span."""
    power = 10.0 ** math.floor(math.log10(max(span, 1e-300) / most))
    return next(each * power for each in (1, 2, 5, 10) if each * power * most >= span * (1 - 1e-9))
