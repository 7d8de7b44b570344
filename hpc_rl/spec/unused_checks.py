"""Refusing a key that a person has set and that would do nothing."""

from collections.abc import Callable
from pathlib import Path

import msgspec

from hpc_rl.errors import BadInput
from hpc_rl.spec.algorithm import preset
from hpc_rl.spec.control import CONTROL_DEFAULTS
from hpc_rl.spec.document import COMMAND_LINE
from hpc_rl.spec.job import Job
from hpc_rl.spec.layers import Layer

# A run's own job.yaml, which spells out every default, is known by having all of these.
_SPELT_OUT = ("name", "run_dir", "seed", "callbacks", "wandb", "cluster.drop_options")


def refuse_unused(job: Job, layer: Layer, unused_in: Callable[[Job], dict[str, str]]) -> None:
    """Only an override or a key of the job file: not a site's, a preset's or a stored run's.

    A key of the file may be switched off from outside it, as `server_args` is by the override
    `rollout.backend=torch`. So it is refused only if the file by itself has no use for it either.
    """
    unused = {key: why for key, why in unused_in(job).items() if key in layer.places}
    for key, why in unused.items():
        # Its options have no places of their own, so a site's can't be told from an override's.
        is_mixed = key == "rollout.sbatch" and job.cluster.site
        if layer.places[key] == COMMAND_LINE and not is_mixed:
            raise layer.error(key, f"{key} {why}")
    if not (unused and "" in layer.places and Path(layer.places[""]).is_file()):
        return
    file = Layer.from_file(Path(layer.places[""]))
    beneath = _defaults_beneath(file, job)
    try:
        unused_in_file = unused_in((beneath | file).to_job())
    except BadInput:
        # The file makes sense only with the overrides or the site profile.
        unused_in_file = unused
    for key, why in unused.items():
        if key in unused_in_file and _is_set(key, file, beneath):
            raise file.error(key, f"{key} {why}")


def _defaults_beneath(file: Layer, job: Job) -> Layer:
    run_dir = str(Path(file.get("cluster.runs") or "", job.name))
    family = preset(file)
    if job.family == "control":
        family = Layer(CONTROL_DEFAULTS).without(["modules"] if file.get("modules") else [])
    return Layer({"name": job.name, "run_dir": run_dir}) | family


def _is_set(key: str, file: Layer, beneath: Layer) -> bool:
    if key not in file.places:
        return False
    if not all(each in file.places for each in _SPELT_OUT):
        return True
    return bool(file.get(key) != Layer(msgspec.to_builtins(beneath.to_job())).get(key))
