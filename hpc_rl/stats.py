"""Statistics that can be merged across ranks, replicas and time, and then reported as metrics."""

from collections.abc import Iterable, Sequence
from typing import Self

from msgspec import Struct

MetricValues = dict[str, int | float | None]


class Count(Struct, frozen=True, tag="count"):
    """A statistic that is reported as a sum."""

    total: int | float

    def merged(self, other: Self) -> "Count":
        return Count(self.total + other.total)

    def metrics(self, name: str) -> MetricValues:
        return {name: self.total}


class Mean(Struct, frozen=True, tag="mean"):
    """A statistic that is reported as `total / weight`, or as None if the weight is 0."""

    total: float
    weight: float = 1

    def merged(self, other: Self) -> "Mean":
        return Mean(self.total + other.total, self.weight + other.weight)

    def metrics(self, name: str) -> MetricValues:
        return {name: self.total / self.weight if self.weight else None}


class Distribution(Struct, frozen=True, tag="distribution"):
    """A statistic that is reported as NAME_mean, NAME_min and NAME_max."""

    count: int
    total: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        return cls(len(values), sum(values), min(values), max(values))

    def merged(self, other: Self) -> "Distribution":
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Distribution(self.count + other.count, self.total + other.total, low, high)

    def metrics(self, name: str) -> MetricValues:
        mean = self.total / self.count
        return {f"{name}_mean": mean, f"{name}_min": self.low, f"{name}_max": self.high}


Stats = dict[str, Count | Mean | Distribution]


def merge(parts: Iterable[Stats]) -> Stats:
    merged: Stats = {}
    for part in parts:
        for name, stat in part.items():
            merged[name] = merged[name].merged(stat) if name in merged else stat  # type: ignore[arg-type]
    return merged


def metrics_of(stats: Stats) -> MetricValues:
    return {key: value for name, stat in stats.items() for key, value in stat.metrics(name).items()}
