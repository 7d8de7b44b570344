"""From a job file and overrides to a checked Job."""

import os
from collections.abc import Sequence
from pathlib import Path

from hpc_rl.errors import BadInput
from hpc_rl.spec.algorithm import preset, with_fixed_decay
from hpc_rl.spec.checks import checked_job, safe_name
from hpc_rl.spec.control import CONTROL_DEFAULTS
from hpc_rl.spec.job import Job
from hpc_rl.spec.layers import Layer
from hpc_rl.spec.site import site_beneath
from hpc_rl.spec.suggest import did_you_mean

SHIPPED_JOBS = Path(__file__).parent.parent / "jobs"


def load_job(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Job:
    """Each override is `dotted.key=value`. Raises BadInput, with the place and the mend."""
    return checked_job(job_layers(Path(path), overrides))


def job_layers(file: Path | None, overrides: Sequence[str]) -> Layer:
    """All of them, merged."""
    if file and (not os.path.exists(file) or os.path.isdir(file)):
        raise BadInput(_no_job_file(file))
    given = (Layer.from_file(file) if file else Layer({})) | Layer.from_overrides(overrides)
    given = site_beneath(given) | given
    layer = _defaults(file.stem if file else "job", given) | given
    return with_fixed_decay(with_eval_sampling(layer))


def with_eval_sampling(layer: Layer) -> Layer:
    """What `eval.sampling` leaves out is as in training."""
    if layer.get("eval.sampling") is None:
        return layer
    return Layer({"eval": {"sampling": layer.get("rollout.sampling") or {}}}) | layer


def _defaults(stem: str, given: Layer) -> Layer:
    name = given.get("name") or safe_name(stem)
    runs = Path(given.get("cluster.runs") or Path.cwd() / "runs")
    defaults = Layer({"name": name, "run_dir": str(runs / name)})
    if given.get("env") is None:
        return defaults | preset(given)
    # The default module is only for a job that names none.
    return defaults | Layer(CONTROL_DEFAULTS).without(["modules"] if given.get("modules") else [])


def _no_job_file(file: Path) -> str:
    if os.path.isdir(file):
        problem, folder = f"{file} is a folder, not a job file.", file
    else:
        problem, folder = f"There is no job file {file}.", file.parent
    neighbours = [str(other) for other in folder.glob("*.y*ml")] if os.path.isdir(folder) else []
    shipped = sorted(job.stem for job in SHIPPED_JOBS.glob("*.yaml"))
    starter = f"hpc-rl init {file.stem}" if file.stem in shipped else "hpc-rl init"
    return (
        f"{problem}{did_you_mean(str(file), neighbours)}\n"
        f"`{starter}` writes one to start from. The shipped jobs ({', '.join(shipped)}) "
        f"are in {SHIPPED_JOBS.resolve()}."
    )
