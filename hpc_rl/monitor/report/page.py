"""The report's page. All text passes through `_shown`, and is then escaped."""

import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from hpc_rl.errors import RunError
from hpc_rl.fs.lines import every_line
from hpc_rl.monitor import formatting
from hpc_rl.monitor.report.charts import Chart, Curve, Timeline, chart, curves_of
from hpc_rl.monitor.rollouts import RolloutFields, TrainedRollouts
from hpc_rl.monitor.status import shares, status_of
from hpc_rl.rundir.events import every_event
from hpc_rl.rundir.heartbeat import Usage
from hpc_rl.rundir.layout import RunDir

# After the reward, these are in view. All other metrics are folded away.
_MAIN_CHARTS = {
    "Failed rollouts in evaluations": ("eval/failed",),
    "Staleness, in versions": ("staleness_max",),
    "Seconds": ("train_s", "wait_s", "publish_s"),
    "Loss": ("loss",),
    "Entropy": ("entropy",),
    "Gradient norm": ("grad_norm",),
    "Response length": ("response_length",),
    "Episodes": ("episodes",),
}
_REWARD_SERIES = 6
_TEXT_CHARACTERS = 6000
_NOTABLE_EVENTS = (*formatting.LIVE_EVENTS, "started", "stopping", "completed")
_MAX_EVENTS = 200


def render(run: RunDir) -> str:
    """A report is made to be passed on, so it has only what other users can see of the run."""
    run = RunDir(run.path, is_public=True)
    status, usage = status_of(run), run.usage.resolve() or Usage()
    evaluations = list(every_line(run.evaluations))
    curves, scores = curves_of(every_line(run.metrics)), curves_of(evaluations)
    restarts = [e["step"] + e["replay"] for e in _events(run) if e["event"] == "resumed"]
    notable = (e for e in _events(run) if e["event"] in _NOTABLE_EVENTS)
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_shown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # The template can use every function of `formatting` as a filter.
    environment.filters.update(vars(formatting), clock=_clock, cut=_cut)
    groups, unreadable = _samples(run)
    return environment.get_template("page.html").render(
        status=status,
        job=run.state.read().job,
        path=run.path,
        now=time.time(),
        usage=usage,
        scores=[line for line in evaluations if line.get("reward") is not None],
        timeline=Timeline(_events(run), usage.time),
        events=deque(notable, _MAX_EVENTS),
        groups=groups,
        unreadable=unreadable,
        shares=shares,
        **_charts(curves, scores, max(1, status.step), restarts),
    )


def _events(run: RunDir) -> Iterator[dict[str, Any]]:
    return (line for line in every_event(run) if {"time", "event"} <= line.keys())


def _charts(
    curves: dict[str, Curve], scores: dict[str, Curve], last: int, restarts: list[int]
) -> dict[str, list[Chart]]:
    """Each metric is drawn once, where there is room."""
    curves.pop("time", None)
    for name, curve in scores.items():
        is_all_zero = name.rpartition("/")[2] == "failed" and not any(curve.values)
        if name != "count" and not is_all_zero:
            curves[f"eval/{name}"] = curve
    # A live run has gone on since its status was taken.
    last = max([last, *(curve.steps[-1] for curve in curves.values())])

    def take(title: str, names: tuple[str, ...]) -> list[Chart]:
        found = {name: curves.pop(name) for name in names if name in curves}
        return [chart(title, found, last, restarts)] if found else []

    parts = [n for n in curves if n.startswith("reward/") or n.endswith("/reward")]
    rewards = dict.fromkeys(["reward", "eval/reward", *parts])
    return {
        "reward": take("Reward", tuple(rewards)[:_REWARD_SERIES]),
        "main": [each for title, names in _MAIN_CHARTS.items() for each in take(title, names)],
        "others": [each for name in sorted(curves) for each in take(name, (name,))],
    }


def _samples(run: RunDir) -> tuple[list[list[RolloutFields]], str]:
    """The best and worst rollout of some groups, and the error if they can't be read."""
    try:
        # Where there are prompts, two groups of a step show two of them.
        groups = TrainedRollouts(run).samples(2 if run.state.read().job.data else 1)
    except RunError as error:
        return [], str(error)
    ranked = (sorted(group, key=lambda each: -(each["reward"] or 0)) for group in groups)
    return [group[:1] + group[1:][-1:] for group in ranked], ""


def _shown(value: object) -> object:
    return value if isinstance(value, Markup) else formatting.printable(value)


def _cut(value: object) -> str:
    """The answer is mostly at the end, so the middle goes."""
    text, half = str(value), _TEXT_CHARACTERS // 2
    if len(text) <= _TEXT_CHARACTERS:
        return text
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters are left out]\n{text[-half:]}"


def _clock(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))
