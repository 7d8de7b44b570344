"""Loading a job file with its overrides: as one checked Job, or as the jobs of a sweep."""

import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hpc_rl.errors import BadInput, did_you_mean
from hpc_rl.spec.checks.job import checked_job, safe_name
from hpc_rl.spec.defaults import family_defaults, with_derived_defaults
from hpc_rl.spec.job import Job
from hpc_rl.spec.parsing.layers import Layer
from hpc_rl.spec.site import site_beneath

SHIPPED_JOBS = Path(__file__).parent.parent / "jobs"
_MAX_SWEEP_RUNS = 100

# A comma inside brackets, braces or quotes belongs to its value.
_TOKEN = re.compile(r""""[^"]*"|'[^']*'|.""", re.DOTALL)


JobSource = str | os.PathLike[str] | Mapping[str, Any]


def load_job(path: JobSource, overrides: Sequence[str] = ()) -> Job:
    """Load and check a job file, or a mapping with the same keys. Raises BadInput.

    Each override is `dotted.key=value`.
    """
    return checked_job(job_layers(path, overrides))


def job_layers(source: JobSource, overrides: Sequence[str]) -> Layer:
    """The defaults, the site profile, the job and the overrides, merged but not yet checked."""
    if isinstance(source, Mapping):
        given, stem = Layer.from_mapping(source), "job"
    elif not os.path.exists(source) or os.path.isdir(source):
        raise BadInput(_no_job_file(Path(source)))
    else:
        given, stem = Layer.from_file(Path(source)), Path(source).stem
    given |= Layer.from_overrides(overrides)
    given = site_beneath(given) | given
    name = given.get("name") or safe_name(stem)
    runs = Path(given.get("cluster.runs") or Path.cwd() / "runs")
    defaults = Layer({"name": name, "run_dir": str(runs / name)})
    return with_derived_defaults(defaults | family_defaults(given.family, given) | given)


def load_sweep(file: Path, overrides: Sequence[str], sweeps: Sequence[str]) -> list[Job]:
    """One job for each combination of values. Each of `sweeps` is `dotted.key=value,value`."""
    if not sweeps:
        return [load_job(file, overrides)]
    axes = [_sweep_axis(sweep) for sweep in sweeps]
    if len({key for key, _ in axes}) < len(axes):
        raise BadInput("--sweep names a key twice. Give all its values at once.")
    if (count := math.prod(len(values) for _, values in axes)) > _MAX_SWEEP_RUNS:
        raise BadInput(
            f"--sweep would make {count} runs; the limit is {_MAX_SWEEP_RUNS}. Split it."
        )
    points = itertools.product(*([(key, value) for value in values] for key, values in axes))
    jobs = [_sweep_job(file, overrides, point) for point in points]
    if len({job.run_dir for job in jobs}) < len(jobs):
        raise BadInput(
            "--sweep would give two runs one folder: a value is repeated, or two differ only in "
            "characters that a name can't have. Submit those one by one, each with its own name."
        )
    return jobs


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


def _sweep_axis(sweep: str) -> tuple[str, list[str]]:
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


def _sweep_job(file: Path, overrides: Sequence[str], point: Sequence[tuple[str, str]]) -> Job:
    """The job for one combination, named after its values, as in gsm8k-lr-1e-6."""
    settings = [*overrides, *(f"{key}={value}" for key, value in point)]
    job = load_job(file, settings)
    words = (word for key, value in point for word in (key.rpartition(".")[2], Path(value).name))
    suffix = "-".join(safe_name(re.sub("^-", "minus", word)) for word in words)
    name = safe_name(f"{job.name}-{suffix}")
    return replace(job, name=name, run_dir=f"{job.run_dir}-{suffix}")
