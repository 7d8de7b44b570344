"""The commands that only read a run."""

import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from hpc_rl.cli.arguments import AsJson, RunOrJob, RunPath
from hpc_rl.cli.output import aligned, note, result, result_json, result_rollout
from hpc_rl.errors import BadInput


class RoleName(StrEnum):
    trainer = "trainer"
    rollout = "rollout"


def status(path: RunOrJob, as_json: AsJson = False) -> None:
    """Show a run's state, jobs and time left, and why it waits or failed."""
    from hpc_rl.monitor.formatting import describe_evaluation
    from hpc_rl.monitor.listing import open_run
    from hpc_rl.monitor.status import headline, job_rows, status_of

    run = open_run(path)
    found = status_of(run)
    if as_json:
        result_json(found)
        return
    result(f"{found.name}: {headline(found)}")
    if found.evaluation:
        result(describe_evaluation(found.evaluation))
    if not path.exists():
        result(f"The run is in {run.path}")
    result("\n".join(filter(None, [found.reason, *found.warnings, found.advice])))
    if len(rows := job_rows(found)) > 1:
        result("\n".join(["", *aligned(rows)]))


def logs(
    path: RunOrJob,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the run ends.")] = False,
    role: Annotated[RoleName | None, Option(help="Default: both.")] = None,
    lines: Annotated[int, Option("--lines", "-n", min=0, help="Of each log. 0 is all.")] = 200,
) -> None:
    """Print the end of each job's log."""
    from hpc_rl.monitor.listing import open_run
    from hpc_rl.monitor.logs import may_read_logs, read_logs

    run, shown = open_run(path), None
    roles = [each.value for each in RoleName if role in (None, each)]
    if not may_read_logs(run):
        note("The jobs' own output may show secrets, so it is the owner's. These are the events.")
    for file, text in read_logs(run, roles, lines or None, follow):  # type: ignore[arg-type]
        if file != shown:
            result(f"==> {file.relative_to(run.path)} <==")
        shown = file
        result(text)
    if not shown:
        note("No job has logged anything yet.")


def audit(path: RunPath, as_json: AsJson = False) -> None:
    """Check a run's record. Nothing may be skipped, trained twice, made twice or too stale."""
    from hpc_rl.rundir.audit import audit_run
    from hpc_rl.rundir.layout import RunDir

    found = audit_run(RunDir.open(path))
    if as_json:
        result_json(found)
    else:
        for name in found.__struct_fields__[1:-1]:
            result(f"{name:<17}{getattr(found, name)}")
        result("\n".join(found.problems) or "Every promise holds.")
    raise Exit(0 if found.ok else 1)


def rollouts(
    path: RunPath,
    as_json: AsJson = False,
    step: Annotated[int | None, Option(help="Only this step's.")] = None,
) -> None:
    """Print the rollouts that were trained on."""
    from hpc_rl.monitor.rollouts import TrainedRollouts
    from hpc_rl.rundir.layout import RunDir

    found = TrainedRollouts(RunDir.open(path), step)
    for rollout in found:
        if as_json:
            result_json(rollout)
        else:
            result_rollout(rollout)
    if found.cleared:
        note(f"{found.cleared} older groups are left out: see checkpoint.keep_rollouts.")


# MERGED: The commands that draw a run, or send it to be drawn.


def top(
    path: RunOrJob,
    once: Annotated[bool, Option("--once", help="Print one screen, as into a file.")] = False,
) -> None:
    """Watch a run live. q leaves, and the run goes on."""
    from hpc_rl.cli.dashboard import show
    from hpc_rl.monitor.listing import open_run

    show(open_run(path), once)


def report(
    path: RunOrJob,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Default: RUN/report.html.")
    ] = None,
) -> None:
    """Write one HTML file with a run's curves, timeline and sample rollouts."""
    from hpc_rl.fs.atomic import write_atomic
    from hpc_rl.monitor.listing import open_run
    from hpc_rl.monitor.report.page import render

    run = open_run(path)
    target, page = output or run.report, render(run)
    if target.suffix.lower() not in (".html", ".htm"):
        raise BadInput(f"{target} is no name for a web page. End it with .html.")
    try:
        write_atomic(target, page.encode())
    except OSError as error:
        raise BadInput(f"Can't write {target}: {error.strerror}. Name another with -o.") from None
    result(target)


def wandb(
    path: RunOrJob,
    project: Annotated[str | None, Option(help="Default: the job's wandb.project.")] = None,
    entity: Annotated[str | None, Option(help="Default: the job's wandb.entity.")] = None,
    offline: Annotated[bool, Option("--offline", help="Only write RUN/wandb/.")] = False,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the run ends.")] = False,
) -> None:
    """Send a run's figures to Weights & Biases, from a host that has the internet."""
    from hpc_rl.monitor.listing import open_run
    from hpc_rl.monitor.wandb_upload import upload
    from hpc_rl.roles.wandb_process import check_wandb
    from hpc_rl.spec.job import WandbSettings

    run = open_run(path)
    check_wandb()
    own = run.state.read().job.wandb or WandbSettings()

    def goes_on() -> bool:
        if is_live := follow and not run.state.read().ending:
            time.sleep(5)
        return is_live

    settings = WandbSettings(
        project=project or own.project, entity=entity or own.entity, offline=offline
    )
    result(upload(run, settings, goes_on))
