"""The commands that act on a run that has begun."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from hpc_rl.cli.arguments import RunPath
from hpc_rl.cli.output import note, result


def wait(path: RunPath) -> None:
    """Show progress until the run ends, and exit with its status."""
    from hpc_rl.cli.progress import show_until_end
    from hpc_rl.rundir.layout import RunDir

    raise Exit(show_until_end(RunDir.open_to_steer(path)))


def cancel(path: RunPath) -> None:
    """Stop a run and all its jobs, until a person resumes it."""
    from hpc_rl.roles import launch
    from hpc_rl.rundir.layout import RunDir
    from hpc_rl.rundir.state import Ending

    ending = launch.stop(
        RunDir.open_to_steer(path), Ending("cancelled", "`hpc-rl cancel` was used.")
    ).ending
    assert ending
    result(f"{path} is {ending.state}.")


def scale(path: RunPath, replicas: Annotated[int, Argument(metavar="N", min=1)]) -> None:
    """Change the number of replicas, while training goes on."""
    from hpc_rl.roles import launch
    from hpc_rl.rundir.layout import RunDir

    run = RunDir.open_to_steer(path)
    launch.scale(run, replicas)
    result(f"{path} has {replicas} replica(s).")
    if ending := run.state.read().ending:
        note(f"It is {ending.state}, so none was started.")


def export(
    path: RunPath,
    folder: Annotated[Path, Argument(metavar="DIR", help="A new folder.", show_default=False)],
    step: Annotated[int | None, Option(help="Default: the newest that is saved.")] = None,
) -> None:
    """Write a saved step's weights as final/ would hold them."""
    from hpc_rl.roles.export import export
    from hpc_rl.rundir.layout import RunDir

    note(f"Exported step {export(RunDir.open_to_steer(path), folder, step)}.")
    result(folder)
