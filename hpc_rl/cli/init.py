"""`init` and `schema`: the commands that help to write a job file or a site profile."""

import json
import os
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument

from hpc_rl.cli.output import note, result
from hpc_rl.errors import BadInput, did_you_mean

DEFAULT_STARTER = "arithmetic"


def init(
    starter: Annotated[
        str, Argument(help="A shipped job, such as cartpole or gsm8k, or site for a profile.")
    ] = DEFAULT_STARTER,
    folder: Annotated[Path, Argument(metavar="[DIR]", help="Where to write it.")] = Path(),
) -> None:
    """Write a job file to start from, or draft a site profile from what Slurm says."""
    from hpc_rl.cluster.slurm import commands as slurm
    from hpc_rl.spec.site import SITE_VARIABLE, default_site

    if starter == "site":
        from hpc_rl.cluster.slurm.site import draft_profile

        _write_new(profile := folder / "site.yaml", draft_profile().encode())
        result(profile)
        export = f"export {SITE_VARIABLE}={shlex.quote(str(profile.absolute()))}"
        note(f"Check it, then run: {export}; hpc-rl doctor")
        return
    result(job := write_starter(starter, folder))
    if (first := job.with_suffix("") / "first.yaml").exists():
        note(f"First train what it starts from: hpc-rl run {shlex.quote(str(first))}")
    note(f"Train it with: hpc-rl run {shlex.quote(str(job))}")
    if slurm.is_installed() and not default_site():
        note("For this cluster's partitions and GPUs, draft a profile with: hpc-rl init site")


def schema() -> None:
    """Print a JSON Schema of job files and site profiles, for editors."""
    from hpc_rl.spec.schema import job_schema

    result(json.dumps(job_schema(), indent=1))


def starter_names() -> list[str]:
    """The default comes first."""
    from hpc_rl.spec.load import SHIPPED_JOBS

    names = sorted(job.stem for job in SHIPPED_JOBS.glob("*.yaml"))
    return sorted(names, key=lambda name: name != DEFAULT_STARTER)


def write_starter(name: str, folder: Path) -> Path:
    """Returns the job file. If any of the starter's files exists, none is written."""
    from hpc_rl.spec.load import SHIPPED_JOBS

    names = starter_names()
    if name not in names:
        raise BadInput(
            f'There is no starter "{name}".{did_you_mean(name, names)} '
            f"The starters are {', '.join(names)}; a folder to write to comes after one."
        )
    beside = sorted(file for file in (SHIPPED_JOBS / name).glob("*") if file.is_file())
    sources = [*beside, SHIPPED_JOBS / f"{name}.yaml"]
    targets = [folder / source.relative_to(SHIPPED_JOBS) for source in sources]
    if taken := [target for target in targets if os.path.lexists(target)]:
        raise BadInput(
            f"{taken[-1]} already exists, so nothing was written. "
            f"Name another folder: hpc-rl init {name} DIR."
        )
    for source, target in zip(sources, targets, strict=True):
        _write_new(target, source.read_bytes())
    return targets[-1]


def _write_new(target: Path, data: bytes) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("xb") as file:
            file.write(data)
    except OSError as error:
        raise BadInput(f"Can't write {target}: {error.strerror}. Name another folder.") from None
