"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def _keys_like(incomplete: str) -> list[str]:
    from hpc_rl.spec.schema import job_schema, keys_of

    return [f"{key}=" for key in keys_of(job_schema()) if key.startswith(incomplete)]


JobFile = Annotated[Path, Argument(metavar="JOB", help="A job file.", show_default=False)]
RunPath = Annotated[Path, Argument(metavar="RUN", help="A run directory.", show_default=False)]
RunOrJob = Annotated[
    Path, Argument(metavar="RUN", help="A run directory, or a Slurm job's id.", show_default=False)
]
RunPaths = Annotated[
    list[Path],
    Argument(metavar="RUN...", help="Run directories, or Slurm jobs' ids.", show_default=False),
]
Overrides = Annotated[
    list[str] | None,
    Argument(
        metavar="[KEY=VALUE]...",
        help="Settings to override, such as trainer.lr=3e-6.",
        show_default=False,
        autocompletion=_keys_like,
    ),
]
AcceptChanges = Annotated[
    bool,
    Option("--accept-changes", help="Replace the run's copies with edited Python and data files."),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
