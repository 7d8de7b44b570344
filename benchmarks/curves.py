"""Learning curves as an SVG file, two panels to a row."""

import math
from collections.abc import Iterator
from html import escape
from typing import NamedTuple

WIDTH, HEIGHT = 400, 250
# A panel's plot, inside its labels.
LEFT, RIGHT, TOP, BOTTOM = 50, 345, 30, 205
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"]


class Curve(NamedTuple):
    seed: int
    points: list[tuple[float, float]]


class Panel(NamedTuple):
    title: str
    curves: list[Curve]
    # Dashed lines, by their labels.
    levels: dict[str, float]


def svg_of(panels: list[Panel], across: str) -> str:
    width, height = WIDTH * min(len(panels), 2), HEIGHT * math.ceil(len(panels) / 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="11">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
    ]
    for number, panel in enumerate(panels):
        corner = f"{WIDTH * (number % 2)} {HEIGHT * (number // 2)}"
        parts += [f'<g transform="translate({corner})">', *_drawn(panel, across), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _drawn(panel: Panel, across: str) -> Iterator[str]:
    xs, ys = zip(*(point for curve in panel.curves for point in curve.points), strict=True)
    heights = [*ys, *panel.levels.values()]
    columns, rows = _ticks(0, max(xs)), _ticks(min(heights), max(heights))

    def x(value: float) -> int:
        return round(LEFT + (RIGHT - LEFT) * value / columns[-1])

    def y(value: float) -> int:
        return round(BOTTOM + (TOP - BOTTOM) * (value - rows[0]) / (rows[-1] - rows[0]))

    yield _text(LEFT, TOP - 12, panel.title, 'font-size="13" font-weight="bold"')
    yield _text((LEFT + RIGHT) // 2, BOTTOM + 32, across, 'text-anchor="middle"')
    for value in columns:
        yield _text(x(value), BOTTOM + 16, f"{value / 1000:g}k", 'text-anchor="middle"')
    for value in rows:
        yield f'<path d="M{LEFT} {y(value)}H{RIGHT}" stroke="#ddd"/>'
        yield _text(LEFT - 6, y(value) + 4, f"{value:g}", 'text-anchor="end"')
    for label, value in panel.levels.items():
        yield f'<path d="M{LEFT} {y(value)}H{RIGHT}" stroke="#555" stroke-dasharray="4"/>'
        yield _text(RIGHT + 4, y(value) + 4, label, 'fill="#555"')
    for seed, points in panel.curves:
        places = " ".join(f"{x(steps)},{y(reward)}" for steps, reward in points)
        yield f'<polyline points="{places}" fill="none" stroke="{COLOURS[seed % len(COLOURS)]}"/>'


def _ticks(low: float, high: float) -> list[float]:
    """A few round numbers that enclose the range."""
    power = 10 ** math.floor(math.log10((high - low) / 5))
    gap = next(each * power for each in (1, 2, 5, 10) if each * power >= (high - low) / 5)
    return [number * gap for number in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _text(x: int, y: int, words: str, style: str) -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(words)}</text>'
