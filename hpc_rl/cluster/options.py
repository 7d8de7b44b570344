"""Reading a role's sbatch options: which hold for it, and what they count up to."""

import re

from hpc_rl.errors import BadInput
from hpc_rl.rundir.state import Role
from hpc_rl.spec.cluster import Cluster
from hpc_rl.spec.job import Job

Options = dict[str, str | bool]

_GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
_MAIL = ("mail-type", "mail-user")
# sbatch refuses two of a kind, so a role's own choice displaces the cluster section's.
_ALTERNATIVES = (
    {"mem", "mem-per-cpu", "mem-per-gpu"},
    {"cpus-per-task", "cpus-per-gpu"},
    {"requeue", "no-requeue"},
    {*_GPU_OPTIONS, "gres"},
)


def given_options(job: Job, role: Role) -> Options:
    own = job.trainer.sbatch if role == "trainer" else job.rollout.sbatch
    displaced = {name for kind in _ALTERNATIVES if kind & own.keys() for name in kind}
    shared = {name: value for name, value in job.cluster.sbatch.items() if name not in displaced}
    # Mail is about the run, which the trainer's job stands for.
    unwanted = [*job.cluster.drop_options, *(_MAIL if role == "rollout" else ())]
    shared = {name: value for name, value in shared.items() if name not in unwanted}
    return shared | {name: v for name, v in own.items() if name not in job.cluster.drop_options}


def in_sites_words(options: Options, cluster: Cluster) -> Options:
    """GPUs by the option that the site wants, and of its type unless they name one."""
    nodes, options = number(options, "nodes"), dict(options)
    asked = [name for name in ("gpus-per-node", "gpus", "gpus-per-task") if name in options]
    if len(asked) != 1 or "," in str(options[name := asked[0]]):
        return options
    kind = str(options[name]).rpartition(":")[0] or cluster.gpu_type
    count, wanted = gpu_count(options[name]), cluster.gpu_option
    if wanted not in (None, name) and name != "gpus-per-task":
        per_node = gpus_per_node(options, nodes)
        del options[name]
        name, count = str(wanted), per_node * nodes if wanted == "gpus" else per_node
    request = f"{kind}:{count}" if kind else str(count)
    if name == "gres":
        request = ",".join(filter(None, [str(options.get("gres", "")), f"gpu:{request}"]))
    return options | {name: request}


def in_force(options: Options) -> Options:
    return {
        name: value
        for name, value in options.items()
        if value is not False and not (name in _GPU_OPTIONS and value == "0")
    }


def mentions_gpus(options: Options) -> bool:
    return any(name in options for name in _GPU_OPTIONS) or "gpu" in str(options.get("gres"))


def gpus_per_node(options: Options, nodes: int) -> int:
    if text := options.get("gpus-per-node"):
        return gpu_count(text)
    if text := options.get("gpus"):
        return gpu_count(text) // nodes
    entries = re.findall(r"(?:^|,)(?:gres[:/])?(gpu\b[^,]*)", str(options.get("gres")))
    return sum(map(gpu_count, entries))


def gpu_total(options: Options) -> int:
    if per_task := options.get("gpus-per-task"):
        return gpu_count(per_task) * task_count(options)
    return gpus_per_node(options, nodes := number(options, "nodes")) * nodes


def gpu_count(text: str | bool) -> int:
    """Of entries such as 4, a100:4, gpu:a100:4, or a bare gpu, which is one."""
    lasts = (entry.rpartition(":")[2] for entry in str(text).split(","))
    return sum(int(last) if last.isdecimal() else 1 for last in lasts)


def task_count(options: Options) -> int:
    if "ntasks" in options:
        return number(options, "ntasks")
    return number(options, "nodes") * number(options, "ntasks-per-node")


def number(options: Options, name: str) -> int:
    text = str(options.get(name) or 1)
    # Of a range of nodes, the least.
    least = text.partition("-")[0] if name == "nodes" else text
    if not least.isdecimal() or not int(least):
        raise BadInput(f'The sbatch option {name} is "{text}". Give a whole number above 0.')
    return int(least)
