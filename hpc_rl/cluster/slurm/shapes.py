"""The tasks of the trainer's job: one for each GPU, on the resources that its options ask for.

A header written for torchrun has one task a node, which starts the ranks. Here Slurm starts each
rank itself, so that task becomes several, and they share its CPUs.
"""

from hpc_rl.cluster.slurm.options import (
    Options,
    gpu_total,
    gpus_on_each_node,
    gpus_per_task,
    int_option,
    node_count,
    nodes_named,
    task_count,
)
from hpc_rl.spec.sections.cluster import ClusterSettings


def binds_gpus(given: Options) -> bool:
    """Whether the user wants each rank to see only its own. NCCL may then fail."""
    return "gpu-bind" in given or gpus_per_task(given) == 1


def trainer_tasks(given: Options, cluster: ClusterSettings) -> Options:
    """The options to add to those given. False takes one away."""
    gpus = gpu_total(given)
    counts_tasks = bool(given.keys() & {"ntasks", "ntasks-per-node"} or gpus_per_task(given))
    # A local job holds no GPU that it doesn't use.
    if not gpus or (counts_tasks and cluster.executor == "local"):
        return (
            {} if "ntasks" in given else _by_the_node(given, int_option(given, "ntasks-per-node"))
        )
    tasks = task_count(given) if counts_tasks or "ntasks-per-gpu" in given else gpus
    if not (shape := _one_for_each_gpu(given, tasks, gpus, cluster)):
        return {}
    cpus = tasks * int_option(given, "cpus-per-task")
    if tasks != gpus and "cpus-per-gpu" not in given and (cpus > gpus or "cpus-per-task" in given):
        shape["cpus-per-task"] = str(max(1, cpus // gpus))
    # sbatch refuses it beside the other counts, and Slurm 22.05 gives its tasks too few CPUs.
    return shape | {"ntasks-per-gpu": False}


def _one_for_each_gpu(given: Options, tasks: int, gpus: int, cluster: ClusterSettings) -> Options:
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
        return {} if is_open else total | _by_the_node(given, each) | {"gpus-per-task": False}
    # Colocated replicas and the steps of an allocation need to know which ranks share a node.
    is_planned = cluster.layout == "colocated" or cluster.executor == "allocation"
    nodes = nodes or int(is_planned or 1 in (tasks, gpus))
    is_even = nodes and not gpus % nodes and "-" not in str(given.get("nodes"))
    if is_even and (nodes == 1 or cluster.gpu_option != "gpus"):
        shape = total | _by_the_node(given, gpus // nodes) | {"gpus-per-task": False}
        if nodes > 1 or "gpus" not in given:
            option = "gpus" if cluster.gpu_option == "gpus" else "gpus-per-node"
            shape[option] = _of_its_type(given, gpus // nodes)
        return shape
    # Slurm may spread a total over nodes in any way, so each task is tied to a GPU.
    return {"ntasks": str(gpus), "ntasks-per-node": False, "gpus-per-task": _of_its_type(given, 1)}


def _by_the_node(given: Options, tasks: int) -> Options:
    return {"nodes": given.get("nodes") or str(node_count(given)), "ntasks-per-node": str(tasks)}


def _of_its_type(given: Options, count: int) -> str:
    kind = str(given.get("gpus") or given.get("gpus-per-task")).rpartition(":")[0]
    return f"{kind}:{count}" if kind and "," not in kind else str(count)
