"""The report of one run."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from hpc_rl.errors import RunError
from hpc_rl.fs.lines import every_line
from hpc_rl.monitor import formatting
from hpc_rl.monitor.report.charts import Chart, Curve, chart, curves_of
from hpc_rl.monitor.report.examples import examples_of
from hpc_rl.monitor.report.template import fill
from hpc_rl.monitor.report.timeline import Timeline
from hpc_rl.monitor.status import shares, status_of
from hpc_rl.rundir.events import every_event
from hpc_rl.rundir.heartbeat import Usage
from hpc_rl.rundir.journal.segments import read_tail
from hpc_rl.rundir.layout import RunDir

# After the reward, these are in view. All other metrics are folded away.
_MAIN_CHARTS = {
    "Failed rollouts in evaluations": ("eval/failed",),
    "Success": ("is_success", "eval/is_success"),
    "Groups with mixed rewards": ("mixed_share", "unfiltered_mixed_share"),
    "Responses cut off": ("truncated_share", "unfiltered_truncated_share"),
    "Response length": ("response_length", "response_length_max"),
    "Entropy": ("entropy",),
    "Groups rejected, and attempts failed": ("rejected", "failed_attempts"),
    "Loss": ("loss",),
    "Gradient norm": ("grad_norm",),
    "Staleness, in versions": ("staleness_max",),
    "Seconds": ("train_s", "wait_s", "publish_s"),
    "Episodes": ("episodes",),
}
# These are drawn only if they have ever been above 0.
_COUNTS_OF_FAILURES = ("failed", "rejected", "failed_attempts")
_REWARD_SERIES = 8
_PROMPTS = 3
_NOTABLE_EVENTS = (*formatting.LIVE_EVENTS, "started", "stopping", "completed")
_MAX_EVENTS = 200


def render(run: RunDir) -> str:
    """A report is made to be passed on, so it has only what other users can see of the run."""
    run = RunDir(run.path, is_public=True)
    status, usage = status_of(run), run.usage.resolve() or Usage()
    evaluations = list(every_line(run.evaluations))
    curves, scores = curves_of(every_line(run.metrics)), curves_of(evaluations)
    restarts = [e["step"] + e["replay"] for e in _events(run) if e["event"] == "resumed"]
    changes = changes_of(run)
    # Every change begins with a restart.
    restarts = list(set(restarts) - {step for step, _ in changes})
    notable = (e for e in _events(run) if e["event"] in _NOTABLE_EVENTS)
    examples, unreadable = examples_of(run, _PROMPTS)
    return fill(
        "page.html",
        status=status,
        job=run.state.read().job,
        path=run.path,
        usage=usage,
        scores=[line for line in evaluations if line.get("reward") is not None],
        timeline=Timeline(_events(run), usage.time),
        events=deque(notable, _MAX_EVENTS),
        changes=changes,
        examples=examples,
        unreadable=unreadable,
        shares=shares,
        **_charts(curves, scores, max(1, status.step), restarts, changes),
    )


def changes_of(run: RunDir) -> list[tuple[int, str]]:
    """The steps after which the settings changed, and how. The rollouts show a damaged journal."""
    with suppress(RunError):
        return [(each.step, each.description) for each in read_tail(run.journal).ledger.changes]
    return []


def _events(run: RunDir) -> Iterator[dict[str, Any]]:
    return (line for line in every_event(run) if {"time", "event"} <= line.keys())


def _charts(
    curves: dict[str, Curve],
    scores: dict[str, Curve],
    last: int,
    restarts: list[int],
    changes: list[tuple[int, str]],
) -> dict[str, list[Chart]]:
    """Each metric is drawn once, where there is room."""
    curves |= {f"eval/{name}": curve for name, curve in scores.items()}
    for name, curve in list(curves.items()):
        never_failed = name.rpartition("/")[2] in _COUNTS_OF_FAILURES and not any(curve.values)
        if never_failed or name in ("time", "revision", "eval/count"):
            del curves[name]
    # A live run has gone on since its status was taken.
    last = max([last, *(curve.steps[-1] for curve in curves.values())])

    def take(title: str, names: tuple[str, ...]) -> list[Chart]:
        found = {name: curves.pop(name) for name in names if name in curves}
        return [chart(title, found, last, restarts, changes)] if found else []

    parts = [n for n in curves if n.startswith("reward/") or n.endswith("/reward")]
    rewards = dict.fromkeys(["reward", "eval/reward", "unfiltered_reward", *parts])
    return {
        "reward": take("Reward", tuple(rewards)[:_REWARD_SERIES]),
        "main": [each for title, names in _MAIN_CHARTS.items() for each in take(title, names)],
        "others": [each for name in sorted(curves) for each in take(name, (name,))],
    }
