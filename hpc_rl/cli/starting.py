"""The commands that start a run."""

import os
import shlex
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from hpc_rl.cli.arguments import AcceptChanges, JobFile, Overrides, RunPath
from hpc_rl.cli.output import note, result
from hpc_rl.errors import BadInput

if TYPE_CHECKING:
    from hpc_rl.rundir.layout import RunDir


def check(job_file: JobFile, overrides: Overrides = None) -> None:
    """Validate a job and its data, and try its workflow and reward on scripted replies."""
    from hpc_rl.cluster.local import here
    from hpc_rl.cluster.resources import replica_count, trainer_ranks
    from hpc_rl.roles.family import family_of
    from hpc_rl.roles.intake import check_resources, take_in, total_steps
    from hpc_rl.roles.launch import with_executor
    from hpc_rl.spec.load import load_job

    job = with_executor(load_job(job_file, overrides or ()), None)
    check_resources(job, here())
    with tempfile.TemporaryDirectory(prefix="hpc-rl-check-") as folder:
        inputs = take_in(job, Path(folder), result).inputs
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
    from hpc_rl.roles import launch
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
        launch.start(job, "local", accept_changes=accept_changes, show=note)
        if not _is_complete(directory):
            note(f"The run is in {directory.path}")
            raise Exit(show_until_end(directory))
    except KeyboardInterrupt:
        if not directory.holds_run():
            raise
        if directory.state.read().job.cluster.executor != "slurm":
            note("Stopping, with a checkpoint. The same command goes on from there.")
            launch.stop(directory, Ending("interrupted", "It was stopped with Ctrl-C."))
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
    from hpc_rl.cluster.local import is_elsewhere
    from hpc_rl.roles import launch
    from hpc_rl.rundir.layout import RunDir
    from hpc_rl.spec.overrides import override

    directory = RunDir.open_to_steer(path)
    if not if_interrupted:
        job = override(directory.state.read().job, overrides or ())
        launch.resume(directory, job, accept_changes=accept_changes, show=note)
    elif overrides or accept_changes:
        raise BadInput("--if-interrupted changes nothing in a run. Resume it by hand for that.")
    else:
        launch.resume_if_interrupted(directory)
        if ending := directory.state.read().ending:
            note(f"{path} is {ending.state}, and stays so.")
            return
        if is_elsewhere(state := directory.state.read()):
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
