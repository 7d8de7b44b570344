"""The commands that start a run."""

import json
import os
import shlex
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from hpc_rl.cli.arguments import AcceptChanges, JobFile, Overrides, RunPath
from hpc_rl.cli.output import note, result
from hpc_rl.errors import BadInput

if TYPE_CHECKING:
    from hpc_rl.rundir.layout import RunDir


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
        inputs = stage_inputs(job, Path(folder), result).inputs
        warnings = family_of(job).try_out(job, inputs, result)
    verdict = f"can run, but has {warnings} warning(s)" if warnings else "is sound"
    result(
        f"\n{job_file} {verdict}: {total_steps(job, inputs)} steps of {job.trainer.batch_size} "
        f"groups, on {trainer_ranks(job)} rank(s) and {replica_count(job)} replica(s)."
    )


def run(
    job_file: JobFile, overrides: Overrides = None, accept_changes: AcceptChanges = False
) -> None:
    """Train, here unless the job says otherwise, and show progress. Continues an unfinished run."""
    from hpc_rl.cli.progress import show_until_end
    from hpc_rl.launch import lifecycle
    from hpc_rl.rundir.layout import RunDir
    from hpc_rl.rundir.state import Ending
    from hpc_rl.spec.load import load_job

    job = load_job(job_file, overrides or ())
    directory = RunDir(job.run_dir)
    on_one_node = os.environ.get("SLURM_JOB_NUM_NODES") == "1" and "SLURMD_NODENAME" in os.environ
    if "SLURM_JOB_ID" in os.environ and not (job.cluster.executor or on_one_node):
        note(
            "This runs on this host alone. cluster.executor=allocation uses your Slurm job's nodes."
        )
    try:
        lifecycle.start(job, "local", accept_changes=accept_changes, show=note)
        if not _is_complete(directory):
            note(f"The run is in {directory.path}")
            raise Exit(show_until_end(directory))
    except KeyboardInterrupt:
        if not directory.holds_run():
            raise
        if directory.state.read().job.cluster.executor != "slurm":
            note("Stopping, with a checkpoint. The same command goes on from there.")
            lifecycle.stop(directory, Ending("interrupted", "It was stopped with Ctrl-C."))
        else:
            note(f"The run goes on. `hpc-rl cancel {shlex.quote(str(directory.path))}` stops it.")
        raise Exit(130) from None


def resume(
    path: RunPath,
    overrides: Overrides = None,
    if_interrupted: Annotated[
        bool, Option("--if-interrupted", help="For cron: leave a run that has ended as it is.")
    ] = False,
    accept_changes: AcceptChanges = False,
) -> None:
    """Go on with a run. Safe at any time, and may change its resources or its steps."""
    from hpc_rl.cluster.executors.local import is_on_other_host
    from hpc_rl.launch import lifecycle
    from hpc_rl.rundir.layout import RunDir
    from hpc_rl.spec.overrides import override

    directory = RunDir.open_to_steer(path)
    if not if_interrupted:
        job = override(directory.state.read().job, overrides or ())
        lifecycle.resume(directory, job, accept_changes=accept_changes, show=note)
    elif overrides or accept_changes:
        raise BadInput("--if-interrupted changes nothing in a run. Resume it by hand for that.")
    else:
        lifecycle.resume_if_interrupted(directory)
        if ending := directory.state.read().ending:
            note(f"{path} is {ending.state}, and stays so.")
            return
        if is_on_other_host(state := directory.state.read()):
            note(f"{path} was started on {state.origin.host}, and is left alone here.")
            return
    announce(directory, parsable=False)


def announce(directory: "RunDir", parsable: bool) -> None:
    if _is_complete(directory):
        return
    # An array's tasks share the id before the underscore.
    jobs = {job.split("_")[0]: slot.role for job, slot in directory.state.read().jobs.items()}
    for job_id, role in jobs.items():
        result(job_id if parsable else f"{role} job {job_id}")
    if not parsable:
        note(f"Follow it with: hpc-rl wait {shlex.quote(str(directory.path))}")


def _is_complete(directory: "RunDir") -> bool:
    ending = directory.state.read().ending
    if complete := bool(ending and ending.state == "completed"):
        note(
            f"The run in {directory.path} is complete. To start afresh, give another name=… or "
            "run_dir=…, or delete that folder. To train further, raise trainer.steps."
        )
    return complete


# MERGED: `hpc-rl submit`, with the habits of sbatch.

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
    from hpc_rl.launch import dry_run as preview
    from hpc_rl.launch import lifecycle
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
        foresee = preview.forecast_starts if test_only else preview.scripts_for
        result("\n".join(text for job in jobs for text in foresee(job)))
        return
    runs: list[RunDir] = []
    try:
        for run in lifecycle.start_each(jobs, accept_changes=accept_changes, show=note):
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
    from hpc_rl.launch.lifecycle import with_executor, with_run_executor

    executor = with_run_executor(job).cluster.executor
    if has_flags and executor != "slurm":
        raise BadInput(
            f"sbatch's flags would do nothing, since {job.name} has the {executor} executor. "
            "Remove them, or add cluster.executor=slurm."
        )
    if executor == "local" and with_executor(job, None).cluster.executor == "slurm":
        note(f"{job.name} began on this machine, and stays. cluster.executor=slurm moves it.")


# MERGED: The commands that act on a run that has begun.


def wait(path: RunPath) -> None:
    """Show progress until the run ends, and exit with its status."""
    from hpc_rl.cli.progress import show_until_end
    from hpc_rl.rundir.layout import RunDir

    raise Exit(show_until_end(RunDir.open_to_steer(path)))


def cancel(path: RunPath) -> None:
    """Stop a run and all its jobs, until a person resumes it."""
    from hpc_rl.launch import lifecycle
    from hpc_rl.rundir.layout import RunDir
    from hpc_rl.rundir.state import Ending

    ending = lifecycle.stop(
        RunDir.open_to_steer(path), Ending("cancelled", "`hpc-rl cancel` was used.")
    ).ending
    assert ending
    result(f"{path} is {ending.state}.")


def scale(path: RunPath, replicas: Annotated[int, Argument(metavar="N", min=1)]) -> None:
    """Change the number of replicas, while training goes on."""
    from hpc_rl.launch import lifecycle
    from hpc_rl.rundir.layout import RunDir

    run = RunDir.open_to_steer(path)
    lifecycle.scale(run, replicas)
    result(f"{path} has {replicas} replica(s).")
    if ending := run.state.read().ending:
        note(f"It is {ending.state}, so none was started.")


def export(
    path: RunPath,
    folder: Annotated[Path, Argument(metavar="DIR", help="A new folder.", show_default=False)],
    step: Annotated[int | None, Option(help="Default: the newest that is saved.")] = None,
) -> None:
    """Write a saved step's weights as final/ would hold them."""
    from hpc_rl.launch.export import export
    from hpc_rl.rundir.layout import RunDir

    note(f"Exported step {export(RunDir.open_to_steer(path), folder, step)}.")
    result(folder)
