"""`rollouts`, `prompts` and `compare`: the commands that show what a model has learned."""

from collections import Counter
from enum import StrEnum
from typing import Annotated, Any

from typer import Option

from hpc_rl.cli.arguments import AsJson, RunPath, RunPaths
from hpc_rl.cli.output import aligned, note, result, result_json, result_rollout
from hpc_rl.errors import BadInput
from hpc_rl.monitor.formatting import number, one_line, sparkline

SolvedChoice = StrEnum("SolvedChoice", "never sometimes always")
OfEvaluations = Annotated[bool, Option("--eval", help="Those of evaluations, not of training.")]
DataSetName = Annotated[str | None, Option(metavar="NAME", help="Only this data set's.")]

_PROMPT_COLUMNS = "{:>7}  {:<9}  {:>8}  {:>8}  {:<12}  {:<16}  {}"
_CURVE_POINTS = 50


def rollouts(
    path: RunPath,
    as_json: AsJson = False,
    is_eval: OfEvaluations = False,
    rejected: Annotated[
        bool, Option("--rejected", help="Those that a filter, a workflow or an error rejected.")
    ] = False,
    step: Annotated[int | None, Option(min=0, help="Only this step's.")] = None,
    row: Annotated[int | None, Option(min=1, help="Only this row's, counted from 1.")] = None,
    dataset: DataSetName = None,
    reward: Annotated[float | None, Option(help="Only those with this reward.")] = None,
    min_reward: Annotated[float | None, Option(help="Only those with at least this.")] = None,
    max_reward: Annotated[float | None, Option(help="Only those with at most this.")] = None,
) -> None:
    """Print samples with their labels and scores: by default, those that were trained on."""
    from hpc_rl.monitor.samples.rollouts import RolloutFilter, Rollouts
    from hpc_rl.rundir.layout import RunDir

    if reward is not None and (min_reward, max_reward) != (None, None):
        raise BadInput("Give either --reward, or --min-reward and --max-reward.")
    low, high = (min_reward, max_reward) if reward is None else (reward, reward)
    wanted = RolloutFilter(is_eval, rejected, step, row, dataset, low, high)
    found, count = Rollouts(RunDir.open(path), wanted), 0
    for rollout in found:
        (result_json if as_json else result_rollout)(rollout)
        count += 1
    if found.cleared:
        note(f"The samples of {found.cleared} groups are not kept: see checkpoint.keep_rollouts.")
    elif not count:
        note("The run has no such sample.")


def prompts(
    path: RunPath,
    as_json: AsJson = False,
    is_eval: OfEvaluations = False,
    dataset: DataSetName = None,
    solved: Annotated[SolvedChoice | None, Option(help="Only the prompts of this kind.")] = None,
) -> None:
    """Show what each prompt has earned over the run, the hardest first."""
    from hpc_rl.monitor.samples.prompts import PromptHistories
    from hpc_rl.rundir.layout import RunDir

    found = PromptHistories(RunDir.open(path), is_eval=is_eval, dataset=dataset)
    if len(found) and not as_json:
        result(
            _PROMPT_COLUMNS.format(
                "ROW", "SOLVED", "REWARD", "ROLLOUTS", "HISTORY", "LABEL", "PROMPT"
            )
        )
    kinds = Counter[str | None]()
    for prompt in found.by_row() if as_json else found.hardest_first():
        kinds[prompt["solved"]] += 1
        if solved in (None, prompt["solved"]):
            if as_json:
                result_json(prompt)
            else:
                result(_prompt_line(prompt, found.lowest, found.highest))
    counts = ", ".join(f"{kinds[kind]:,} {kind}" for kind in SolvedChoice)
    note(f"{len(found):,} prompts were tried. Solved: {counts}.")


def _prompt_line(prompt: dict[str, Any], lowest: float, highest: float) -> str:
    from hpc_rl.monitor.samples.turns import as_text, parts_of

    def cell(value: object, width: int) -> str:
        text = one_line(as_text(value)[: 2 * width]) if value is not None else "-"
        return text if len(text) <= width else f"{text[: width - 1]}…"

    # The last message, since many prompts begin with the same system message.
    text = next((part.text for part in reversed(parts_of(prompt))), None)
    return _PROMPT_COLUMNS.format(
        *(prompt["row"], prompt["solved"] or "-", number(prompt["reward"]), prompt["rollouts"]),
        sparkline(prompt["rewards"][-12:], lowest, highest),
        cell(prompt["label"], 16),
        f"[{prompt['dataset']}] " * bool(prompt["dataset"]) + cell(text, 60),
    )


def compare(paths: RunPaths, as_json: AsJson = False) -> None:
    """Show runs side by side: rewards, evaluations, GPU-hours, and the settings that differ."""
    from hpc_rl.monitor.comparison import compare_runs, comparison_table, reward_curves
    from hpc_rl.monitor.listing import open_runs

    runs = open_runs(paths)
    found = compare_runs(runs)
    if as_json:
        result_json(found)
        return
    result("\n".join(aligned(comparison_table(found))))
    last = max(each.step for each in found)
    curves = reward_curves(runs, last, _CURVE_POINTS)
    if values := [value for curve in curves for value in curve]:
        low, high = min(values), max(values)
        result(f"\nThe reward from step 1 to {last:,}, between {number(low)} and {number(high)}:")
        lines = [[run.name, sparkline(c, low, high)] for run, c in zip(found, curves, strict=True)]
        result("\n".join(aligned(lines)))
    if warnings := [f"{run.name}: {warning}" for run in found for warning in run.warnings]:
        result("\n".join(["", *warnings]))
