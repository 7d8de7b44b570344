"""Finding runs: by a job's id, or under a folder."""

import os
from collections.abc import Iterable
from pathlib import Path

from hpc_rl.cluster.comments import run_of_job
from hpc_rl.errors import BadInput
from hpc_rl.rundir.layout import RunDir


def open_run(name: Path) -> RunDir:
    """A run directory, or the id of one of a run's Slurm jobs."""
    if os.path.exists(name) or not str(name).replace("_", "").replace("+", "").isdecimal():
        return RunDir.open(name)
    if not (path := run_of_job(str(name))):
        raise BadInput(
            f"There is no folder {name}, and Slurm knows no job {name} of hpc-rl's. It forgets an "
            "ended job after a few minutes: give the run directory."
        )
    return RunDir.open(path)


class Search:
    """It follows no link below a root, and looks inside no hidden folder and no run's own."""

    def __init__(self, roots: Iterable[Path], depth: int) -> None:
        self.runs: list[Path] = []
        # What may have hidden runs.
        self.gaps: list[str] = []
        for root in roots:
            self._visit(Path(os.path.realpath(root)), depth)

    def _visit(self, folder: Path, depth: int) -> None:
        try:
            with os.scandir(folder) as entries:
                inside = {each.name for each in entries if each.is_dir(follow_symlinks=False)}
        except OSError as error:
            self.gaps.append(f"{folder} can't be searched: {error.strerror}.")
            return
        run = RunDir(folder)
        # Any two will do, so that a run that has lost a part is shown as damaged.
        if len(inside & {run.journal.name, run.inputs.name, run.control.name}) > 1:
            self.runs.append(folder)
            # It may only look like one, and hold many.
            inside -= {*run.own_names(), run.wandb.name}
        if depth:
            for name in sorted(name for name in inside if not name.startswith(".")):
                self._visit(folder / name, depth - 1)
