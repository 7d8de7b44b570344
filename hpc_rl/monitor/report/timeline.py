"""When each of a run's jobs was there, from its events."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from hpc_rl.fs.lines import Line
from hpc_rl.monitor.report.charts import Tick
from hpc_rl.monitor.wording import duration, gist, told

_TRAINER = -1
_MARKS = {
    "checkpoint": "checkpoint",
    **dict.fromkeys(("preempted", "stopping"), "notice"),
    **dict.fromkeys(("replica_lost", "replica_broken", "trainer_hung"), "death"),
}
# After these, the trainer's end is no death.
_FAREWELLS = ("preempted", "stopping", "completed", "trainer_hung")
_GAPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, *(3600 * n for n in (1, 2, 3, 6, 12)))
_MOST_LANES = 33


@dataclass
class Span:
    job: str
    host: str
    start: float
    # None while it lasts.
    end: float | None = None


class Mark(NamedTuple):
    time: float
    kind: str
    hint: str


@dataclass
class Lane:
    name: str
    spans: list[Span] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)

    def close(self, time: float) -> None:
        if self.spans and self.spans[-1].end is None:
            self.spans[-1].end = max(time, self.spans[-1].start)


class Timeline:
    """Only a controller sees the replicas, so one that outlives a trainer is known by its job."""

    def __init__(self, events: Iterable[Line], last_life: float) -> None:
        self._lanes = {_TRAINER: Lane("trainer")}
        self._said_farewell = False
        # The spans that were cut short only because their controller went.
        self._orphans: dict[int, Span] = {}
        self.start, self.end = math.inf, last_life
        for event in events:
            self.start, self.end = min(self.start, event["time"]), max(self.end, event["time"])
            self._take(event)
        for lane in self._lanes.values():
            lane.close(self.end)
        self.lanes = [lane for _, lane in sorted(self._lanes.items()) if lane.spans][:_MOST_LANES]
        self.left_out = max(0, len(self._lanes) - _MOST_LANES)

    def at(self, time: float) -> float:
        """In percent."""
        return round(100 * (time - self.start) / (self.end - self.start or 1), 2)

    def ticks(self) -> list[Tick]:
        span = self.end - self.start
        gap = next((gap for gap in _GAPS if span / gap < 8), 86400 * math.ceil(span / 86400 / 7))
        return [Tick(self.at(self.start + n), duration(n)) for n in range(0, int(span) + 1, gap)]

    def _take(self, event: Line) -> None:
        name, time, index = event["event"], event["time"], event.get("index", _TRAINER)
        lane = self._lanes.setdefault(index, Lane(f"replica {index}"))
        match name:
            case "trainer_back":
                self._lose_trainer(event["since"])
            case "started":
                lane.close(time)
                lane.spans.append(Span(event["job"], event["host"], time))
            case "replica_joined":
                lane.close(time)
                orphan = self._orphans.pop(index, None)
                if orphan and orphan.job == event["job"]:
                    orphan.end = None
                else:
                    lane.spans.append(Span(event["job"], event["host"], time))
            case "replica_left" | "replica_lost":
                lane.close(time)
        self._said_farewell |= name in _FAREWELLS
        if name in _MARKS:
            lane.marks.append(Mark(time, _MARKS[name], gist(told(event))))

    def _lose_trainer(self, last_life: float) -> None:
        """The event comes just after the successor's start."""
        trainer = self._lanes[_TRAINER]
        if len(trainer.spans) < 2:
            return
        dead = trainer.spans[-2]
        dead.end = end = max(last_life, dead.start, *(mark.time for mark in trainer.marks[-1:]))
        if not self._said_farewell:
            trainer.marks.append(Mark(end, "death", f"Job {dead.job} died without notice."))
        self._said_farewell = False
        for index, lane in self._lanes.items():
            if index != _TRAINER and lane.spans and lane.spans[-1].end is None:
                lane.close(end)
                self._orphans[index] = lane.spans[-1]
