"""A served model as a job of its own, whose replicas take no tasks.

So it is placed, checked and started by the code that does so for a run's replicas.
"""

import re

from msgspec.structs import replace

from hpc_rl.spec.job import EvalSettings, Job, WeightsSettings
from hpc_rl.spec.parsing.sbatch import GPU_OPTIONS, gres_entries, overridden_options
from hpc_rl.spec.sections.backend import parse_backend
from hpc_rl.spec.sections.data import DataSettings
from hpc_rl.spec.sections.rollout import RolloutSettings
from hpc_rl.spec.sections.trainer import TrainerSettings

_SIZE_OPTIONS = {"nodes", "nodelist", "ntasks", "ntasks-per-node", "gres", *GPU_OPTIONS}
_SIZE_OPTIONS |= {"mem", "cpus-per-task"}
_IN_ANY_PARTITION = ("account", "time", "exclude")
_TYPED_GPUS = re.compile(r"(?:gpu:)?(?!gpu:)([^:,]+):\d+")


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
    message = message.replace(
        "set cluster.replicas_per_node: fill", "raise the t of rollout.backend"
    )
    for key in ("backend", "max_sequences", "python", "server_args", "sbatch"):
        message = message.replace(f"rollout.{key}", f"serve.{name}.{key}")
    return message if f"serve.{name}." in message else f"serve.{name}: {message}"


def _inherited_options(job: Job, name: str) -> dict[str, str | bool]:
    """Unless it names a partition, it goes where the replicas go, in a job of its own size."""
    own, theirs = job.serve[name].sbatch, job.rollout.sbatch
    if "partition" in own:
        return {option: theirs[option] for option in _IN_ANY_PARTITION if option in theirs}
    gpus = parse_backend(job.serve[name].backend).tp
    is_alone = job.cluster.replicas_per_node == 1 and theirs.get("nodes") in (None, False, "1")
    if not (is_alone and gpus == parse_backend(job.rollout.backend).tp):
        asked = [*gres_entries(theirs.get("gres"), "gpu"), *map(theirs.get, GPU_OPTIONS)]
        kinds = [found[1] for each in asked if (found := _TYPED_GPUS.fullmatch(str(each)))]
        theirs = {k: v for k, v in theirs.items() if k not in _SIZE_OPTIONS or v == "0"}
        theirs |= {"gpus-per-node": f"{kinds[0]}:{gpus}"} if kinds else {}
    replaced = overridden_options(theirs, own)
    return {option: value for option, value in theirs.items() if option not in replaced}
