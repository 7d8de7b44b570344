"""The sbatch options that give each role's job its shape: its nodes, tasks and GPUs.

The trainer has one task for each GPU. A header written for torchrun has one task a node, which
starts the ranks. Here Slurm starts each rank itself, so that task becomes several, which share its
CPUs. The replicas have one task a node, however many GPUs they use.
"""

import re
from typing import NamedTuple

from hpc_rl.cluster.slurm.options import (
    Options,
    clusters_named,
    effective,
    given_options,
    given_replica_nodes,
    gpu_total,
    gpus_on_each_node,
    gpus_per_node,
    gpus_per_task,
    int_option,
    mentions_gpus,
    node_count,
    nodes_named,
    task_count,
    with_site_gpu_option,
)
from hpc_rl.errors import BadInput
from hpc_rl.rundir.state import Role
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.cluster import ClusterSettings

# The options that say how large a job is and when it runs, rather than whether it can run.
_NOT_FOR_PROBES = (
    *("ntasks", "nodelist", "time-min", "hold", "begin", "dependency", "deadline", "job-name"),
    *("mail-type", "mail-user", "comment", "gpus", "ntasks-per-gpu"),
)
_GPU_COUNT = {"gpus-per-node": r"(^|[:,])\d+(?=,|$)", "gres": r"(\bgpu:(?:[^:,]+:)?)\d+(?=,|$)"}


class ReplicaShape(NamedTuple):
    """The numbers from which the replicas' options are worked out."""

    # Of one replica.
    nodes: int
    replicas_per_node: int
    # On each node: those that the replicas use, and those that the user's options ask for.
    gpus_needed: int
    gpus_asked: int
    # The tasks of all replicas, if they are one component of a heterogeneous job.
    het_tasks: int | None


def trainer_options(job: Job, fixed_nodes: bool) -> Options:
    """With `fixed_nodes`, Slurm may not choose how many nodes the ranks are spread over."""
    given = with_site_gpu_option(effective(given_options(job, "trainer")), job.cluster)
    shape = _trainer_tasks(given, job.cluster, fixed_nodes)
    return with_site_gpu_option(effective(given | shape), job.cluster)


def replica_options(job: Job, shape: ReplicaShape) -> Options:
    given = given_options(job, "rollout")
    # A replica is one task however many GPUs it has, so it gets the CPUs of all their tasks.
    if given.get("ntasks-per-gpu") and given.get("cpus-per-task"):
        cpus = int_option(given, "ntasks-per-gpu") * int_option(given, "cpus-per-task")
        given |= {"cpus-per-gpu": str(cpus), "cpus-per-task": False}
    given["ntasks-per-gpu"] = False
    added = _replica_tasks(job, given, shape)
    return with_site_gpu_option(effective(given | added), job.cluster)


def probe_options(job: Job, role: Role, nodes: int) -> Options:
    """For the doctor's short job: one task and one GPU a node, unless nodes are given whole."""
    given = given_options(job, role)
    options = {name: value for name, value in given.items() if name not in _NOT_FOR_PROBES}
    implied = role == "rollout" and job.model and not mentions_gpus(given)
    whole_nodes = given.get("exclusive") or job.cluster.replicas_per_node != 1
    if implied or effective(given).get("gpus"):
        options["gpus-per-node"] = "1"
    elif gpus_per_node(given, 1) and not whole_nodes:
        for name in options.keys() & _GPU_COUNT.keys():
            options[name] = re.sub(_GPU_COUNT[name], r"\g<1>1", str(options[name]))
    if clusters := clusters_named(job):
        options["clusters"] = clusters[0]
    return options | {"nodes": str(nodes), "ntasks-per-node": "1", "time": "10"}


def binds_trainer_gpus(job: Job) -> bool:
    """Whether the user wants each rank to see only its own GPU. NCCL may then fail."""
    given = effective(given_options(job, "trainer"))
    return "gpu-bind" in given or gpus_per_task(given) == 1


def check_replica_tasks(job: Job) -> None:
    own = job.rollout.sbatch
    for name, allowed in {"ntasks": given_replica_nodes(job), "ntasks-per-node": 1}.items():
        if own.get(name) and int_option(own, name) != allowed:
            raise BadInput(
                f"rollout.sbatch.{name} is {own[name]}, but hpc-rl starts the replicas' processes "
                "itself. Remove it. For several replicas a node, set cluster.replicas_per_node."
            )


def check_het_memory(trainer: Options, replicas: Options) -> None:
    if "mem" in trainer and "mem" not in replicas:
        raise BadInput(
            f"cluster.layout is het, where sbatch would ask for the trainer's mem of "
            f"{trainer['mem']} on each of the replicas' nodes too. Give the trainer's as "
            "mem-per-gpu or mem-per-cpu, or set rollout.sbatch.mem."
        )


def _replica_tasks(job: Job, given: Options, shape: ReplicaShape) -> Options:
    """In a heterogeneous job replicas may share nodes, unless the options count by the node."""
    by_node = gpus_per_node(given, 1) or "exclusive" in effective(given) or job.cluster.gpu_option
    added: Options
    if shape.het_tasks and not by_node and shape.nodes * shape.replicas_per_node == 1:
        added = {"nodes": False, "ntasks": str(shape.het_tasks), "ntasks-per-node": False}
        gpu_option = "gpus-per-task"
    else:
        nodes, gpu_option = shape.het_tasks or shape.nodes, "gpus-per-node"
        added = {"nodes": str(nodes), "ntasks": str(nodes), "ntasks-per-node": nodes > 1 and "1"}
        if shape.het_tasks and (total := given.get("gpus")):
            kind, colon, _ = str(total).rpartition(":")
            added["gpus"] = f"{kind}{colon}{shape.gpus_asked * nodes}"
    if job.needs_gpus and not mentions_gpus(given):
        added[gpu_option] = str(shape.gpus_needed)
    return added


def _trainer_tasks(given: Options, cluster: ClusterSettings, fixed_nodes: bool) -> Options:
    """The options to add to those given. False removes an option."""
    gpus = gpu_total(given)
    counts_tasks = bool(given.keys() & {"ntasks", "ntasks-per-node"} or gpus_per_task(given))
    # A local job holds no GPU that it doesn't use.
    if not gpus or (counts_tasks and cluster.executor == "local"):
        return (
            {}
            if "ntasks" in given
            else _tasks_per_node(given, int_option(given, "ntasks-per-node"))
        )
    tasks = task_count(given) if counts_tasks or "ntasks-per-gpu" in given else gpus
    if not (shape := _task_per_gpu(given, tasks, gpus, cluster, fixed_nodes)):
        return {}
    cpus = tasks * int_option(given, "cpus-per-task")
    if tasks != gpus and "cpus-per-gpu" not in given and (cpus > gpus or "cpus-per-task" in given):
        shape["cpus-per-task"] = str(max(1, cpus // gpus))
    # sbatch refuses it beside the other counts, and Slurm 22.05 gives its tasks too few CPUs.
    return shape | {"ntasks-per-gpu": False}


def _task_per_gpu(
    given: Options, tasks: int, gpus: int, cluster: ClusterSettings, fixed_nodes: bool
) -> Options:
    """Empty where that can't be arranged. `check_fit` then compares the counts."""
    total: Options = {"ntasks": str(gpus)} if "ntasks" in given else {}
    nodes, per_task = nodes_named(given), gpus_per_task(given)
    if per_task and "gpus-per-task" not in given:
        return {}
    if per_task == 1 and tasks == gpus:
        return total or {"ntasks": str(gpus)}
    if each := gpus_on_each_node(given):
        # The number of nodes, and so of GPUs, would depend on how many CPUs a node has.
        is_open = not nodes and "ntasks" in given and tasks > each and "ntasks-per-gpu" not in given
        return {} if is_open else total | _tasks_per_node(given, each) | {"gpus-per-task": False}
    nodes = nodes or int(fixed_nodes or 1 in (tasks, gpus))
    is_even = nodes and not gpus % nodes and "-" not in str(given.get("nodes"))
    if is_even and (nodes == 1 or cluster.gpu_option != "gpus"):
        shape = total | _tasks_per_node(given, gpus // nodes) | {"gpus-per-task": False}
        if nodes > 1 or "gpus" not in given:
            option = "gpus" if cluster.gpu_option == "gpus" else "gpus-per-node"
            shape[option] = _with_gpu_type(given, gpus // nodes)
        return shape
    # Slurm may spread a total over nodes in any way, so each task is tied to a GPU.
    return {
        "ntasks": str(gpus),
        "ntasks-per-node": False,
        "gpus-per-task": _with_gpu_type(given, 1),
    }


def _tasks_per_node(given: Options, tasks: int) -> Options:
    return {"nodes": given.get("nodes") or str(node_count(given)), "ntasks-per-node": str(tasks)}


def _with_gpu_type(given: Options, count: int) -> str:
    kind = str(given.get("gpus") or given.get("gpus-per-task")).rpartition(":")[0]
    return f"{kind}:{count}" if kind and "," not in kind else str(count)
