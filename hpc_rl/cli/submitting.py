"""`hpc-rl submit`, with the habits of sbatch."""

import json
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from hpc_rl.cli.arguments import AcceptChanges, JobFile, Overrides
from hpc_rl.cli.output import note, result
from hpc_rl.cli.starting import announce
from hpc_rl.errors import BadInput

if TYPE_CHECKING:
    from hpc_rl.rundir.layout import RunDir
    from hpc_rl.spec.job import Job


def _sbatch(*spellings: str) -> Any:
    return Option(*spellings, metavar="TEXT", help="As for sbatch.", show_default=False)


def submit(
    job_file: JobFile,
    overrides: Overrides = None,
    partition: Annotated[str | None, _sbatch("--partition", "-p")] = None,
    account: Annotated[str | None, _sbatch("--account", "-A")] = None,
    time: Annotated[str | None, _sbatch("--time", "-t")] = None,
    qos: Annotated[str | None, _sbatch("--qos", "-q")] = None,
    constraint: Annotated[str | None, _sbatch("--constraint", "-C")] = None,
    reservation: Annotated[str | None, _sbatch("--reservation")] = None,
    exclude: Annotated[str | None, _sbatch("--exclude", "-x")] = None,
    job_name: Annotated[str | None, _sbatch("--job-name", "-J")] = None,
    dependency: Annotated[str | None, _sbatch("--dependency", "-d")] = None,
    begin: Annotated[str | None, _sbatch("--begin", "-b")] = None,
    mail_type: Annotated[str | None, _sbatch("--mail-type")] = None,
    mail_user: Annotated[str | None, _sbatch("--mail-user")] = None,
    hold: Annotated[bool, Option("--hold", "-H", help="As for sbatch.")] = False,
    sweep: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B", help="A run for each value, or for each combination of several."),
    ] = None,
    wait: Annotated[bool, Option("--wait", "-W", help="Return when the run has ended.")] = False,
    test_only: Annotated[
        bool, Option("--test-only", help="Ask Slurm when it would start, and no more.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the scripts, and no more.")] = False,
    parsable: Annotated[bool, Option("--parsable", help="Print only the job ids.")] = False,
    accept_changes: AcceptChanges = False,
) -> None:
    """Submit a job, to Slurm where there is one, and return."""
    from hpc_rl.roles import launch, preview
    from hpc_rl.spec.load import load_sweep

    both = {"partition": partition, "account": account, "time": time, "qos": qos}
    both |= {"constraint": constraint, "reservation": reservation, "exclude": exclude}
    # The replicas wait for the trainer, and bear its name.
    first = {"job-name": job_name, "dependency": dependency, "begin": begin, "hold": hold or None}
    mail = {"mail-type": mail_type, "mail-user": mail_user}
    flags = [
        f"{role}.sbatch.{name}={json.dumps(value, ensure_ascii=False)}"
        for role, options in (("trainer", both | first | mail), ("rollout", both))
        for name, value in options.items()
        if value is not None
    ]
    jobs = load_sweep(job_file, [*flags, *(overrides or ())], sweep or ())
    for job in jobs:
        _check_executor(job, has_flags=bool(flags))
    if dry_run or test_only:
        foresee = preview.try_submitting if test_only else preview.scripts_for
        result("\n".join(text for job in jobs for text in foresee(job)))
        return
    runs: list[RunDir] = []
    try:
        for run in launch.start_each(jobs, accept_changes=accept_changes, show=note):
            if sweep:
                note(f"{run.path.name}:")
            announce(run, parsable)
            runs.append(run)
    except BadInput:
        if runs:
            note(
                f"{len(runs)} of {len(jobs)} runs were submitted, and go on. Once this is mended, "
                "the same command submits the rest:"
            )
        raise
    if wait:
        from hpc_rl.cli.progress import show_until_end

        with redirect_stdout(sys.stderr if parsable else sys.stdout):
            raise Exit(max([show_until_end(run) for run in runs]))


def _check_executor(job: "Job", has_flags: bool) -> None:
    from hpc_rl.roles.launch import as_started, with_executor

    executor = as_started(job).cluster.executor
    if has_flags and executor != "slurm":
        raise BadInput(
            f"sbatch's flags would do nothing, since {job.name} has the {executor} executor. "
            "Remove them, or add cluster.executor=slurm."
        )
    if executor == "local" and with_executor(job, None).cluster.executor == "slurm":
        note(f"{job.name} began on this machine, and stays. cluster.executor=slurm moves it.")
