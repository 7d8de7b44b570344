"""The coordinates of the report's timeline of jobs. The page's template draws it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from hpc_rl.fs.lines import Line
from hpc_rl.monitor.formatting import describe_event, duration, summary_line
from hpc_rl.monitor.report.charts import Tick

_TRAINER = -1
_MARKS = {
    "checkpoint": "checkpoint",
    **dict.fromkeys(("preempted", "stopping"), "notice"),
    **dict.fromkeys(("replica_lost", "replica_broken", "trainer_hung"), "death"),
}
# After these, the trainer's end is no death.
_ORDERLY_ENDS = ("preempted", "stopping", "completed", "trainer_hung")
_GAPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, *(3600 * n for n in (1, 2, 3, 6, 12)))
_MAX_LANES = 33


@dataclass
class Span:
    """The time for which one job was there."""

    job: str
    host: str
    start: float
    # None while it lasts.
    end: float | None = None


class Mark(NamedTuple):
    """An event on the timeline."""

    time: float
    kind: str
    hint: str


@dataclass
class Lane:
    """The timeline's row for the trainer or one replica."""

    name: str
    spans: list[Span] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)

    def close(self, time: float) -> None:
        if self.spans and self.spans[-1].end is None:
            self.spans[-1].end = max(time, self.spans[-1].start)


class Timeline:
    """When each of a run's jobs was there, from its events.

    Only a controller sees the replicas, so one that outlives a trainer is recognised by its job.
    """

    def __init__(self, events: Iterable[Line], last_alive: float) -> None:
        self._lanes = {_TRAINER: Lane("trainer")}
        self._ended_in_order = False
        # The spans that were cut short only because their controller went.
        self._orphans: dict[int, Span] = {}
        self.start, self.end = math.inf, last_alive
        for event in events:
            self.start, self.end = min(self.start, event["time"]), max(self.end, event["time"])
            self._add_event(event)
        for lane in self._lanes.values():
            lane.close(self.end)
        self.lanes = [lane for _, lane in sorted(self._lanes.items()) if lane.spans][:_MAX_LANES]
        self.left_out = max(0, len(self._lanes) - _MAX_LANES)

    def at(self, time: float) -> float:
        """In percent."""
        return round(100 * (time - self.start) / (self.end - self.start or 1), 2)

    def ticks(self) -> list[Tick]:
        span = self.end - self.start
        gap = next((gap for gap in _GAPS if span / gap < 8), 86400 * math.ceil(span / 86400 / 7))
        return [Tick(self.at(self.start + n), duration(n)) for n in range(0, int(span) + 1, gap)]

    def _add_event(self, event: Line) -> None:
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
        self._ended_in_order |= name in _ORDERLY_ENDS
        if name in _MARKS:
            lane.marks.append(Mark(time, _MARKS[name], summary_line(describe_event(event))))

    def _lose_trainer(self, last_alive: float) -> None:
        """The event comes just after the successor's start."""
        trainer = self._lanes[_TRAINER]
        if len(trainer.spans) < 2:
            return
        dead = trainer.spans[-2]
        dead.end = end = max(last_alive, dead.start, *(mark.time for mark in trainer.marks[-1:]))
        if not self._ended_in_order:
            trainer.marks.append(Mark(end, "death", f"Job {dead.job} died without notice."))
        self._ended_in_order = False
        for index, lane in self._lanes.items():
            if index != _TRAINER and lane.spans and lane.spans[-1].end is None:
                lane.close(end)
                self._orphans[index] = lane.spans[-1]
