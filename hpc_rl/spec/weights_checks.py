"""What the settings of holding and moving weights must satisfy beyond their types."""

from hpc_rl.spec.job import Job
from hpc_rl.spec.layers import Layer


def check_weights(job: Job, layer: Layer) -> None:
    if job.family == "control" and job.weights.via == "broadcast":
        raise layer.error(
            "weights.via",
            "A control job's replicas join no collective group. Use weights.via: disk.",
        )
