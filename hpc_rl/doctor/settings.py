"""What Slurm's configuration means for a job's runs."""

import os
from collections.abc import Iterator

from hpc_rl.cluster import resources
from hpc_rl.doctor.findings import Finding
from hpc_rl.doctor.survey import Partition
from hpc_rl.rundir.state import Role
from hpc_rl.spec.job import Job

# What a checkpoint of a few billion parameters takes on a parallel filesystem.
_CHECKPOINT_SECONDS = 60


def roles_with_nodes(job: Job) -> list[Role]:
    return ["trainer"] if job.cluster.layout == "colocated" else ["trainer", "rollout"]


def judge(job: Job, config: dict[str, str], partitions: list[Partition]) -> Iterator[Finding]:
    roles = roles_with_nodes(job)
    used = {role: list(_used_by(job, role, partitions)) for role in roles}
    for partition in dict.fromkeys(each for role in roles for each in used[role]):
        yield _preemption(partition, config, trains=partition in used["trainer"])
    if job.cluster.layout == "het" and "backfill" not in config["SchedulerType"]:
        text = f"The scheduler is {config['SchedulerType']}, which starts no heterogeneous job."
        yield Finding("fault", "layout", text, "Set cluster.layout: array.")
    slots, most = resources.rollout_slots(job), int(config["MaxArraySize"])
    if slots and slots[-1].index >= most:
        text = f"MaxArraySize is {most}, and the replicas' array would reach {slots[-1].index}."
        yield Finding("fault", "layout", text, "Use fewer replicas, or cluster.layout: het.")
    wasteful = any(each.whole_nodes for each in used.get("rollout", ()))
    if wasteful and resources.replica_nodes(job) == job.cluster.replicas_per_node == 1:
        mend = "Ask for a node's GPUs in rollout.sbatch, and set cluster.replicas_per_node: fill."
        yield Finding("note", "layout", "Each replica is allotted a whole node.", mend)


def _used_by(job: Job, role: Role, partitions: list[Partition]) -> Iterator[Partition]:
    named = resources.options_for(job, role).get("partition") or os.environ.get("SBATCH_PARTITION")
    for partition in partitions:
        if partition.name in str(named).split(",") if named else partition.is_default:
            yield partition


def _preemption(partition: Partition, config: dict[str, str], trains: bool) -> Finding:
    topic, mode = "preemption", partition.preemption
    subject = f"Jobs in partition {partition.name}"
    if mode == "OFF":
        return Finding("ok", topic, f"{subject} are not preempted.")
    if "SUSPEND" in mode or mode == "GANG":
        return Finding(
            "fault",
            topic,
            f"{subject} are suspended ({mode}). Frozen jobs pass for dead, and keep their GPUs.",
            "Use a partition that requeues or cancels, or raise cluster.silence_limit.",
        )
    notice = partition.grace + int(config["KillWait"].split()[0])
    text = f"{subject} get {notice} s of notice when they are preempted ({mode})."
    if trains and notice < _CHECKPOINT_SECONDS:
        mend = "If a checkpoint takes longer, steps are replayed: lower checkpoint.interval."
        return Finding("note", topic, text, mend)
    return Finding("ok", topic, text)
