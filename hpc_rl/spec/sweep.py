"""One job file as several runs, one for each combination of the values that are swept."""

import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from hpc_rl.errors import BadInput
from hpc_rl.spec.checks import safe_name
from hpc_rl.spec.job import Job
from hpc_rl.spec.load import load_job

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
