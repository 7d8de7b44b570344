"""What the `serve` section and `trainer.teacher` must satisfy beyond their types."""

import re
import shutil

from hpc_rl.errors import BadInput, did_you_mean
from hpc_rl.spec.job import Job
from hpc_rl.spec.parsing.layers import Layer
from hpc_rl.spec.sections.backend import parse_backend
from hpc_rl.spec.sections.serve import ServeSettings
from hpc_rl.spec.served import in_served_terms, served_job


def check_serve(job: Job, layer: Layer) -> None:
    for name, served in job.serve.items():
        key = f"serve.{name}"
        if not re.fullmatch(r"[\w-]{1,24}", name, re.ASCII):
            raise layer.invalid(key, "also names a job. Use up to 24 letters, digits, _ and -.")
        try:
            engine = parse_backend(served.backend).description
        except BadInput as error:
            raise layer.invalid(f"{key}.backend", str(error)) from None
        if served.sbatch.get("nodes") not in (None, False, "1"):
            raise layer.invalid(
                f"{key}.sbatch",
                "asks for several nodes, but a served replica has one. Remove nodes. For more "
                f"replicas, raise the d of {key}.backend.",
            )
        for unused, why in engine.unused_keys(served_job(job, name).rollout):
            own, setting = unused.replace("rollout.", f"{key}."), unused.removeprefix("rollout.")
            if getattr(served, setting, None) != getattr(ServeSettings(model=""), setting, None):
                raise layer.error(own, in_served_terms(f"{unused} {why}", name))
        is_typed = f"{key}.python" in layer.places and not job.cluster.container
        if is_typed and served.python and not shutil.which(served.python):
            raise layer.invalid(f"{key}.python", f"{served.python} can't be run. Name a Python.")


def check_teacher(job: Job, layer: Layer) -> None:
    teacher = job.trainer.teacher
    if teacher and teacher not in job.serve:
        raise layer.invalid("trainer.teacher", unknown_name(teacher, job))


def unknown_name(name: str, job: Job) -> str:
    """The end of a sentence that begins with what asks for the name."""
    known = f"It has {', '.join(job.serve)}." if job.serve else "Add it, with its model."
    return (
        f'names "{name}", which is not under serve.{did_you_mean(name, job.serve) or f" {known}"}'
    )
