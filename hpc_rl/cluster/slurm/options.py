"""sbatch options: which apply to a role, what they count up to, and those that hpc-rl adds.

The trainer has one task for each GPU. A header written for torchrun has one task a node, which
starts the ranks. Here Slurm starts each rank itself, so that task becomes several, which share its
CPUs. The replicas have one task a node, however many GPUs they use.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from hpc_rl.errors import BadInput
from hpc_rl.rundir.state import Role, SubmitOrigin
from hpc_rl.spec.job import Job
from hpc_rl.spec.parsing.sbatch import GPU_OPTIONS, gres_entries, names_gpus, overridden_options
from hpc_rl.spec.sections.cluster import ClusterSettings

Options = dict[str, str | bool]

# These delay the run's start. They don't apply to the jobs that are submitted to keep it going.
START_CONDITIONS = ("hold", "begin", "dependency")
_MAIL = ("mail-type", "mail-user")
# sbatch refuses these in a job that has no GPUs.
_PER_GPU = ("cpus-per-gpu", "mem-per-gpu", "ntasks-per-gpu")
# The options that say how large a job is and when it runs, rather than whether it can run.
_NOT_FOR_PROBES = (
    *("ntasks", "nodelist", "time-min", "hold", "begin", "dependency", "deadline", "job-name"),
    *("mail-type", "mail-user", "comment", "gpus", "ntasks-per-gpu"),
)
# What a language job gets with each GPU, unless it has any of these options for the same thing.
# Many sites would give the whole job one core.
_WITH_EACH_GPU = {
    "cpus-per-gpu": ("4", {"cpus-per-gpu", "cpus-per-task", "tres-per-task", "exclusive"}),
    "mem-per-gpu": ("32G", {"mem-per-gpu", "mem-per-cpu", "mem", "exclusive"}),
}
_MOST_NODES = 4096
# A replica that lasts this long repays its start, and can fill a gap before another job's.
_BACKFILL_MINUTES = 30
_GPU_COUNT = {"gpus-per-node": r"(^|[:,])\d+(?=,|$)", "gres": r"(\bgpu:(?:[^:,]+:)?)\d+(?=,|$)"}


def given_options(job: Job, role: Role) -> Options:
    """The user's options for a role: its own over those of `cluster.sbatch`."""
    own = job.trainer.sbatch if role == "trainer" else job.rollout.sbatch
    # Mail is about the whole run, so only the trainer's job sends it.
    unwanted = {
        *overridden_options(job.cluster.sbatch, own),
        *job.cluster.drop_options,
        *(_MAIL if role == "rollout" else ()),
    }
    shared = {name: value for name, value in job.cluster.sbatch.items() if name not in unwanted}
    return shared | {name: v for name, v in own.items() if name not in job.cluster.drop_options}


def flags_as_overrides(flags: Mapping[str, object]) -> list[str]:
    """sbatch's flags on the command line, as settings of the roles that they apply to."""
    # The replicas wait for the trainer, and are named after it.
    trainer_only = ("job-name", *START_CONDITIONS, *_MAIL)
    return [
        f"{role}.sbatch.{name}={json.dumps(value, ensure_ascii=False)}"
        for role in ("trainer", "rollout")
        for name, value in flags.items()
        if value is not None and (role == "trainer" or name not in trainer_only)
    ]


def given_job_name(job: Job) -> str:
    return str(job.trainer.sbatch.get("job-name") or job.cluster.sbatch.get("job-name") or job.name)


def slurm_cluster(job: Job, origin: SubmitOrigin) -> str:
    """Where all of a run's Slurm commands go. Empty for the default cluster."""
    return next(iter(clusters_named(job)), origin.slurm_cluster)


def clusters_named(job: Job) -> list[str]:
    named = [given_options(job, role).get("clusters") for role in ("trainer", "rollout")]
    named += [served.sbatch.get("clusters") for served in job.serve.values()]
    return list(dict.fromkeys(str(name) for name in named if name))


def check_one_cluster(job: Job, origin: SubmitOrigin) -> None:
    names = ",".join(clusters_named(job)) or origin.slurm_cluster
    if "," in names or names == "all":
        raise BadInput(
            f"The sbatch options or SLURM_CLUSTERS name the clusters {names}, but a run's jobs "
            "must all be on one. Name that one alone, as in cluster.sbatch.clusters=gpu."
        )


def given_replica_nodes(job: Job) -> int:
    return int_option(job.rollout.sbatch, "nodes")


def start_conditions(job: Job) -> list[object]:
    sections = (job.cluster, job.trainer, job.rollout)
    return [section.sbatch.get(name) for section in sections for name in START_CONDITIONS]


def with_site_gpu_option(options: Options, cluster: ClusterSettings) -> Options:
    """Asks for the GPUs by the option that the site wants, and by default of the site's type."""
    asked = list(options.keys() & {"gpus-per-node", "gpus", "gpus-per-task"})
    if len(asked) != 1 or "," in str(options[asked[0]]):
        return options
    name, nodes = asked[0], node_count(options)
    others = {other: value for other, value in options.items() if other != name}
    kind = str(options[name]).rpartition(":")[0] or cluster.gpu_type
    count = gpu_count(options[name])
    if cluster.gpu_option and name not in (cluster.gpu_option, "gpus-per-task"):
        name = cluster.gpu_option
        count = gpus_per_node(options, nodes) * (nodes if name == "gpus" else 1)
    request = f"{kind}:{count}" if kind else str(count)
    if name == "gres":
        request = ",".join(filter(None, [str(options.get("gres", "")), f"gpu:{request}"]))
    return others | {name: request}


def effective(options: Options) -> Options:
    """Without the options that are switched off, or that need GPUs where there are none."""
    kept: Options = {
        name: value
        for name, value in options.items()
        if value is not False and not (name in GPU_OPTIONS and value == "0")
    }
    return {
        name: value for name, value in kept.items() if mentions_gpus(kept) or name not in _PER_GPU
    }


def mentions_gpus(options: Options) -> bool:
    return (
        any(name in options for name in GPU_OPTIONS)
        or any(names_gpus(options.get(name)) for name in ("gres", "tres-per-task"))
        or bool(options.get("ntasks-per-gpu") and options.get("ntasks"))
    )


def gpus_per_node(options: Options, nodes: int) -> int:
    return gpus_on_each_node(options) or gpu_count(options.get("gpus") or "0") // nodes


def gpus_on_each_node(options: Options) -> int:
    """Only by the options that count GPUs per node. 0 if there is none."""
    if text := options.get("gpus-per-node"):
        return gpu_count(text)
    if text := options.get("gpus-per-socket"):
        return gpu_count(text) * int_option(options, "sockets-per-node")
    return sum(map(gpu_count, gres_entries(options.get("gres"), "gpu")))


def gpus_per_task(options: Options) -> int:
    if text := options.get("gpus-per-task"):
        return gpu_count(text)
    return sum(map(gpu_count, gres_entries(options.get("tres-per-task"), "gpu")))


def gpu_total(options: Options) -> int:
    if gpus := _gpus_for_any_tasks(options) or gpus_per_task(options) * task_count(options):
        return gpus
    if options.get("ntasks-per-gpu") and options.get("ntasks"):
        return math.ceil(int_option(options, "ntasks") / int_option(options, "ntasks-per-gpu"))
    return 0


def _gpus_for_any_tasks(options: Options) -> int:
    in_all = gpu_count(options.get("gpus") or "0")
    return in_all or gpus_on_each_node(options) * node_count(options)


def gpu_count(text: str | bool) -> int:
    """The sum of entries such as 4, a100:4, gpu:a100:4, gpu=4, or a bare gpu, which is one."""
    lasts = (re.split("[:=]", entry)[-1] for entry in str(text).split(","))
    return sum(int(last) if last.isdecimal() else 1 for last in lasts)


def task_count(options: Options) -> int:
    """The number of tasks, as sbatch works it out."""
    if options.get("ntasks"):
        return int_option(options, "ntasks")
    if not options.get("ntasks-per-node") and (gpus := _gpus_for_any_tasks(options)):
        if options.get("ntasks-per-gpu"):
            return gpus * int_option(options, "ntasks-per-gpu")
        if each := gpus_per_task(options):
            return max(1, gpus // each)
    return node_count(options) * int_option(options, "ntasks-per-node")


def node_count(options: Options) -> int:
    """The fewest nodes that the job can have."""
    return nodes_named(options) or 1


def nodes_named(options: Options) -> int:
    """0 if the options leave the number of nodes to Slurm."""
    if options.get("nodes"):
        return int_option(options, "nodes")
    gpus = gpu_count(options.get("gpus") or "0")
    if options.get("ntasks-per-node") and options.get("ntasks"):
        return math.ceil(int_option(options, "ntasks") / int_option(options, "ntasks-per-node"))
    if gpus and (each := gpus_on_each_node(options)):
        return math.ceil(gpus / each)
    if gpus and (tasks := int_option(options, "ntasks-per-node")) > 1:
        return math.ceil(gpus / (tasks * (gpus_per_task(options) or 1)))
    return _host_count(hosts_of(options, "nodelist"))


def flexible_nodes(options: Options) -> range:
    """The numbers of nodes that Slurm may choose from, if the number of tasks goes with it."""
    least, is_range, most = str(options.get("nodes")).partition("-")
    if not is_range:
        return range(0)
    if not (least.isdecimal() and most.isdecimal() and 0 < int(least) <= int(most) <= _MOST_NODES):
        raise BadInput(
            f'The sbatch option nodes is "{options["nodes"]}". Give a range from fewer to more, '
            f"as in 2-8, between 1 and {_MOST_NODES}."
        )
    return range(0) if options.get("ntasks") else range(int(least), int(most) + 1)


def node_range(sizes: Sequence[int]) -> str:
    return f"{sizes[0]}-{sizes[-1]}" if sizes[1:] else str(sizes[0])


def for_any_size(options: Options, sizes: Sequence[int]) -> Options:
    """With a number of tasks a node, sbatch would take only the fewest nodes of a range."""
    cpus = int_option(options, "ntasks-per-node") * int_option(options, "cpus-per-task")
    least = "cpus-per-gpu" not in options and str(max(cpus, int_option(options, "mincpus")))
    shape: Options = {"nodes": node_range(sizes), "ntasks-per-node": False, "cpus-per-task": False}
    return effective(options | shape | ({"mincpus": least} if least else {}))


def hosts_of(options: Options, name: str) -> str:
    """The value of nodelist or exclude, either of which may name a file of hosts."""
    text = str(options.get(name) or "")
    try:
        return ",".join(Path(text).read_text().split()) if "/" in text else text
    except OSError:
        return text


def _host_count(hosts: str) -> int:
    """The number of hosts in a list such as a1,b[01-04,7]."""

    def size(ranges: str) -> int:
        pairs = re.findall(r"(\d+)(?:-(\d+))?", ranges)
        return sum(int(last or first) - int(first) + 1 for first, last in pairs)

    patterns = re.findall(r"(?:[^,\[]|\[.*?\])+", hosts)
    return sum(math.prod(map(size, re.findall(r"\[(.*?)\]", each))) for each in patterns)


def int_option(options: Options, name: str) -> int:
    text = str(options.get(name) or 1)
    # Of a range of nodes, the least.
    least = text.partition("-")[0] if name == "nodes" else text
    if not least.isdecimal() or not int(least):
        raise BadInput(f'The sbatch option {name} is "{text}". Give a whole number above 0.')
    return int(least)


def trainer_options(job: Job, fixed_nodes: bool) -> Options:
    """With `fixed_nodes`, Slurm may not choose how many nodes the ranks are spread over."""
    given = with_site_gpu_option(effective(given_options(job, "trainer")), job.cluster)
    shape = _trainer_tasks(given, job.cluster, fixed_nodes)
    return _with_cpus_and_memory(with_site_gpu_option(effective(given | shape), job.cluster), job)


def replica_options(job: Job, nodes: int, packed: int, gpus: int, het_tasks: int | None) -> Options:
    """A replica spans `nodes`, and a node has `packed` replicas, which use `gpus` there.

    `het_tasks` counts all their tasks, if they are one component of a heterogeneous job.
    """
    given = given_options(job, "rollout")
    # A replica is one task however many GPUs it has, so it gets the CPUs of all their tasks.
    if given.get("ntasks-per-gpu") and given.get("cpus-per-task"):
        cpus = int_option(given, "ntasks-per-gpu") * int_option(given, "cpus-per-task")
        given |= {"cpus-per-gpu": str(cpus), "cpus-per-task": False}
    given["ntasks-per-gpu"] = False
    # In a heterogeneous job replicas may share nodes, unless the options count by the node.
    by_node = gpus_per_node(given, 1) or "exclusive" in effective(given) or job.cluster.gpu_option
    if het_tasks and not by_node and nodes * packed == 1:
        added: Options = {"nodes": False, "ntasks": str(het_tasks), "ntasks-per-node": False}
        gpu_option = "gpus-per-task"
    else:
        tasks, gpu_option = het_tasks or nodes, "gpus-per-node"
        added = {"nodes": str(tasks), "ntasks": str(tasks), "ntasks-per-node": tasks > 1 and "1"}
        if het_tasks and (total := given.get("gpus")):
            kind, colon, _ = str(total).rpartition(":")
            added["gpus"] = f"{kind}{colon}{gpus_asked(job, nodes) * tasks}"
    if job.needs_gpus and not mentions_gpus(given):
        added[gpu_option] = str(gpus)
    may_backfill = job.rollout.autoscale and "time-min" not in {*given, *job.cluster.drop_options}
    if may_backfill and _minutes(str(given.get("time"))) > _BACKFILL_MINUTES:
        added["time-min"] = str(_BACKFILL_MINUTES)
    return _with_cpus_and_memory(with_site_gpu_option(effective(given | added), job.cluster), job)


def _minutes(time: str) -> int:
    """Of minutes[:seconds], hours:minutes:seconds or days-hours[:minutes[:seconds]]. Or else 0."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time):
        return 0
    days, _, clock = time.rpartition("-")
    first, second, *_ = numbers = [*map(int, clock.split(":")), 0]
    return 1440 * int(days or 0) + 60 * first + second if days or numbers[3:] else first


def gpus_asked(job: Job, nodes: int) -> int:
    """The GPUs that the user's own options ask for on each of a replica's nodes."""
    given = given_options(job, "rollout")
    return gpus_per_task(given) or gpus_per_node(given, nodes)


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


def _with_cpus_and_memory(options: Options, job: Job) -> Options:
    cluster = job.cluster
    if cluster.executor != "slurm" or not mentions_gpus(options):
        return options
    # A site that counts GPUs only as gres knows neither option.
    if job.needs_gpus and cluster.gpu_option != "gres":
        options = options | {
            name: value
            for name, (value, rivals) in _WITH_EACH_GPU.items()
            if not rivals & options.keys() and name not in cluster.drop_options
        }
    # Slurm 22.05 ignores cpus-per-gpu in a job that counts its tasks and has a gres that is no GPU.
    gres = filter(None, str(options.get("gres", "")).split(","))
    if "cpus-per-gpu" in options and not all(map(names_gpus, gres)):
        cpus = int_option(options, "cpus-per-gpu") * gpu_total(options) // task_count(options)
        return effective(options | {"cpus-per-gpu": False, "cpus-per-task": str(max(1, cpus))})
    return options


def _trainer_tasks(given: Options, cluster: ClusterSettings, fixed_nodes: bool) -> Options:
    """The options to add to those given. False removes an option."""
    gpus = gpu_total(given)
    counts_tasks = bool(given.keys() & {"ntasks", "ntasks-per-node"} or gpus_per_task(given))
    # A local job holds no GPU that it doesn't use.
    if not gpus or (counts_tasks and cluster.executor == "local"):
        each = 0 if "ntasks" in given else int_option(given, "ntasks-per-node")
        return _tasks_per_node(given, each) if each else {}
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
    one = _with_gpu_type(given, 1)
    return {"ntasks": str(gpus), "ntasks-per-node": False, "gpus-per-task": one}


def _tasks_per_node(given: Options, tasks: int) -> Options:
    return {"nodes": given.get("nodes") or str(node_count(given)), "ntasks-per-node": str(tasks)}


def _with_gpu_type(given: Options, count: int) -> str:
    kind = str(given.get("gpus") or given.get("gpus-per-task")).rpartition(":")[0]
    return f"{kind}:{count}" if kind and "," not in kind else str(count)
