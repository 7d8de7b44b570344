"""`status`, `logs`, `top` and `audit`: the commands that show how a run is doing."""

from enum import StrEnum
from typing import Annotated

from typer import Exit, Option

from hpc_rl.cli.arguments import AsJson, RunOrJob, RunPath
from hpc_rl.cli.output import aligned, note, result, result_json

RoleName = StrEnum("RoleName", "trainer rollout serve")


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
    result("\n".join(filter(None, [found.reason, *found.warnings, found.sizing, found.advice])))
    if len(rows := job_rows(found)) > 1:
        result("\n".join(["", *aligned(rows)]))


def logs(
    path: RunOrJob,
    follow: Annotated[
        bool, Option("--follow", "-f", help="Keep printing until the run ends.")
    ] = False,
    role: Annotated[RoleName | None, Option(help="Only this role's logs. Default: all.")] = None,
    lines: Annotated[
        int, Option("--lines", "-n", min=0, help="Lines of each log. 0 prints all.")
    ] = 200,
) -> None:
    """Print the end of each job's log."""
    from hpc_rl.monitor.follow import may_read_logs, read_logs
    from hpc_rl.monitor.listing import open_run

    run, shown = open_run(path), None
    roles = [each.value for each in RoleName if role in (None, each)]
    if not may_read_logs(run):
        note("Logs may show secrets, so only the run's owner can read them. These are its events.")
    for file, text in read_logs(run, roles, lines or None, follow):
        if file != shown:
            result(f"==> {file.relative_to(run.path)} <==")
        shown = file
        result(text)
    if not shown:
        note("No job has logged anything yet.")


def audit(path: RunPath, as_json: AsJson = False) -> None:
    """Check that nothing was skipped, trained twice, generated twice or too stale."""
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


def top(
    path: RunOrJob,
    once: Annotated[bool, Option("--once", help="Print one screen and exit.")] = False,
) -> None:
    """Watch a run live. Press q to leave; the run goes on."""
    from hpc_rl.cli.live_views import show_dashboard
    from hpc_rl.monitor.listing import open_run

    show_dashboard(open_run(path), once)
