"""Why a job is queued, and why a step does not come."""

from fnmatch import fnmatch

from hpc_rl.monitor.wording import duration, gist
from hpc_rl.rundir.events import last_events
from hpc_rl.rundir.heartbeat import Usage
from hpc_rl.rundir.layout import RunDir
from hpc_rl.spec.job import Job

# By Slurm's name for the reason. The first that fits holds.
_QUEUE_REASONS = {
    "Priority": "jobs of higher priority are ahead",
    "Resources": "it is next, once nodes are free",
    "Dependency": "it waits for another job",
    "DependencyNeverSatisfied": "the job that it waits for has failed, so it will never start",
    "BeginTime": "its start is delayed, as for two minutes after a requeue",
    "ReqNodeNotAvail*": "nodes are down or reserved; before maintenance, a shorter time may fit",
    "Nodes required*": "nodes are down, or kept for another partition",
    "Reservation": "its reservation has not begun",
    "Partition[DI]*": "the partition is closed",
    "Partition*": "it asks for more than the partition allows, so it will never start",
    "*PerJob*": "it asks for more than one job may have, so it will never start",
    "JobArrayTaskLimit": "the array's limit on running tasks is reached",
    "Assoc*": "your account is at a limit",
    "QOS*": "you are at a limit of the QOS",
    "Max*": "you are at a limit of the QOS",
}
# A step is overdue after this long, and this many times as long as usual.
_OVERDUE_SECONDS = 10
_OVERDUE_STEPS = 3


def why_queued(reason: str) -> str:
    """In brackets, after a space. Empty if Slurm gives none."""
    meanings = (meaning for name, meaning in _QUEUE_REASONS.items() if fnmatch(reason, name))
    return f" ({': '.join(filter(None, [reason, next(meanings, '')]))})" if reason else ""


def holdup(run: RunDir, job: Job, usage: Usage, step_seconds: float, activity: str) -> str:
    """Empty unless a step is overdue."""
    quiet = usage.time - usage.progress_at
    if quiet < max(_OVERDUE_SECONDS, _OVERDUE_STEPS * step_seconds):
        return ""
    lead = f"No progress for {duration(quiet)}."
    if not activity.startswith(("waiting", "evaluating")):
        return f"{lead} trainer.step_timeout allows {duration(job.trainer.step_timeout)}."
    return " ".join([lead, *_backlog(job, usage), *_failures(run, usage.progress_at)])


def _backlog(job: Job, usage: Usage) -> list[str]:
    backlog, facts = usage.backlog, []
    if backlog.running:
        facts.append(
            f"{backlog.finished} group(s) are finished, of {job.trainer.batch_size} a step, and "
            f"{backlog.running} task(s) run, the oldest for {duration(backlog.longest_s)}. "
            f"rollout.timeout allows {duration(job.rollout.timeout)}."
        )
    if backlog.running and backlog.finished >= job.trainer.batch_size:
        facts.append("rollout.max_staleness lets no more overtake the oldest.")
    if backlog.loading:
        facts.append(f"{backlog.loading} replica(s) are loading weights.")
    if backlog.evaluations:
        facts.append(f"{backlog.evaluations} evaluation(s) are open.")
    return facts


def _failures(run: RunDir, since: float) -> list[str]:
    errors = [e["error"] for e in last_events(run) if "error" in e and e["time"] > since]
    if not errors:
        return []
    last = gist(errors[-1]).removeprefix("Traceback (most recent call last): ")
    return [f"At least {len(errors)} attempt(s) have failed meanwhile. The last: {last}"]
