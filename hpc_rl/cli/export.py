"""`export`, `report` and `wandb`: the commands that take weights or metrics out of a run."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hpc_rl.cli.arguments import RunOrJob, RunPath, RunPaths
from hpc_rl.cli.output import note, result
from hpc_rl.errors import BadInput


def export(
    path: RunPath,
    folder: Annotated[Path, Argument(metavar="DIR", help="A new folder.", show_default=False)],
    step: Annotated[int | None, Option(help="Default: the newest saved step.")] = None,
) -> None:
    """Write a saved step's weights in the form that final/ has."""
    from hpc_rl.launch.export import export
    from hpc_rl.rundir.layout import RunDir

    step = export(RunDir.open_to_modify(path), folder, step)
    note(f"Exported step {step}.")
    result(folder)


def report(
    paths: RunPaths,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Default: RUN/report.html, or for several runs comparison.html.",
        ),
    ] = None,
) -> None:
    """Write one HTML file with a run's curves, timeline and rollouts, or one that compares runs."""
    from hpc_rl.fs.atomic import write_atomic
    from hpc_rl.monitor.listing import open_runs
    from hpc_rl.monitor.report.comparison import render_comparison
    from hpc_rl.monitor.report.page import render

    runs = open_runs(paths)
    target = output or (Path("comparison.html") if runs[1:] else runs[0].report)
    if target.suffix.lower() not in (".html", ".htm"):
        raise BadInput(f"{target} is not the name of an HTML file. End it with .html.")
    page = render_comparison(runs) if runs[1:] else render(runs[0])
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
    follow: Annotated[
        bool, Option("--follow", "-f", help="Keep sending until the run ends.")
    ] = False,
) -> None:
    """Send a run's metrics to Weights & Biases, from a host that has the internet."""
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
