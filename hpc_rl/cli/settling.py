"""The commands for the first hour on a cluster."""

import shlex
import shutil
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from hpc_rl.cli.output import note, result
from hpc_rl.cli.starters import write_site, write_starter

_MARKS = {"ok": "ok  ", "note": "note", "fault": "FAIL"}


def init(
    starter: Annotated[
        str, Argument(help="A shipped job, such as cartpole or gsm8k, or site for a profile.")
    ] = "arithmetic",
    folder: Annotated[Path, Argument(metavar="[DIR]", help="Where to write it.")] = Path(),
) -> None:
    """Write a job file to start from, or draft a site profile from what Slurm says."""
    from hpc_rl.spec.site import SITE_VARIABLE, default_site

    if starter == "site":
        result(profile := write_site(folder))
        export = f"export {SITE_VARIABLE}={shlex.quote(str(profile.absolute()))}"
        note(f"Read it through, then: {export}; hpc-rl doctor")
        return
    result(job := write_starter(starter, folder))
    if (first := job.with_suffix("") / "first.yaml").exists():
        note(f"First train what it starts from: hpc-rl run {shlex.quote(str(first))}")
    note(f"Train it with: hpc-rl run {shlex.quote(str(job))}")
    if shutil.which("sinfo") and not default_site():
        note("For this cluster's partitions and GPUs, draft a profile with: hpc-rl init site")


def doctor(
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="[JOB] [KEY=VALUE]...", help="Default: the site profile alone."),
    ] = None,
) -> None:
    """Try the cluster with a short job, and say how to mend what fails."""
    from hpc_rl.doctor.visit import examine
    from hpc_rl.spec.load import job_layers, load_job

    words = arguments or []
    if words and ("=" not in words[0] or Path(words[0]).is_file()):
        job = load_job(words[0], words[1:])
    else:
        job = job_layers(None, words).to_job()
    faults = 0
    for finding in examine(job, note):
        faults += finding.verdict == "fault"
        result(
            f"{_MARKS[finding.verdict]}  {finding.topic}: {finding.text}".replace("\n", "\n      ")
        )
        if finding.mend:
            result(f"      -> {finding.mend}")
    result(f"{faults} check(s) failed." if faults else "This cluster is fit for hpc-rl.")
    raise Exit(int(faults > 0))


def schema() -> None:
    """Print a JSON Schema of job files and site profiles, for editors."""
    import json

    from hpc_rl.spec.schema import job_schema

    result(json.dumps(job_schema(), indent=1))
