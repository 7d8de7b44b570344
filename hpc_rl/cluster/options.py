"""Reading a role's sbatch options: which hold for it, and what they count up to."""

import re

from hpc_rl.errors import BadInput
from hpc_rl.rundir.state import Role
from hpc_rl.spec.cluster import Cluster
from hpc_rl.spec.job import Job
from hpc_rl.spec.sbatch import GPU_OPTIONS, displaced

Options = dict[str, str | bool]

# The user's say on when the run starts. It doesn't bind the jobs that keep the run going.
ONLY_AT_FIRST = ("hold", "begin", "dependency")
_MAIL = ("mail-type", "mail-user")
# sbatch refuses these in a job that has no GPUs.
_PER_GPU = ("cpus-per-gpu", "mem-per-gpu")


def given_options(job: Job, role: Role) -> Options:
    own = job.trainer.sbatch if role == "trainer" else job.rollout.sbatch
    # Mail is about the run, which the trainer's job stands for.
    unwanted = {
        *displaced(job.cluster.sbatch, own),
        *job.cluster.drop_options,
        *(_MAIL if role == "rollout" else ()),
    }
    shared = {name: value for name, value in job.cluster.sbatch.items() if name not in unwanted}
    return shared | {name: v for name, v in own.items() if name not in job.cluster.drop_options}


def first_waits(job: Job) -> list[object]:
    sections = (job.cluster, job.trainer, job.rollout)
    return [section.sbatch.get(name) for section in sections for name in ONLY_AT_FIRST]


def in_sites_words(options: Options, cluster: Cluster) -> Options:
    """GPUs by the option that the site wants, and of its type unless they name one."""
    asked = list(options.keys() & {"gpus-per-node", "gpus", "gpus-per-task"})
    if len(asked) != 1 or "," in str(options[asked[0]]):
        return options
    name, nodes = asked[0], number(options, "nodes")
    others = {other: value for other, value in options.items() if other != name}
    kind, count = (
        str(options[name]).rpartition(":")[0] or cluster.gpu_type,
        gpu_count(options[name]),
    )
    if cluster.gpu_option and name not in (cluster.gpu_option, "gpus-per-task"):
        name = cluster.gpu_option
        count = gpus_per_node(options, nodes) * (nodes if name == "gpus" else 1)
    request = f"{kind}:{count}" if kind else str(count)
    if name == "gres":
        request = ",".join(filter(None, [str(options.get("gres", "")), f"gpu:{request}"]))
    return others | {name: request}


def in_force(options: Options) -> Options:
    kept: Options = {
        name: value
        for name, value in options.items()
        if value is not False and not (name in GPU_OPTIONS and value == "0")
    }
    has_gpus = mentions_gpus(kept) or "gpu" in str(kept.get("tres-per-task"))
    return {name: value for name, value in kept.items() if has_gpus or name not in _PER_GPU}


def mentions_gpus(options: Options) -> bool:
    return any(name in options for name in GPU_OPTIONS) or "gpu" in str(options.get("gres"))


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
