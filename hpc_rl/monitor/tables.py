"""A run's status and usage in the words and rows that `status`, `top` and `report` share."""

from typing import get_args

from hpc_rl.monitor.status import JobView, Status
from hpc_rl.monitor.wording import duration, number
from hpc_rl.rundir.heartbeat import Phase, ReplicaInfo


def headline(status: Status) -> str:
    parts = [f"{status.state} at step {status.step} of {status.steps}"]
    if status.reward is not None:
        parts.append(f"reward {number(status.reward)}")
    if status.time_left:
        parts.append(f"about {duration(status.time_left)} of training left")
    return ", ".join(parts)


def job_rows(status: Status) -> list[list[str]]:
    """With a header. A replica that has no job of its own to show still has a row."""
    rows = [["PART", "JOB", "STATE", "LIMIT IN", "HOST", "VERSION", "TASKS"]]
    replicas = {replica.index: replica for replica in status.replicas}
    for position, job in enumerate(status.jobs):
        if job.role == "rollout":
            replica = replicas.pop(job.index, None) if job.state == "RUNNING" else None
            rows.append([f"replica {job.index}", *_job_cells(job), *_replica_cells(replica)])
        elif position:
            rows.append(["successor", *_job_cells(job), "", "", ""])
        else:
            host = status.trainer.host if status.trainer else ""
            rows.append(["trainer", *_job_cells(job), host, "", ""])
    for index, replica in replicas.items():
        rows.append([f"replica {index}", "", "", "", *_replica_cells(replica)])
    return rows


def shares(seconds: dict[Phase, float]) -> dict[Phase, float]:
    """In the order of `Phase`, without those that round to nothing."""
    total = sum(seconds.values())
    phases = (phase for phase in get_args(Phase) if seconds.get(phase, 0) > total / 200)
    return {phase: seconds[phase] / total for phase in phases}


def _job_cells(job: JobView) -> list[str]:
    state = f"{job.state} ({job.reason})" if job.reason else job.state
    has_clock = job.time_left is not None and job.state == "RUNNING"
    return [job.id, state, duration(job.time_left or 0) if has_clock else ""]


def _replica_cells(replica: ReplicaInfo | None) -> list[str]:
    return [replica.host, number(replica.version), str(replica.running)] if replica else [""] * 3
