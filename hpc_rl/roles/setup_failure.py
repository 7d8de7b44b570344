"""What a batch script runs when its set-up lines have ended it: the job's replacement is queued."""

import logging
import os

from hpc_rl.cluster import scripts
from hpc_rl.cluster.executors.base import SchedulerUnavailable
from hpc_rl.cluster.job_env import JOB_VARIABLE
from hpc_rl.cluster.reconcile import Reconciler, ReconcilerBusy
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.state import ExitReason, Role

log = logging.getLogger(__name__)


def main(run: RunDir) -> int:
    job_id = os.environ[JOB_VARIABLE]
    # Only an array's tasks have an underscore in their ids.
    role: Role = "rollout" if "_" in job_id else "trainer"
    path = scripts.log_file(run, role, job_id)
    tail = scripts.log_tail(path)
    reason = f"Its cluster.setup lines failed. {path} ends:\n{tail}"
    run.clear_exit_reason(job_id)
    run.write_exit_reason(job_id, ExitReason("crash", reason))
    try:
        Reconciler(run, job_id).reconcile(hung={job_id: reason})
    except (ReconcilerBusy, SchedulerUnavailable) as error:
        log.warning("The run's jobs could not be seen to: %s", error)
    return 1
