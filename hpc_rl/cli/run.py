"""`run`, `submit`, `resume`, `fork`, `wait`, `cancel` and `scale`: they start or stop jobs."""

import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from hpc_rl.cli.arguments import AcceptChanges, JobFile, Overrides, RunPath
from hpc_rl.cli.output import note, result
from hpc_rl.errors import BadInput

if TYPE_CHECKING:
    from hpc_rl.rundir.layout import RunDir
    from hpc_rl.spec.job import Job


def run(
    job_file: JobFile, overrides: Overrides = None, accept_changes: AcceptChanges = False
) -> None:
    """Train and show progress, by default on this machine. Continues an unfinished run."""
    from hpc_rl.cli.live_views import show_until_end
    from hpc_rl.cluster.slurm import commands as slurm
    from hpc_rl.launch import lifecycle
    from hpc_rl.rundir.layout import RunDir
    from hpc_rl.rundir.state import Ending
    from hpc_rl.spec.load import load_job

    job = load_job(job_file, overrides or ())
    directory = RunDir(job.run_dir)
    if slurm.enclosing_job() and not (job.cluster.executor or slurm.is_on_jobs_only_node()):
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


def _sbatch_flag(*spellings: str) -> Any:
    return Option(*spellings, metavar="TEXT", help="As for sbatch.", show_default=False)


def submit(
    job_file: JobFile,
    overrides: Overrides = None,
    partition: Annotated[str | None, _sbatch_flag("--partition", "-p")] = None,
    account: Annotated[str | None, _sbatch_flag("--account", "-A")] = None,
    time: Annotated[str | None, _sbatch_flag("--time", "-t")] = None,
    qos: Annotated[str | None, _sbatch_flag("--qos", "-q")] = None,
    constraint: Annotated[str | None, _sbatch_flag("--constraint", "-C")] = None,
    reservation: Annotated[str | None, _sbatch_flag("--reservation")] = None,
    exclude: Annotated[str | None, _sbatch_flag("--exclude", "-x")] = None,
    job_name: Annotated[str | None, _sbatch_flag("--job-name", "-J")] = None,
    dependency: Annotated[str | None, _sbatch_flag("--dependency", "-d")] = None,
    begin: Annotated[str | None, _sbatch_flag("--begin", "-b")] = None,
    mail_type: Annotated[str | None, _sbatch_flag("--mail-type")] = None,
    mail_user: Annotated[str | None, _sbatch_flag("--mail-user")] = None,
    hold: Annotated[bool, Option("--hold", "-H", help="As for sbatch.")] = False,
    sweep: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B", help="A run for each value, or for each combination of several."),
    ] = None,
    wait: Annotated[bool, Option("--wait", "-W", help="Return when the run has ended.")] = False,
    test_only: Annotated[
        bool, Option("--test-only", help="Only ask Slurm when it would start.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only print the job scripts.")] = False,
    parsable: Annotated[bool, Option("--parsable", help="Print only the job ids.")] = False,
    accept_changes: AcceptChanges = False,
) -> None:
    """Submit a job, to Slurm where there is one, and return."""
    from hpc_rl.cluster.slurm.options import flags_as_overrides
    from hpc_rl.launch import lifecycle
    from hpc_rl.launch.dry_run import forecast_starts, scripts_for
    from hpc_rl.spec.load import load_sweep

    options = {
        "partition": partition, "account": account, "time": time, "qos": qos,
        "constraint": constraint, "reservation": reservation, "exclude": exclude,
        "job-name": job_name, "dependency": dependency, "begin": begin, "hold": hold or None,
        "mail-type": mail_type, "mail-user": mail_user,
    }  # fmt: skip
    flags = flags_as_overrides(options)
    jobs = load_sweep(job_file, [*flags, *(overrides or ())], sweep or ())
    for job in jobs:
        _check_executor(job, has_flags=bool(flags))
    if dry_run or test_only:
        preview = forecast_starts if test_only else scripts_for
        result("\n".join(text for job in jobs for text in preview(job)))
        return
    runs: list[RunDir] = []
    try:
        for run in lifecycle.start_each(jobs, accept_changes=accept_changes, show=note):
            if sweep:
                note(f"{run.path.name}:")
            _print_job_ids(run, parsable)
            runs.append(run)
    except BadInput:
        if runs:
            note(
                f"{len(runs)} of {len(jobs)} runs were submitted, and go on. Once this is fixed, "
                "the same command submits the rest:"
            )
        raise
    status = 0
    if wait:
        from hpc_rl.cli.live_views import show_until_end

        with redirect_stdout(sys.stderr if parsable else sys.stdout):
            status = max([show_until_end(run) for run in runs])
    if sweep:
        note(f"Compare them with: hpc-rl compare {shlex.join(str(run.path) for run in runs)}")
    raise Exit(status)


def resume(
    path: RunPath,
    overrides: Overrides = None,
    if_interrupted: Annotated[
        bool, Option("--if-interrupted", help="For cron: don't undo a cancel or a failure.")
    ] = False,
    accept_changes: AcceptChanges = False,
) -> None:
    """Continue a run, perhaps with other steps, resources or settings. Safe at any time."""
    from hpc_rl.cluster.executors.local import is_on_other_host
    from hpc_rl.launch import lifecycle
    from hpc_rl.rundir.layout import RunDir
    from hpc_rl.spec.overrides import override

    directory = RunDir.open_to_modify(path)
    if not if_interrupted:
        job = override(directory.state.read().job, overrides or ())
        lifecycle.resume(directory, job, accept_changes=accept_changes, show=note)
    elif overrides or accept_changes:
        raise BadInput("--if-interrupted can't change a run. Resume without it for that.")
    else:
        lifecycle.resume_if_interrupted(directory)
        if ending := directory.state.read().ending:
            note(f"{path} is {ending.state}, and was not resumed.")
            return
        if is_on_other_host(state := directory.state.read()):
            note(f"{path} was started on {state.origin.host}, so it is not resumed from here.")
            return
    _print_job_ids(directory, parsable=False)


def fork(
    path: RunPath,
    new_path: Annotated[
        Path, Argument(metavar="NEW_RUN", help="A new folder.", show_default=False)
    ],
    overrides: Overrides = None,
    step: Annotated[int | None, Option(help="Default: the newest step.")] = None,
    accept_changes: AcceptChanges = False,
) -> None:
    """Submit a new run that goes on from a step of another, with any changes."""
    from hpc_rl.launch.fork import fork
    from hpc_rl.rundir.layout import RunDir

    parent = RunDir.open_to_modify(path)
    new = fork(parent, new_path, step, overrides or (), accept_changes=accept_changes, show=note)
    _print_job_ids(new, parsable=False)


def wait(path: RunPath) -> None:
    """Show progress until the run ends, and exit with its status."""
    from hpc_rl.cli.live_views import show_until_end
    from hpc_rl.rundir.layout import RunDir

    raise Exit(show_until_end(RunDir.open_to_modify(path)))


def cancel(path: RunPath) -> None:
    """Stop a run and all its jobs, until you resume it."""
    from hpc_rl.launch import lifecycle
    from hpc_rl.rundir.layout import RunDir
    from hpc_rl.rundir.state import Ending

    run = RunDir.open_to_modify(path)
    ending = lifecycle.stop(run, Ending("cancelled", "`hpc-rl cancel` was used.")).ending
    assert ending
    result(f"{path} is {ending.state}.")


def scale(path: RunPath, replicas: Annotated[str, Argument(metavar="N|auto")]) -> None:
    """Change the number of replicas, while training goes on. `auto` leaves it to the run."""
    from hpc_rl.launch import lifecycle
    from hpc_rl.rundir.layout import RunDir

    run = RunDir.open_to_modify(path)
    if replicas == "auto":
        lifecycle.scale(run, "auto")
        result(f"{path} follows rollout.autoscale again.")
        return
    if not (replicas.isdecimal() and int(replicas)):
        raise BadInput(f'"{replicas}" is no number of replicas. Give one from 1, or auto.')
    lifecycle.scale(run, int(replicas))
    result(f"{path} has {replicas} replica(s).")
    if ending := run.state.read().ending:
        note(f"It is {ending.state}, so none was started.")


def _print_job_ids(directory: "RunDir", parsable: bool) -> None:
    from hpc_rl.cluster.slurm.commands import array_id

    if _is_complete(directory):
        return
    jobs = {array_id(job): slot.role for job, slot in directory.state.read().jobs.items()}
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
