"""The site profile: a file of a cluster's defaults, which is merged beneath a job."""

import os
from pathlib import Path

from hpc_rl.errors import BadInput
from hpc_rl.spec.checks.job import FOREIGN_KEYS
from hpc_rl.spec.parsing.layers import Layer
from hpc_rl.spec.parsing.sbatch import overridden_options

SITE_VARIABLE = "HPC_RL_SITE"
SYSTEM_SITE = "/etc/hpc-rl/site.yaml"


def default_site() -> str | None:
    """The profile of a job that names none. An empty HPC_RL_SITE turns off the system's too."""
    named = os.environ.get(SITE_VARIABLE)
    if named is None:
        return SYSTEM_SITE if os.path.isfile(SYSTEM_SITE) else None
    if named and not os.path.isfile(named):
        raise BadInput(f"{SITE_VARIABLE} names {named}, which is not a file. Fix it, or unset it.")
    return os.path.abspath(named) if named else None


def site_beneath(given: Layer) -> Layer:
    """The layer of the profile that the job names, which may be null, or else of the default."""
    path = given.get("cluster.site") if "cluster.site" in given.places else default_site()
    if not path:
        return Layer({})
    if not os.path.exists(path):
        raise given.missing_path("cluster.site", path)
    site = Layer.from_file(Path(path))
    if site.get("cluster.site"):
        raise site.error("cluster.site", "a site profile can't name another. Remove cluster.site.")
    # One profile serves jobs of both families.
    ignored = [*FOREIGN_KEYS[given.family], *_overridden_sbatch_keys(site, given)]
    return site.without(ignored) | Layer({"cluster": {"site": path}})


def _overridden_sbatch_keys(site: Layer, given: Layer) -> list[str]:
    """A job's options for both roles win even over the profile's options for one role."""
    for_both = given.get("cluster.sbatch") or {}
    return [
        f"{key}.{name}"
        for key in ("cluster.sbatch", "trainer.sbatch", "rollout.sbatch")
        for name in overridden_options(site.get(key) or {}, for_both | (given.get(key) or {}))
    ]
