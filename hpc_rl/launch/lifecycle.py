"""Starting, resuming, scaling and stopping a run."""

import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal

from msgspec.structs import replace

from hpc_rl.cluster import executors, plan
from hpc_rl.cluster.executors import warn_if_slow
from hpc_rl.cluster.executors.local import current_origin, is_on_other_host
from hpc_rl.cluster.fit import check_fit
from hpc_rl.cluster.reconcile import Reconciler, ReconcilerBusy, RunSnapshot
from hpc_rl.cluster.resources import (
    layout_of,
    replica_count,
    shares_gpus,
    takes_turns,
    trainer_ranks,
)
from hpc_rl.cluster.slurm import commands as slurm
from hpc_rl.cluster.slurm.options import given_job_name, slurm_cluster, start_conditions
from hpc_rl.errors import BadInput
from hpc_rl.fs.atomic import listing, write_atomic
from hpc_rl.launch.changes import ChangedBy, outdated_roles, revise
from hpc_rl.launch.inputs import Show, check_resources, code_files, stage_inputs, total_steps
from hpc_rl.rundir.events import add_public_events
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import TRAINER, Ending, Inputs, State, SubmitOrigin, roles_of
from hpc_rl.spec.checks.job import safe_name
from hpc_rl.spec.job import Job
from hpc_rl.spec.overrides import dump_job, override
from hpc_rl.spec.sections.backend import parse_backend, within_autoscale
from hpc_rl.spec.sections.cluster import ExecutorName
from hpc_rl.spec.sections.serve import ServeSettings

_WAITING_FOR_JOBS = "Waiting for the run's earlier jobs to leave the queue."


def to_stderr(text: str) -> None:
    print(text, file=sys.stderr)


def start(
    job: Job,
    default: ExecutorName | None = None,
    *,
    accept_changes: bool = False,
    attached: bool = False,
    show: Show = to_stderr,
) -> RunDir:
    """Submit a new run, or go on with the one in its directory."""
    asked, run, job = job, RunDir(job.run_dir), with_run_executor(job, default)
    if job.cluster.layout != asked.cluster.layout:
        option = parse_backend(job.rollout.backend).description.memory_option
        show(
            "The trainer and the server take turns on one GPU, so training is synchronous. To run "
            f"them side by side, set rollout.server_args.{option}."
        )
    if run.holds_run():
        resume(
            run,
            job,
            accept_changes=accept_changes,
            attached=attached,
            by="start",
            show=show,
        )
    else:
        _create(run, job, attached, show)
        submit_new(run, show, run.erase)
    return run


def start_each(jobs: Sequence[Job], *, accept_changes: bool, show: Show) -> Iterator[RunDir]:
    """Start a sweep. Every job's settings and data are checked before the first is queued."""
    unqueued: dict[str, RunDir] = {}
    try:
        for job in map(with_run_executor, jobs):
            if not (run := RunDir(job.run_dir)).holds_run():
                _create(run, job, False, show)
                unqueued[job.run_dir] = run
            else:
                check_startable(job, origin_now(run.state.read()), attached=False)
                outdated_roles(run, run.state.read().job, job, "start")
        for job in jobs:
            if new := unqueued.pop(job.run_dir, None):
                submit_new(new, show, new.erase)
            yield new or start(job, accept_changes=accept_changes, show=show)
    finally:
        for run in unqueued.values():
            run.erase()


def start_replicas(job: Job) -> RunDir:
    """Start only the replicas, for a script, in a new folder beside the job's `run_dir`."""
    assert job.data
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    bare = replace(
        job,
        run_dir=os.path.join(f"{job.run_dir}.rollouts", name),
        data=replace(job.data, train=None, eval=None),
        serve=needed_to_evaluate(job),
        rollout=replace(job.rollout, autoscale=None),
        trainer=replace(
            job.trainer,
            algorithm="grpo",
            steps=None,
            epochs=None,
            teacher=None,
            sequence_parallel=1,
            expert_parallel=1,
        ),
        eval=replace(job.eval, replicas=0),
        callbacks=[],
        cluster=replace(job.cluster, layout="array"),
    )
    return start(bare, "local", attached=True)


def needed_to_evaluate(job: Job) -> dict[str, ServeSettings]:
    """The served models that are needed where nothing is trained."""
    teacher = job.trainer.teacher
    if not teacher or any(b"served_model" in file.read_bytes() for file in code_files(job)):
        return job.serve
    return {name: served for name, served in job.serve.items() if name != teacher}


def with_executor(job: Job, default: ExecutorName | None) -> Job:
    executor = job.cluster.executor or default or ("slurm" if slurm.is_installed() else "local")
    return replace(job, cluster=replace(job.cluster, executor=executor))


def with_run_executor(job: Job, default: ExecutorName | None = None) -> Job:
    """A run that has begun keeps its executor, unless the job names another."""
    job = within_autoscale(job)
    if not RunDir(job.run_dir).holds_run():
        return _colocated_if_shared(with_executor(job, default))
    before = RunDir.open_to_modify(job.run_dir).state.read().job
    job = with_executor(job, before.cluster.executor)
    return _colocated_if_shared(job) if takes_turns(before) else job


def _colocated_if_shared(job: Job) -> Job:
    """A server takes most of a GPU's free memory, so on the trainer's it must take turns."""
    backend = parse_backend(job.rollout.backend)
    starts_servers = job.model and backend.description.package and not job.rollout.servers
    is_limited = backend.description.memory_option in job.rollout.server_options
    if job.cluster.executor != "local" or is_limited or not (job.is_trained and starts_servers):
        return job
    fits = replica_count(job) * backend.tp <= trainer_ranks(job)
    if fits and not job.rollout.autoscale and shares_gpus(job, current_origin()):
        return replace(job, cluster=replace(job.cluster, layout="colocated"))
    return job


def resume(
    run: RunDir,
    job: Job,
    *,
    accept_changes: bool = False,
    attached: bool = False,
    by: ChangedBy = "resume",
    show: Show = to_stderr,
) -> None:
    """Continue the run with the settings of `job`, at a user's request. Safe at any time.

    A hold, begin or dependency that the run has already waited for applies again only to a start.
    """
    if not run.state.read().steps:
        raise BadInput(
            f"{run.path} belonged to a RolloutController, and has no training to resume."
        )
    origin = origin_now(run.state.read())
    check_startable(job, origin, attached)
    revised, outdated = revise(run, run.state.read(), job, by, accept_changes, show)
    with _scheduler_errors_as_bad_input():
        reconciler = Reconciler(run)
        before = _take_over(run, reconciler).state
        if slurm_cluster(job, origin) != slurm_cluster(before.job, before.origin):
            outdated |= set(roles_of(job))
        if before.ending and before.ending.state == "completed" and not _extends(before, revised):
            run.keep_private()
            add_public_events(run)
            return
        if before.ending:
            with warn_if_slow(_WAITING_FOR_JOBS):
                reconciler.wait_for_jobs_to_end()
        elif attached and TRAINER in before.jobs.values():
            raise BadInput(f"{run.path} has a trainer already. `hpc-rl cancel` it first.")
        elif (
            before.attached
            and (heartbeat := run.heartbeat.resolve())
            and heartbeat.trainer.may_live()
        ):
            raise BadInput(
                f"{run.path} is being trained by a program of its own. Stop that first, or if it "
                "has died, `hpc-rl cancel` the run."
            )
        with reconciler.stopping(*outdated):
            run.state.update(
                lambda state: replace(
                    revised,
                    origin=origin,
                    term=state.term + bool(state.ending or "trainer" in outdated),
                    ending=None,
                    attached=attached,
                    jobs=state.jobs,
                    productive=state.productive,
                    bad_nodes=state.bad_nodes,
                    previous_locations=[],
                    crash_records=[],
                    missed=0,
                    larger_trainer=0
                    if state.ending or "trainer" in outdated
                    else state.larger_trainer,
                )
            )
    run.make_folders()
    write_job_file(run)
    has_waited = listing(run.journal) and start_conditions(job) == start_conditions(before.job)
    _submit_jobs(run, by == "start" or not has_waited, show)


def resume_if_interrupted(run: RunDir) -> None:
    """For cron: replaces a run's dead jobs, but never undoes a cancel or a failure.

    A run that another host started without Slurm can only be resumed from that host.
    """
    if is_on_other_host(run.state.read()):
        return

    def restart(state: State) -> State:
        if state.steps and state.ending and state.ending.state == "interrupted":
            return replace(state, ending=None, attached=False, term=state.term + 1)
        return state

    with _scheduler_errors_as_bad_input():
        reconciler = Reconciler(run)
        if reconciler.prune_jobs().state.ending:
            reconciler.wait_for_jobs_to_end()
            run.state.update(restart)
        reconciler.reconcile()


def scale(run: RunDir, replicas: int | Literal["auto"]) -> None:
    """A number overrides rollout.autoscale, until "auto"."""
    before = run.state.read()
    job = before.job
    if job.trainer.is_supervised:
        raise BadInput(f"{run.path} trains on labels, so more replicas would do nothing.")
    if replicas == "auto":
        if not job.rollout.autoscale:
            raise BadInput(
                f"{run.path} has no rollout.autoscale. Give it one, as in "
                "`hpc-rl resume RUN rollout.autoscale.max=8`."
            )
        run.state.update(lambda state: replace(state, scaled_by_hand=False))
        return
    backend = parse_backend(job.rollout.backend)._replace(replicas=replicas)
    changed = override(job, [f"rollout.backend={backend}"])
    if layout_of(job) == "het" and not run.state.read().ending:
        # Its replicas are part of one allocation, which has to be asked for again.
        resume(run, changed)
        return
    check_fit(changed, run.state.read().origin)

    def scale_to(new: Job, by_hand: bool) -> None:
        def change(state: State) -> State:
            kept = [record for record in state.crash_records if record.slot == TRAINER]
            state = replace(state, scaled_by_hand=by_hand, scaling_note="")
            return replace(state, job=replace(state.job, rollout=new.rollout), crash_records=kept)

        run.state.update(change)

    with _scheduler_errors_as_bad_input():
        reconciler = Reconciler(run)
        reconciler.prune_jobs()
        scale_to(changed, by_hand=bool(job.rollout.autoscale))
        state, seen = reconciler.reconcile()
        if state.refusal and plan.missing_jobs(state, seen, queues=False).replicas:
            scale_to(job, before.scaled_by_hand)
            raise BadInput(state.refusal)
    write_job_file(run)


def stop(run: RunDir, ending: Ending, term: int | None = None) -> State:
    """Returns once the jobs have been told. The trainer checkpoints if it is given the time."""
    state = run.end(ending, term)
    # Processes on another host leave by themselves when they see the ending.
    with _scheduler_errors_as_bad_input(), suppress(executors.RunOnOtherHost):
        Reconciler(run).prune_jobs()
    return state


def origin_now(state: State) -> SubmitOrigin:
    """A run keeps its working directory and, once it has been on Slurm, its cluster."""
    origin, was = current_origin(), state.origin
    cluster = (was if state.job.cluster.executor == "slurm" else origin).slurm_cluster
    return replace(origin, workdir=was.workdir, slurm_cluster=cluster)


def _take_over(run: RunDir, reconciler: Reconciler) -> RunSnapshot:
    """Take a run over from another host, unless it is still active there."""

    def activity() -> object:
        return run.state.serial(), run.heartbeat.resolve()

    try:
        return reconciler.prune_jobs()
    except executors.RunOnOtherHost:
        state, before = run.state.read(), activity()
        if state.job.cluster.executor == "allocation":
            raise
        host, deadline = state.origin.host, time.monotonic() + state.job.cluster.silence_limit
        with warn_if_slow(f"Waiting to see whether the run is still alive on {host}."):
            while time.monotonic() < deadline:
                if activity() != before:
                    raise
                time.sleep(0.5)
    run.end(Ending("interrupted", f"Its processes on {host} have gone."), state.term)
    return reconciler.prune_jobs()


def _create(run: RunDir, job: Job, attached: bool, show: Show) -> None:
    check_startable(job, current_origin(), attached)
    if foreign_files := run.foreign_files():
        raise BadInput(
            f"{run.path} is not a run directory, but holds {', '.join(foreign_files)}, which a run "
            "would overwrite. Give another name or run_dir."
        )
    try:
        run.make_folders()
    except OSError as error:
        raise BadInput(f"run_dir {run.path} can't be made: {error.strerror}.") from None
    try:
        inputs, copies, checksums = stage_inputs(job, run.inputs, show)
    except BaseException:
        if not run.holds_run():
            run.erase()
        raise
    state = replace(unsubmitted_state(job), inputs=inputs, copies=copies, checksums=checksums)
    state = replace(state, steps=total_steps(job, inputs), attached=attached)
    if not run.state.create(state):
        raise BadInput(f"Another command has just started a run in {run.path}.")
    write_job_file(run)


def check_startable(job: Job, origin: SubmitOrigin, attached: bool) -> None:
    if attached and layout_of(job) == "het":
        raise BadInput(
            "A Trainer in your own program is not a Slurm job, so set cluster.layout to array."
        )
    if job.cluster.executor == "slurm" and not slurm.is_installed():
        raise BadInput(
            "cluster.executor is slurm, but there is no sbatch here. "
            "Use a login node, or add cluster.executor=local."
        )
    check_resources(job, origin)


def submit_new(
    run: RunDir, show: Show, erase: Callable[[], None], with_start_conditions: bool = True
) -> None:
    """`erase` undoes the making of the run, if Slurm refuses it."""
    try:
        _submit_jobs(run, with_start_conditions, show)
    except BadInput as error:
        # Keep the folder if Slurm may have jobs: it is needed to adopt them, or to end them.
        is_unconfirmed = isinstance(error.__cause__, executors.SubmissionUnconfirmed)
        if not (run.state.read().jobs or is_unconfirmed):
            erase()
        raise


def _submit_jobs(run: RunDir, with_start_conditions: bool, show: Show) -> None:
    """If a run had no jobs and one is refused, all are cancelled. A running one goes on."""
    had_jobs, reconciler = bool(run.state.read().jobs), Reconciler(run)
    with _scheduler_errors_as_bad_input():
        state, seen = reconciler.reconcile(by_hand=with_start_conditions)
        if not state.refusal:
            return
        if not (state.ending or any(plan.missing_jobs(state, seen, queues=False))):
            show(state.refusal)
            return
        if not had_jobs:
            run.end(Ending("failed", state.refusal))
            reconciler.prune_jobs()
            with warn_if_slow(_WAITING_FOR_JOBS):
                reconciler.wait_for_jobs_to_end()
        raise BadInput(state.refusal)


def _extends(before: State, revised: State) -> bool:
    goals = (state.job.trainer.stop_at_reward for state in (before, revised))
    return revised.steps > before.steps or len(set(goals)) > 1


def write_job_file(run: RunDir) -> None:
    header = "# The run's settings, for reading. Change them with `hpc-rl resume RUN key=value`.\n"
    write_atomic(run.job_file, (header + dump_job(run.state.read().job)).encode(), mode=0o600)


@contextmanager
def _scheduler_errors_as_bad_input() -> Iterator[None]:
    try:
        yield
    except executors.RunOnOtherHost as error:
        raise BadInput(f"{error} Change it from there, or `hpc-rl cancel` it first.") from error
    except executors.SubmissionUnconfirmed as error:
        raise BadInput(
            f"Slurm did not answer:\n{error}\nIt may still have queued the job. Run the "
            "same command again: it adopts any queued job, and queues nothing twice."
        ) from error
    except executors.SchedulerUnavailable as error:
        raise BadInput(f"Slurm did not answer. Try again later.\n{error}") from error
    except ReconcilerBusy as error:
        raise BadInput(f"The run's jobs can't be changed now. Try again: {error}") from error


def unsubmitted_state(job: Job) -> State:
    """A state with no inputs, which is enough to write scripts from."""
    # Slurm's --name filter splits at commas, and squeue cuts long names short.
    label = f"{safe_name(given_job_name(job))[:48]}-{secrets.token_hex(3)}"
    return State(job=job, inputs=Inputs(folder=""), steps=0, label=label, origin=current_origin())
