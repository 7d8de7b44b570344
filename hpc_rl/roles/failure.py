"""What a job's process does about a failure that ends it."""

import logging
import os
from contextlib import suppress

from hpc_rl.cluster import job_env
from hpc_rl.cluster.executors import SchedulerUnavailable
from hpc_rl.cluster.reconcile import Reconciler, ReconcilerBusy
from hpc_rl.errors import BadInput, RunError
from hpc_rl.fs.atomic import is_disk_full, is_listed
from hpc_rl.rollout.protocol.messages import describe_error
from hpc_rl.rundir.layout import LOG_FOLDERS, RunDir
from hpc_rl.rundir.state import Ending, ExitReason

log = logging.getLogger(__name__)


def record_failure(run: RunDir, term: int, job_id: str, error: Exception) -> None:
    """End the run if another try can't help. Otherwise leave the traceback, and be restarted."""
    if not run.holds_run():
        log.error("%s has been deleted or moved.", run.path)
    elif is_disk_full(error):
        reason = f"The disk or the quota is full ({error}). Make room, then resume the run."
        end_run(run, term, job_id, Ending("failed", reason))
    elif isinstance(error, RunError | BadInput):
        end_run(run, term, job_id, Ending("failed", str(error)))
    else:
        run.write_exit_reason(job_id, ExitReason("crash", describe_error(error)))
    log.error("%s", describe_error(error))


def end_run(run: RunDir, term: int, job_id: str, ending: Ending) -> None:
    """If the other jobs can't be cancelled now, each leaves when it sees the ending."""
    run.end(ending, term)
    with suppress(SchedulerUnavailable, OSError):
        reconciler = Reconciler(run, job_id, patience=5)
        try:
            reconciler.reconcile()
        except ReconcilerBusy:
            # The holder may be a thread of this process, which is about to exit.
            reconciler.clear()


def record_setup_failure(run: RunDir) -> int:
    """A batch script runs this when its set-up lines have failed. It queues a replacement."""
    job_id = os.environ[job_env.JOB_VARIABLE]
    paths = [job_env.log_file(run, role, job_id) for role in LOG_FOLDERS]
    path = next(filter(is_listed, paths), paths[0])
    tail = job_env.log_tail(path)
    reason = f"Its cluster.setup lines failed. {path} ends:\n{tail}"
    run.clear_exit_reason(job_id)
    run.write_exit_reason(job_id, ExitReason("crash", reason))
    try:
        Reconciler(run, job_id).reconcile(hung={job_id: reason})
    except (ReconcilerBusy, SchedulerUnavailable) as error:
        log.warning("The run's jobs could not be checked: %s", error)
    return 1
