"""What Slurm says of its own configuration. Each function may raise SchedulerSilent."""

import re
from typing import NamedTuple

from hpc_rl.cluster.asking import ask


class Partition(NamedTuple):
    name: str
    is_default: bool
    max_time: str
    # As in REQUEUE or GANG,SUSPEND. OFF where nothing can preempt it.
    preemption: str
    grace: int
    whole_nodes: bool


class Nodes(NamedTuple):
    """Those of one partition that are alike."""

    partition: str
    number: int
    cpus: int
    megabytes: int
    gpus: int
    gpu_type: str


def configuration(cluster: str) -> dict[str, str]:
    shown = ask("scontrol", "show", "config", cluster=cluster)
    return dict(re.findall(r"^(\w+) += (.*)", shown, re.MULTILINE))


def partitions(cluster: str, config: dict[str, str]) -> list[Partition]:
    """Those that are up."""
    lines = ask("scontrol", "--oneliner", "show", "partition", cluster=cluster).splitlines()
    rows = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines if "State=UP" in line]
    top = max((int(row["PriorityTier"]) for row in rows), default=0)

    def preemption(row: dict[str, str]) -> str:
        kind = config.get("PreemptType", "")
        is_safe = "partition_prio" in kind and int(row["PriorityTier"]) == top
        return row["PreemptMode"] if ("qos" in kind or "prio" in kind) and not is_safe else "OFF"

    return [
        Partition(
            name=row["PartitionName"],
            is_default=row["Default"] == "YES",
            max_time=row["MaxTime"],
            preemption=preemption(row),
            grace=int(row["GraceTime"]),
            whole_nodes=row["OverSubscribe"] == "EXCLUSIVE" or "linear" in config["SelectType"],
        )
        for row in rows
    ]


def nodes(cluster: str) -> list[Nodes]:
    found = []
    table = ask("sinfo", "--noheader", "--exact", "--format=%R|%D|%c|%m|%G", cluster=cluster)
    for line in table.splitlines():
        partition, number, cpus, memory, gres = line.split("|", 4)
        gpus = re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(\d+)", gres)
        kind = gpus[0][0] if len(gpus) == 1 else ""
        count, cores, megabytes = (int(each.rstrip("+")) for each in (number, cpus, memory))
        found.append(Nodes(partition, count, cores, megabytes, sum(int(n) for _, n in gpus), kind))
    return found
