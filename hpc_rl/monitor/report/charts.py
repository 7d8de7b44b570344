"""The coordinates of the report's line charts. The pages' templates draw them."""

import math
from array import array
from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import groupby, pairwise
from statistics import fmean
from typing import NamedTuple

from hpc_rl.fs.lines import Line
from hpc_rl.monitor.formatting import number

# A longer curve is drawn as means, in a band from the least to the most.
_POINTS = 240
_MAX_METRICS = 120
_UNITS = ((1e3, "k"), (1e6, "M"), (1e9, "G"))


class Curve:
    """One metric's values by step."""

    def __init__(self) -> None:
        self.steps = array("q")
        self.values = array("d")


class Point(NamedTuple):
    """A point of a curve, in percent of the plot from its top left."""

    x: float
    y: float
    top: float
    bottom: float
    hint: str


class Tick(NamedTuple):
    """A label on an axis."""

    at: float
    label: str


class Chart(NamedTuple):
    """One line chart."""

    title: str
    series: dict[str, list[Point]]
    across: list[Tick]
    up: list[Tick]
    # Where the trainer started again.
    restarts: list[float]
    # Where the settings changed, and how.
    changes: list[Tick]


def curves_of(lines: Iterable[Line], only: Container[str] | None = None) -> dict[str, Curve]:
    curves: dict[str, Curve] = {}
    for line in lines:
        step = line.pop("step", None)
        for name, value in line.items() if isinstance(step, int) else ():
            if isinstance(value, int | float) and abs(value) < 1e300:
                is_wanted = only is None or name in only
                if is_wanted and name not in curves and len(curves) < _MAX_METRICS:
                    curves[name] = Curve()
                if curve := curves.get(name):
                    curve.steps.append(step)
                    curve.values.append(value)
    return curves


def smoothed(curve: Curve, steps: int) -> Curve:
    """The means over windows of that many steps, which begin at the same steps in every run."""
    means = Curve()
    for _, window in groupby(
        zip(curve.steps, curve.values, strict=True), lambda p: (p[0] - 1) // steps
    ):
        at, values = zip(*window, strict=True)
        means.steps.append(at[-1])
        means.values.append(fmean(values))
    return means


def chart(
    title: str,
    curves: Mapping[str, Curve],
    last: int,
    restarts: Iterable[int] = (),
    changes: Iterable[tuple[int, str]] = (),
) -> Chart:
    """A curve may be empty, so that it keeps its colour from chart to chart, but not all may."""
    low = min(min(curve.values) for curve in curves.values() if curve.values)
    high = max(max(curve.values) for curve in curves.values() if curve.values)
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
        bounds = (len(curve.steps) * n // max(count, 1) for n in range(count + 1))
        for first, end in pairwise(bounds):
            steps, values = curve.steps[first:end], curve.values[first:end]
            span = f"steps {steps[0]} to {steps[-1]}" if steps[1:] else f"step {steps[0]}"
            mean = fmean(values)
            hint = f"{span}: {number(mean)}"
            yield Point(x(fmean(steps)), y(mean), y(max(values)), y(min(values)), hint)

    marked = range(0, last + 1, math.ceil(_round_gap(last, 6)))
    return Chart(
        title,
        {name: list(points(curve)) for name, curve in curves.items()},
        list(map(Tick, map(x, marked), _labels(marked))),
        list(map(Tick, map(y, levels), _labels(levels))),
        sorted({x(step) for step in restarts}),
        [Tick(x(step), f"After step {step}: {words}") for step, words in changes if step <= last],
    )


def _labels(levels: Sequence[float]) -> list[str]:
    """With one unit for the whole axis, and as many digits as it takes to tell them apart."""
    largest, gap = max(map(abs, levels)), (levels[-1] - levels[0]) / max(len(levels) - 1, 1)
    size, unit = next(((s, u) for s, u in _UNITS if 5 * s <= largest < 5000 * s), (1, ""))
    digits = max(4, math.ceil(math.log10(largest / gap)) + 1) if gap else 4
    labels = (f"{level / size:.{digits}g}{unit}" if level else "0" for level in levels)
    return [label.replace("e-0", "e-") for label in labels]


def _round_gap(span: float, most: int) -> float:
    """1, 2 or 5 times a power of ten, of which at most `most` make up the span."""
    power = 10.0 ** math.floor(math.log10(max(span, 1e-300) / most))
    return next(each * power for each in (1, 2, 5, 10) if each * power * most >= span * (1 - 1e-9))
