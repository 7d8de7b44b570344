"""The report of several runs: their curves on common axes, and a table of how they differ."""

import math
from collections.abc import Sequence

from hpc_rl.fs.lines import every_line
from hpc_rl.monitor.comparison import compare_runs, comparison_table
from hpc_rl.monitor.report.charts import Chart, Curve, chart, curves_of, smoothed
from hpc_rl.monitor.report.examples import examples_of
from hpc_rl.monitor.report.page import changes_of
from hpc_rl.monitor.report.template import fill
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.learning import before_filter

_WIDE = {"reward": "Reward in training", "eval/reward": "Reward in evaluations"}
_SMALL = {
    "is_success": "Success",
    "mixed_share": "Groups with mixed rewards",
    "truncated_share": "Responses cut off",
    "response_length": "Response length",
    "entropy": "Entropy",
    "kl": "KL divergence",
    "teacher_kl": "KL divergence from the teacher",
    "loss": "Loss",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "step_s": "Seconds a step",
}
# With more points, noisy curves hide one another.
_POINTS = 50
# Finding a run's rollouts reads its whole journal.
_RUNS_WITH_ROLLOUTS = 8


def render_comparison(runs: Sequence[RunDir]) -> str:
    """Like a run's own report, it has only what other users can see."""
    runs = [RunDir(run.path, is_public=True) for run in runs]
    compared = compare_runs(runs)
    named = {each.name: run for each, run in zip(compared, runs, strict=True)}
    window = max(1, math.ceil(max(each.step for each in compared) / _POINTS))
    curves = {name: _curves(run, window) for name, run in named.items()}
    last = max([1, *(curve.steps[-1] for own in curves.values() for curve in own.values())])
    changes = [
        (step, f"{how} (in {name})") for name, run in named.items() for step, how in changes_of(run)
    ]

    def charts(titles: dict[str, str]) -> list[Chart]:
        return [
            chart(
                title, {n: own.get(metric, Curve()) for n, own in curves.items()}, last, (), changes
            )
            for metric, title in titles.items()
            if any(metric in own for own in curves.values())
        ]

    return fill(
        "comparison.html",
        runs=compared,
        table=comparison_table(compared),
        wide=charts(_WIDE),
        small=charts(_SMALL),
        window=window,
        changes=changes,
        examples={n: examples_of(run, 1) for n, run in list(named.items())[:_RUNS_WITH_ROLLOUTS]},
    )


def _curves(run: RunDir, window: int) -> dict[str, Curve]:
    """From before the filter, where the run has one."""
    lines = map(before_filter, every_line(run.metrics))
    found = {n: smoothed(each, window) for n, each in curves_of(lines, _WIDE | _SMALL).items()}
    scores = curves_of(every_line(run.evaluations), ["reward"])
    return found | {f"eval/{name}": curve for name, curve in scores.items()}
