"""A served model as a job of its own, whose replicas take no tasks.

So it is placed, checked and started by the code that does so for a run's replicas.
"""

from msgspec.structs import replace

from hpc_rl.spec.job import EvalSettings, Job, WeightsSettings
from hpc_rl.spec.parsing.sbatch import GPU_OPTIONS, overridden_options
from hpc_rl.spec.sections.backend import parse_backend
from hpc_rl.spec.sections.data import DataSettings
from hpc_rl.spec.sections.rollout import RolloutSettings
from hpc_rl.spec.sections.trainer import TrainerSettings

_SIZE_OPTIONS = {"nodes", "nodelist", "ntasks", "ntasks-per-node", "gres", *GPU_OPTIONS}


def served_job(job: Job, name: str) -> Job:
    served, rollout = job.serve[name], job.rollout
    has_server = bool(parse_backend(served.backend).description.package)
    return replace(
        job,
        model=served.model,
        data=DataSettings(chat_template_kwargs=served.chat_template_kwargs),
        serve={},
        rollout=RolloutSettings(
            backend=served.backend,
            max_sequences=served.max_sequences,
            python=served.python or (rollout.python if has_server else None),
            server_args=served.server_args,
            sbatch=_inherited_options(job, name) | served.sbatch,
            timeout=rollout.timeout,
            restarts=rollout.restarts,
            restart_delay=rollout.restart_delay,
        ),
        trainer=TrainerSettings(precision=served.precision),
        weights=WeightsSettings(),
        eval=EvalSettings(),
        cluster=replace(job.cluster, layout="array", replicas_per_node=1),
    )


def in_served_terms(message: str, name: str) -> str:
    """A message about the keys of a `served_job`, with the keys that the user has written."""
    for key in ("backend", "max_sequences", "python", "server_args", "sbatch"):
        message = message.replace(f"rollout.{key}", f"serve.{name}.{key}")
    return message if f"serve.{name}." in message else f"serve.{name}: {message}"


def _inherited_options(job: Job, name: str) -> dict[str, str | bool]:
    """Unless it names a partition, it goes where the replicas go, in a job of its own size."""
    own, theirs = job.serve[name].sbatch, job.rollout.sbatch
    if "partition" in own:
        return {}
    replaced = overridden_options(theirs, own)
    return {
        option: value
        for option, value in theirs.items()
        if option not in replaced and (option not in _SIZE_OPTIONS or value in ("0", "none"))
    }
