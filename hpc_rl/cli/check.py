"""`check`, `doctor`, `bench` and `eval`: commands that try something out, and start no run."""

import tempfile
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from hpc_rl.cli.arguments import AsJson, JobFile, Overrides
from hpc_rl.cli.output import note, result, result_json, result_rollout
from hpc_rl.errors import BadInput
from hpc_rl.monitor.formatting import number

_MARKS = {"ok": "ok  ", "note": "note", "fault": "FAIL"}

Scores = tuple[list[dict[str, Any]], dict[str, Any]]


def check(job_file: JobFile, overrides: Overrides = None) -> None:
    """Validate a job and its data, and try its workflow and reward on scripted replies."""
    from hpc_rl.cluster.executors.local import current_origin
    from hpc_rl.cluster.resources import replica_count, trainer_ranks
    from hpc_rl.launch.inputs import check_resources, stage_inputs, total_steps
    from hpc_rl.launch.lifecycle import with_executor
    from hpc_rl.roles.family import family_of
    from hpc_rl.spec.load import load_job

    job = with_executor(load_job(job_file, overrides or ()), None)
    check_resources(job, current_origin())
    with tempfile.TemporaryDirectory(prefix="hpc-rl-check-") as folder:
        inputs, _, _ = stage_inputs(job, Path(folder), result)
        warnings = family_of(job).try_out(job, inputs, result)
    verdict = f"can run, but has {warnings} warning(s)" if warnings else "is sound"
    result(
        f"\n{job_file} {verdict}: {total_steps(job, inputs)} steps of {job.trainer.batch_size} "
        f"groups, on {trainer_ranks(job)} rank(s) and {replica_count(job)} replica(s)."
    )


def doctor(
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="[JOB] [KEY=VALUE]...", help="Without a job, the site profile is tried."),
    ] = None,
) -> None:
    """Try the cluster with a short job, and say how to fix what fails."""
    from hpc_rl.doctor.examine import examine
    from hpc_rl.spec.load import job_layers, load_job

    words = arguments or []
    if words and ("=" not in words[0] or Path(words[0]).is_file()):
        job = load_job(words[0], words[1:])
    else:
        job = job_layers({}, words).to_job()
    faults = 0
    for finding in examine(job, note):
        faults += finding.verdict == "fault"
        text = finding.text.replace("\n", "\n      ")
        result(f"{_MARKS[finding.verdict]}  {finding.topic}: {text}")
        if finding.fix:
            result(f"      -> {finding.fix}")
    result(f"{faults} check(s) failed." if faults else "This cluster is fit for hpc-rl.")
    raise Exit(int(faults > 0))


def bench(
    job_file: JobFile,
    overrides: Overrides = None,
    steps: Annotated[int, Option(min=1, help="How many steps to time, after one to warm up.")] = 3,
    random_weights: Annotated[
        bool, Option("--random-weights", help="Build the model from its config.json alone.")
    ] = False,
    profile: Annotated[
        Path | None, Option(help="Write a trace of one more step to this file, for Perfetto.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure the job's trainer alone, on this machine, with made-up samples."""
    from hpc_rl.cluster.resources import format_bytes
    from hpc_rl.launch.bench import bench
    from hpc_rl.launch.lifecycle import with_executor
    from hpc_rl.spec.load import load_job

    job = with_executor(load_job(job_file, overrides or ()), "local")
    metrics = bench(job, steps, random_weights, profile)
    if as_json:
        result_json(metrics)
    else:
        shown = {name: number(value) for name, value in metrics.items()}
        shown["peak_memory"] = format_bytes(metrics["peak_memory"] or 0)
        result("\n".join(f"{name} {value}" for name, value in shown.items()))


def evaluate(
    job_file: JobFile,
    overrides: Overrides = None,
    limit: Annotated[
        int | None, Option(min=1, help="How many prompts of each data set, or episodes, to score.")
    ] = None,
    weights: Annotated[
        Path | None, Option(help="The folder of a control job's saved modules.")
    ] = None,
    shown: Annotated[int, Option("--show", min=0, help="How many rollouts to print.")] = 8,
    as_json: AsJson = False,
) -> None:
    """Score a model on held-out prompts (name one with model=FOLDER), or modules on episodes."""
    from hpc_rl.spec.load import job_layers

    if job_layers(job_file, overrides or ()).get("env") is not None:
        rollouts, metrics = _score_modules(job_file, overrides or [], weights, limit)
    elif weights:
        raise BadInput(f"--weights is for control jobs. For a language job write model={weights}.")
    else:
        rollouts, metrics = _score_model(job_file, overrides or [], limit)
    if as_json:
        result_json({**metrics, "rollouts": rollouts})
    else:
        for rollout in rollouts[:shown]:
            result_rollout(rollout)
        result("\n".join(f"{name} {number(value)}" for name, value in metrics.items()))
    raise Exit(0 if rollouts else 1)


def _score_model(job_file: Path, overrides: list[str], limit: int | None) -> Scores:
    from hpc_rl.lm.family import describe_sample
    from hpc_rl.scripting.arguments import job_of
    from hpc_rl.scripting.evaluate import score

    samples, metrics = score(job_of(job_file, overrides), limit, note)
    return [describe_sample(sample) for sample in samples], metrics


def _score_modules(
    job_file: Path, overrides: list[str], weights: Path | None, limit: int | None
) -> Scores:
    from hpc_rl.control.evaluate import score
    from hpc_rl.spec.load import load_job

    episodes, metrics = score(load_job(job_file, overrides), weights, limit, note)
    return [{"episode": index, **each} for index, each in enumerate(episodes)], metrics
