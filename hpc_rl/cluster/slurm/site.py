"""How a cluster is configured, and a first site profile for it. All ask Slurm."""

import getpass
import json
import os
import re
from contextlib import suppress
from typing import NamedTuple

from hpc_rl.cluster.executors import SchedulerUnavailable
from hpc_rl.cluster.slurm.commands import cluster_from_environment, parse_duration, run_command
from hpc_rl.cluster.slurm.options import Options
from hpc_rl.errors import BadInput

_BY_HAND = """\
  # Slurm can't tell these:
  # gpu_memory: 80G
  # runs: $SCRATCH/runs
  # cache: $SCRATCH/huggingface
  # interface: ib0
  # setup: [module load cuda]
"""


class Partition(NamedTuple):
    """A partition that is up."""

    name: str
    is_default: bool
    max_time: str
    # As in REQUEUE or GANG,SUSPEND. OFF where nothing can preempt it.
    preemption: str
    grace: int
    whole_nodes: bool

    @property
    def preempts(self) -> bool:
        return self.preemption != "OFF"

    @property
    def suspends(self) -> bool:
        return "SUSPEND" in self.preemption or self.preemption == "GANG"


class SlurmConfig(NamedTuple):
    """What hpc-rl needs to know of a cluster's slurm.conf."""

    version: str
    scheduler: str
    starts_het_jobs: bool
    counts_by_gpu: bool
    max_array_size: int
    # Seconds between a job's TERM and its KILL.
    kill_wait: int
    partitions: list[Partition]

    def partitions_for(self, options: Options) -> list[Partition]:
        named = options.get("partition") or os.environ.get("SBATCH_PARTITION")
        names = str(named).split(",")
        return [p for p in self.partitions if (p.name in names if named else p.is_default)]


class NodeKind(NamedTuple):
    """The nodes of one partition that are alike."""

    partition: str
    number: int
    cpus: int
    megabytes: int
    gpus: int
    gpu_type: str


def read_config(cluster: str) -> SlurmConfig:
    """Raises SchedulerUnavailable."""
    shown = run_command("scontrol", "show", "config", cluster=cluster)
    config = dict(re.findall(r"^(\w+) += (.*)", shown, re.MULTILINE))
    return SlurmConfig(
        version=config["SLURM_VERSION"],
        scheduler=config["SchedulerType"],
        starts_het_jobs="backfill" in config["SchedulerType"],
        counts_by_gpu="cons_tres" in config["SelectType"],
        max_array_size=int(config["MaxArraySize"]),
        kill_wait=int(config["KillWait"].split()[0]),
        partitions=_partitions(cluster, config),
    )


def _partitions(cluster: str, config: dict[str, str]) -> list[Partition]:
    lines = run_command("scontrol", "--oneliner", "show", "partition", cluster=cluster).splitlines()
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


def _node_kinds(cluster: str) -> list[NodeKind]:
    found = []
    table = run_command(
        "sinfo", "--noheader", "--exact", "--format=%R|%D|%c|%m|%G", cluster=cluster
    )
    for line in table.splitlines():
        partition, number, cpus, memory, gres = line.split("|", 4)
        gpus = re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(\d+)", gres)
        kind = gpus[0][0] if len(gpus) == 1 else ""
        count, cores, megabytes = (int(each.rstrip("+")) for each in (number, cpus, memory))
        found.append(
            NodeKind(partition, count, cores, megabytes, sum(int(n) for _, n in gpus), kind)
        )
    return found


def draft_profile() -> str:
    try:
        config = read_config(cluster := cluster_from_environment())
        nodes = _node_kinds(cluster)
    except SchedulerUnavailable as error:
        raise BadInput(f"Slurm did not answer: {error}\nDraft a profile on a login node.") from None
    # Of each partition, the kind of node that it has most of, among those with GPUs if it has any.
    kinds = {each.partition: each for each in sorted(nodes, key=lambda n: (n.gpus > 0, n.number))}
    known = [each for each in config.partitions if each.name in kinds]
    if not known:
        raise BadInput("Slurm shows no partition that is up. Try again later.")
    usable = [each for each in known if kinds[each.name].gpus] or known
    trainer = max(usable, key=lambda each: (not each.preempts, each.is_default))
    # A lost replica costs only its unfinished groups.
    rollout = max(
        usable, key=lambda each: ("REQUEUE" in each.preemption, each == trainer, each.is_default)
    )
    lines = ["# Drafted by `hpc-rl init site`. The partitions are:"]
    lines += [f"#   {_described(each, kinds[each.name])}" for each in known]
    lines += ["", "cluster:"]
    if account := _account():
        lines.append(f"  sbatch: {{account: {json.dumps(account)}}}")
    if not config.counts_by_gpu:
        lines.append("  gpu_option: gres")
    if rollout.whole_nodes and kinds[rollout.name].gpus:
        lines.append("  replicas_per_node: fill")
    lines.append(_BY_HAND)
    for role, partition in {"trainer": trainer, "rollout": rollout}.items():
        options = _options(partition, kinds[partition.name], config.counts_by_gpu)
        if role == "trainer" and kinds[partition.name].gpus:
            options.setdefault("gpus-per-node", "1")
        lines += [
            f"{role}:",
            "  sbatch:",
            *(f"    {k}: {json.dumps(v)}" for k, v in options.items()),
            "",
        ]
    return "\n".join(lines)


def _described(partition: Partition, nodes: NodeKind) -> str:
    gpus = f"{nodes.gpus} {nodes.gpu_type} GPUs".replace("  ", " ")
    return (
        f"{partition.name}: {nodes.number} node(s) of {nodes.cpus} CPUs, "
        f"{nodes.megabytes // 1024}G and {gpus}; time {partition.max_time}; "
        f"preemption {partition.preemption}"
    )


def _options(partition: Partition, nodes: NodeKind, counts_by_gpu: bool) -> dict[str, str]:
    options = {"partition": partition.name}
    if parse_duration(partition.max_time):
        options["time"] = partition.max_time
    if nodes.gpus and partition.whole_nodes:
        options["gpus-per-node"] = str(nodes.gpus)
    elif nodes.gpus and counts_by_gpu:
        options["cpus-per-gpu"] = str(max(1, nodes.cpus // nodes.gpus))
        options["mem-per-gpu"] = f"{nodes.megabytes // nodes.gpus}M"
    return options


def _account() -> str | None:
    with suppress(SchedulerUnavailable, KeyError):
        question = ["show", "user", getpass.getuser(), "format=DefaultAccount"]
        return run_command("sacctmgr", "--noheader", "--parsable2", *question).strip()
    return None
