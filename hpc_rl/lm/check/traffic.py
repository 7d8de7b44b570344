"""An estimate of the load that publishing weights puts on the shared filesystem."""

from hpc_rl.cluster.resources import colocation_of, format_bytes, replica_nodes, rollout_nodes
from hpc_rl.spec.job import Job

# What a parallel filesystem delivers in a few seconds without its other users noticing.
_HARMLESS_BYTES = 50e9
# Above this, or in float32, most elements change in a step.
_SPARSE_LR = 1e-5


def estimate_traffic(job: Job, parameters: int) -> tuple[str, str]:
    """The estimate in words, and advice if another `weights.via` would cost much less."""
    precision = "float32" if job.trainer.precision == "float32" else "bfloat16"
    size, nodes = parameters * (4 if precision == "float32" else 2), rollout_nodes(job)
    # Otherwise a replica's copy is on the shared filesystem, and is written anew for each delta.
    has_own_disk = replica_nodes(job) == 1 and not job.rollout.servers
    is_sparse = has_own_disk and precision == "bfloat16" and job.trainer.lr <= _SPARSE_LR
    whole = f"The weights are {format_bytes(size)} in {precision}"
    reading = (
        f"{nodes} node(s) read {format_bytes(size * nodes)} from the shared filesystem each step"
    )
    if job.trainer.lora:
        return f"{whole}, but only the LoRA adapter is published.", ""
    if job.weights.via == "broadcast":
        return f"{whole}, and are broadcast to {nodes} node(s) each step.", ""
    if job.weights.via == "delta" and is_sparse:
        return f"{whole}. {nodes} node(s) read that once, and then only what changes.", ""
    advice = ""
    if size * nodes > _HARMLESS_BYTES:
        if is_sparse:
            advice = "Set weights.via: delta. At this learning rate a few percent of it changes."
        elif not colocation_of(job) and not job.rollout.servers:
            advice = "Set weights.via: broadcast, which spares the filesystem."
    return f"{whole}, so {reading}.", advice
