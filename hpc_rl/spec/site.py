"""The site profile that lies beneath a job."""

import os
from pathlib import Path

from hpc_rl.errors import BadInput
from hpc_rl.spec.checks.job import FOREIGN_KEYS
from hpc_rl.spec.parsing.layers import Layer
from hpc_rl.spec.parsing.sbatch import overridden_options

SITE_VARIABLE = "HPC_RL_SITE"
SYSTEM_SITE = "/etc/hpc-rl/site.yaml"


def default_site() -> str | None:
    """An empty variable means none, even where the system has one."""
    named = os.environ.get(SITE_VARIABLE)
    if named is None:
        return SYSTEM_SITE if os.path.isfile(SYSTEM_SITE) else None
    if named and not os.path.isfile(named):
        raise BadInput(f"{SITE_VARIABLE} names {named}, which is not a file. Mend it, or unset it.")
    return os.path.abspath(named) if named else None


def site_beneath(given: Layer) -> Layer:
    """Of the profile that the job names, which may be null, or else of the default."""
    path = given.get("cluster.site") if "cluster.site" in given.places else default_site()
    if not path:
        return Layer({})
    if not os.path.exists(path):
        raise given.missing_path("cluster.site", path)
    site = Layer.from_file(Path(path))
    if site.get("cluster.site"):
        raise site.error("cluster.site", "a site profile can't name another. Remove cluster.site.")
    # One profile serves jobs of both families.
    foreign = FOREIGN_KEYS["lm" if given.get("env") is None else "control"]
    return site.without([*foreign, *_overruled(site, given)]) | Layer({"cluster": {"site": path}})


def _overruled(site: Layer, given: Layer) -> list[str]:
    """What a job says for both roles wins even over what the profile says for one."""
    for_both = given.get("cluster.sbatch") or {}
    return [
        f"{key}.{name}"
        for key in ("cluster.sbatch", "trainer.sbatch", "rollout.sbatch")
        for name in overridden_options(site.get(key) or {}, for_both | (given.get(key) or {}))
    ]
