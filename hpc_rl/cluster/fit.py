"""Checks, before anything is submitted, that the ranks and replicas fit the job's resources."""

from hpc_rl.cluster import resources
from hpc_rl.cluster.slurm import options
from hpc_rl.cluster.slurm.allocation import check_allocation
from hpc_rl.errors import BadInput
from hpc_rl.rundir.state import TRAINER, SubmitOrigin
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.backend import parse_backend, with_replicas
from hpc_rl.spec.sections.trainer import check_parallel_ranks
from hpc_rl.spec.served import in_served_terms, served_job


def check_fit(job: Job, origin: SubmitOrigin) -> None:
    if autoscale := job.rollout.autoscale:
        job = with_replicas(job, max(autoscale.max, parse_backend(job.rollout.backend).replicas))
    _check_ranks(job)
    check_parallel_ranks(job.trainer, resources.trainer_ranks(job))
    if colocation := resources.colocation_of(job):
        _check_colocated(job, colocation)
    elif resources.replica_count(job):
        _check_nodes(job)
    for name in job.serve:
        try:
            _check_nodes(served_job(job, name))
            _check_ports(served_job(job, name))
        except BadInput as error:
            raise BadInput(in_served_terms(str(error), name)) from None
    if job.cluster.executor == "local":
        for slot in [TRAINER, *resources.rollout_slots(job)[-1:], *resources.served_slots(job)]:
            resources.local_share(job, slot, origin)
        _check_served_memory(job, origin)
    elif job.cluster.executor == "allocation":
        check_allocation(job, origin)
    if job.cluster.executor != "local":
        options.check_one_cluster(job, origin)
        _check_folders(job, origin)
    if resources.layout_of(job) == "het":
        options.check_het_memory(
            resources.options_for(job, "trainer"), resources.options_for(job, "rollout")
        )
    _check_ports(job)
    if job.needs_gpus and job.weights.via == "broadcast" and resources.shares_gpus(job, origin):
        raise BadInput(
            "weights.via is broadcast, but this job puts a replica on the same GPU as a trainer "
            "rank or another replica, and NCCL can't join two processes on one GPU. "
            "Set weights.via to delta or disk."
        )


def _check_ranks(job: Job) -> None:
    ranks = resources.trainer_ranks(job)
    gpus = options.gpu_total(resources.options_for(job, "trainer"))
    if gpus and gpus != ranks and job.cluster.executor != "local":
        raise BadInput(
            f"The trainer has one rank a GPU, but its sbatch options ask for {ranks} task(s), and "
            f"for {gpus} GPU(s) if Slurm puts them on the fewest nodes. Give trainer.sbatch "
            "nodes and gpus-per-node, and leave the number of tasks out."
        )


def _check_nodes(job: Job) -> None:
    options.check_replica_tasks(job)
    backend = f'rollout.backend "{job.rollout.backend}"'
    tp, nodes = parse_backend(job.rollout.backend).tp, options.given_replica_nodes(job)
    if tp % nodes:
        raise BadInput(
            f"{backend} gives a replica {tp} GPU(s), which can't be spread evenly over the {nodes} "
            f"nodes of rollout.sbatch.nodes. That counts the nodes of one replica: remove it, or "
            f"give rollout.backend a t that {nodes} divides."
        )
    if nodes > 1 and job.rollout.servers:
        raise BadInput("rollout.servers run elsewhere, so remove rollout.sbatch.nodes.")
    if job.cluster.executor == "local":
        return
    asked, needed = options.gpus_asked(job, nodes), resources.gpus_needed(job)
    serves_a_model = job.needs_gpus and not job.rollout.servers
    if serves_a_model and asked > needed and (nodes > 1 or job.cluster.replicas_per_node != "fill"):
        use = (
            "raise the t of rollout.backend" if nodes > 1 else "set cluster.replicas_per_node: fill"
        )
        raise BadInput(
            f"The replicas' sbatch options ask for {asked} GPUs a node, but {backend} would use "
            f"{needed} of them. Ask for {needed} in rollout.sbatch, or {use}."
        )
    if not 0 < asked < needed:
        return
    if (packed := resources.replicas_per_node(job)) > 1:
        raise BadInput(
            f"cluster.replicas_per_node is {packed}, so {backend} needs {needed} GPUs a node, but "
            f"its sbatch options ask for {asked}. Ask for {needed}, or set it to fill."
        )
    enough = next(count for count in range(-(-tp // asked), tp + 1) if tp % count == 0)
    raise BadInput(
        f"{backend} needs {tp} GPUs a replica, but its sbatch options ask for {nodes} node(s) of "
        f"{asked}. Ask for {needed} a node, or set rollout.sbatch.nodes: {enough}."
    )


def _check_colocated(job: Job, colocation: resources.Colocation) -> None:
    replicas, tp, ranks, per_node = colocation
    subject = f'cluster.layout is colocated, and rollout.backend "{job.rollout.backend}"'
    if replicas * tp > ranks:
        raise BadInput(
            f"{subject} needs the GPUs of {replicas * tp} trainer ranks for {replicas} replica(s), "
            f"but trainer.sbatch gives {ranks}. Lower its d or t, or ask for more ranks."
        )
    is_split = per_node % tp and replicas * tp > per_node
    if options.given_replica_nodes(job) > 1 or is_split:
        raise BadInput(
            f"{subject} would spread a replica over nodes, which have {per_node} rank(s) each. "
            f"Use a t that divides {per_node} and no rollout.sbatch.nodes, or another layout."
        )
    if tp > 1 and options.binds_trainer_gpus(job):
        raise BadInput(
            f"{subject} needs one rank to see {tp} GPUs, but trainer.sbatch binds each to its own. "
            "Use gpus-per-node, with no gpu-bind."
        )
    if job.rollout.servers:
        raise BadInput("rollout.servers run elsewhere, so cluster.layout can't be colocated.")


def _check_served_memory(job: Job, origin: SubmitOrigin) -> None:
    for slot in resources.served_slots(job):
        rollout = resources.job_of(job, slot.role).rollout
        option = parse_backend(rollout.backend).description.memory_option
        is_unlimited = option and option not in rollout.server_options
        own = resources.local_share(job, slot, origin).gpus
        if is_unlimited and len(resources.unshared_gpus(job, slot, origin)) < len(own):
            raise BadInput(
                f"This machine has no GPU left for {slot}, whose server would take most of one "
                f"that is in use. Set {slot.role}.server_args.{option}, or use the torch engine."
            )


def _check_folders(job: Job, origin: SubmitOrigin) -> None:
    if "\\" in job.run_dir or "\n" in job.run_dir:
        raise BadInput(
            f"run_dir {job.run_dir!r} has a backslash or a line break, so Slurm could write no log "
            "there. Give another run_dir."
        )
    for folder in (job.run_dir, origin.workdir) if job.cluster.container else ():
        if "," in folder or ":" in folder:
            raise BadInput(
                f"{folder} has a comma or a colon, so no container can mount it. Use another."
            )


def _check_ports(job: Job) -> None:
    engine, ports = parse_backend(job.rollout.backend).description, job.cluster.port_range
    if not engine.ports or job.rollout.servers:
        return
    servers = resources.replica_count(job)
    if colocation := resources.colocation_of(job):
        servers = colocation.replicas_per_node
    elif job.cluster.executor != "local":
        servers = min(servers, resources.replicas_per_node(job))
    if len(ports) < (needed := servers * engine.ports):
        raise BadInput(
            f"cluster.ports holds {len(ports)} port(s), but {needed} are needed: {engine.ports} "
            f"for each of the {servers} {engine.title} server(s) on a node. Widen it."
        )
