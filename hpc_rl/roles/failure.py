"""What a process of the trainer job does with an exception that ends it."""

import logging
from contextlib import suppress

from hpc_rl.cluster.executors.base import SchedulerUnavailable
from hpc_rl.cluster.reconcile import Reconciler, ReconcilerBusy
from hpc_rl.errors import BadInput, RunError
from hpc_rl.fs.atomic import is_disk_full
from hpc_rl.rollout.replica.actor_supervisor import describe_error
from hpc_rl.rundir.layout import RunDir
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
