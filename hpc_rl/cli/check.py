"""The command that scores a model, or a control job's modules, with no trainer."""

from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from hpc_rl.cli.arguments import AsJson, JobFile, Overrides
from hpc_rl.cli.output import note, number, result, result_json, result_rollout
from hpc_rl.errors import BadInput

Scores = tuple[list[dict[str, Any]], dict[str, Any]]


def evaluate(
    job_file: JobFile,
    overrides: Overrides = None,
    limit: Annotated[
        int | None, Option(min=1, help="Prompts of each data set, or episodes.")
    ] = None,
    weights: Annotated[Path | None, Option(help="A control job's saved modules.")] = None,
    shown: Annotated[int, Option("--show", min=0, help="How many rollouts to print.")] = 8,
    as_json: AsJson = False,
) -> None:
    """Score a model on held-out prompts (name one with model=FOLDER), or modules on episodes."""
    from hpc_rl.spec.load import job_layers

    if job_layers(job_file, overrides or ()).get("env") is not None:
        rollouts, figures = _score_modules(job_file, overrides or [], weights, limit)
    elif weights:
        raise BadInput(f"--weights is for control jobs. For a language job write model={weights}.")
    else:
        rollouts, figures = _score_model(job_file, overrides or [], limit)
    if as_json:
        result_json({**figures, "rollouts": rollouts})
    else:
        for rollout in rollouts[:shown]:
            result_rollout(rollout)
        result("\n".join(f"{name} {number(value)}" for name, value in figures.items()))
    raise Exit(0 if rollouts else 1)


def _score_model(job_file: Path, overrides: list[str], limit: int | None) -> Scores:
    from hpc_rl.lm.family import describe_sample
    from hpc_rl.scripting.arguments import job_of
    from hpc_rl.scripting.evaluate import score

    samples, figures = score(job_of(job_file, overrides), limit, note)
    return [describe_sample(sample) for sample in samples], figures


def _score_modules(
    job_file: Path, overrides: list[str], weights: Path | None, limit: int | None
) -> Scores:
    from hpc_rl.control.evaluate import score
    from hpc_rl.spec.load import load_job

    episodes, figures = score(load_job(job_file, overrides), weights, limit, note)
    return [{"episode": index, **each} for index, each in enumerate(episodes)], figures
