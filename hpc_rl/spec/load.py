"""From a job file and overrides to a checked Job."""

import itertools
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from hpc_rl.errors import BadInput, did_you_mean
from hpc_rl.spec.checks.job import checked_job, safe_name
from hpc_rl.spec.defaults import preset, with_fixed_decay
from hpc_rl.spec.job import Job
from hpc_rl.spec.parsing.layers import Layer
from hpc_rl.spec.sections.control import CONTROL_DEFAULTS
from hpc_rl.spec.site import site_beneath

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


# MERGED: One job file as several runs, one for each combination of the values that are swept.

MOST_RUNS = 100

# A comma inside brackets, braces or quotes belongs to its value.
_TOKEN = re.compile(r""""[^"]*"|'[^']*'|.""", re.DOTALL)


def load_sweep(file: Path, overrides: Sequence[str], sweeps: Sequence[str]) -> list[Job]:
    """Each of `sweeps` is `dotted.key=value,value`. With none, it is the one job."""
    if not sweeps:
        return [load_job(file, overrides)]
    axes = [_axis(sweep) for sweep in sweeps]
    if len({key for key, _ in axes}) < len(axes):
        raise BadInput("--sweep names a key twice. Give all its values at once.")
    if (count := math.prod(len(values) for _, values in axes)) > MOST_RUNS:
        raise BadInput(f"--sweep would make {count} runs, and the limit is {MOST_RUNS}. Split it.")
    points = itertools.product(*([(key, value) for value in values] for key, values in axes))
    jobs = [_job_at(file, overrides, point) for point in points]
    if len({job.run_dir for job in jobs}) < len(jobs):
        raise BadInput(
            "--sweep would give two runs one folder: a value is repeated, or they differ only in "
            "what a name can't hold. Submit those one by one, each with its own name."
        )
    return jobs


def _axis(sweep: str) -> tuple[str, list[str]]:
    key, _, text = sweep.partition("=")
    values, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    values = [value.strip() for value in values]
    if not (key and all(values)):
        raise BadInput(f'--sweep "{sweep}" needs a key and values, as in trainer.lr=1e-6,3e-6.')
    return key.strip(), values


def _job_at(file: Path, overrides: Sequence[str], point: Sequence[tuple[str, str]]) -> Job:
    """Named after its values, as in gsm8k-lr-1e-6."""
    settings = [*overrides, *(f"{key}={value}" for key, value in point)]
    job = load_job(file, settings)
    words = (word for key, value in point for word in (key.rpartition(".")[2], Path(value).name))
    suffix = "-".join(safe_name(re.sub("^-", "minus", word)) for word in words)
    name = safe_name(f"{job.name}-{suffix}")
    return replace(job, name=name, run_dir=f"{job.run_dir}-{suffix}")
