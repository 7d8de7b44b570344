"""A first site profile, from what Slurm says of itself."""

import getpass
import json
from contextlib import suppress

from hpc_rl.cluster.asking import ask, shells_cluster
from hpc_rl.cluster.executor import SchedulerSilent
from hpc_rl.cluster.inside import slurm_seconds
from hpc_rl.doctor import survey
from hpc_rl.doctor.survey import Nodes, Partition
from hpc_rl.errors import BadInput

_BY_HAND = """\
  # Slurm can't tell these:
  # gpu_memory: 80G
  # runs: $SCRATCH/runs
  # cache: $SCRATCH/huggingface
  # interface: ib0
  # setup: [module load cuda]
"""


def draft_profile() -> str:
    try:
        config = survey.configuration(cluster := shells_cluster())
        partitions, nodes = survey.partitions(cluster, config), survey.nodes(cluster)
    except SchedulerSilent as error:
        raise BadInput(f"Slurm did not answer: {error}\nDraft a profile on a login node.") from None
    # Of each partition, the kind of node that it has most of, among those with GPUs if it has any.
    kinds = {each.partition: each for each in sorted(nodes, key=lambda n: (n.gpus > 0, n.number))}
    known = [each for each in partitions if each.name in kinds]
    if not known:
        raise BadInput("Slurm shows no partition that is up. Try again later.")
    fit = [each for each in known if kinds[each.name].gpus] or known
    trainer = max(fit, key=lambda each: (each.preemption == "OFF", each.is_default))
    # A lost replica costs only its unfinished groups.
    rollout = max(
        fit, key=lambda each: ("REQUEUE" in each.preemption, each == trainer, each.is_default)
    )
    lines = ["# Drafted by `hpc-rl init site`. The partitions are:"]
    lines += [f"#   {_described(each, kinds[each.name])}" for each in known]
    lines += ["", "cluster:"]
    if account := _account():
        lines.append(f"  sbatch: {{account: {json.dumps(account)}}}")
    if "cons_tres" not in config["SelectType"]:
        lines.append("  gpu_option: gres")
    if rollout.whole_nodes and kinds[rollout.name].gpus:
        lines.append("  replicas_per_node: fill")
    lines.append(_BY_HAND)
    for role, partition in {"trainer": trainer, "rollout": rollout}.items():
        options = _options(partition, kinds[partition.name], "cons_tres" in config["SelectType"])
        if role == "trainer" and kinds[partition.name].gpus:
            options.setdefault("gpus-per-node", "1")
        lines += [
            f"{role}:",
            "  sbatch:",
            *(f"    {k}: {json.dumps(v)}" for k, v in options.items()),
            "",
        ]
    return "\n".join(lines)


def _described(partition: Partition, nodes: Nodes) -> str:
    gpus = f"{nodes.gpus} {nodes.gpu_type} GPUs".replace("  ", " ")
    return (
        f"{partition.name}: {nodes.number} node(s) of {nodes.cpus} CPUs, "
        f"{nodes.megabytes // 1024}G and {gpus}; time {partition.max_time}; "
        f"preemption {partition.preemption}"
    )


def _options(partition: Partition, nodes: Nodes, counts_by_gpu: bool) -> dict[str, str]:
    options = {"partition": partition.name}
    if slurm_seconds(partition.max_time):
        options["time"] = partition.max_time
    if nodes.gpus and partition.whole_nodes:
        options["gpus-per-node"] = str(nodes.gpus)
    elif nodes.gpus and counts_by_gpu:
        options["cpus-per-gpu"] = str(max(1, nodes.cpus // nodes.gpus))
        options["mem-per-gpu"] = f"{nodes.megabytes // nodes.gpus}M"
    return options


def _account() -> str | None:
    with suppress(SchedulerSilent, KeyError):
        question = ["show", "user", getpass.getuser(), "format=DefaultAccount"]
        return ask("sacctmgr", "--noheader", "--parsable2", *question).strip()
    return None
