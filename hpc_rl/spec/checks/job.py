"""What a job must satisfy beyond the types of its keys."""

import os
import re
import shutil
from pathlib import Path

from hpc_rl.errors import BadInput
from hpc_rl.spec import job as weights
from hpc_rl.spec.checks.rollout import check_rollout, check_servers
from hpc_rl.spec.checks.training import check_weights
from hpc_rl.spec.checks.unused_keys import refuse_unused, unused_keys, unused_replica_keys
from hpc_rl.spec.defaults import check_algorithm
from hpc_rl.spec.imports import is_file
from hpc_rl.spec.job import Job
from hpc_rl.spec.parsing.layers import Layer
from hpc_rl.spec.parsing.paths import glob_matches
from hpc_rl.spec.parsing.sbatch import long_name
from hpc_rl.spec.sections import control, rollout, trainer
from hpc_rl.spec.sections.backend import parse_backend
from hpc_rl.spec.sections.base import values_of_kind
from hpc_rl.spec.sections.data import DataSettings

_LANGUAGE_KEYS = [
    *("model", "data", "eval.samples", "eval.sampling", "eval.pass_at", "eval.pass_reward"),
    "trust_remote_code",
    *(f"rollout.{key}" for key in rollout.LANGUAGE_ONLY),
    *(f"trainer.{key}" for key in trainer.LANGUAGE_ONLY),
    *(f"weights.{key}" for key in weights.LANGUAGE_ONLY),
]
# By family, the keys that nothing would read.
FOREIGN_KEYS = {"lm": control.CONTROL_ONLY, "control": _LANGUAGE_KEYS}

_FAMILY_NAMES = {"lm": "a language job", "control": "a control job"}
_TIME_LIMITS = [
    "rollout.timeout",
    "trainer.step_timeout",
    "cluster.silence_limit",
    "cluster.idle_limit",
    "weights.timeout",
]
# Paths that are made when they are needed, or may be inside a container.
_MADE_OR_ELSEWHERE = ("run_dir", "cluster.runs", "cluster.cache", "rollout.python")
_SECRET = re.compile(r"(.*_)?(TOKEN|KEY|APIKEY|SECRET|PASSWORD)", re.IGNORECASE)


def checked_job(layer: Layer) -> Job:
    job = layer.to_job()
    _check_family(job, layer)
    check_algorithm(job, layer)
    _check_length(job, layer)
    _check_anywhere(job, layer)
    if job.family == "lm":
        check_rollout(job, layer)
    _check_paths(job, layer)
    refuse_unused(job, layer, unused_keys)
    return job


def checked_untrained_job(layer: Layer) -> Job:
    """For rollouts with no trainer, which need no data, reward or number of steps."""
    job = (Layer({"data": {}}) | layer).to_job()
    if job.env or not job.model:
        raise layer.error("env", "Rollouts with no trainer need a language model. Name a model.")
    _check_anywhere(job, layer)
    check_servers(job, layer)
    _check_paths(job, layer)
    refuse_unused(job, layer, unused_replica_keys)
    return job


def safe_name(text: str) -> str:
    """Fit to be a folder's name and part of a Slurm job's."""
    return re.sub(r"[^\w.+-]+", "-", text).lstrip(".-")[:80].rstrip("-") or "job"


def _check_anywhere(job: Job, layer: Layer) -> None:
    _check_identity(job, layer)
    _check_time_limits(layer)
    _check_backend(job, layer)
    _check_environment(job, layer)
    _check_dropped_options(job, layer)
    _check_ports(job, layer)
    check_weights(job, layer)
    check_evaluation(job, layer)
    if job.data:
        check_data(job.data, layer)


def _check_family(job: Job, layer: Layer) -> None:
    if job.env and (job.model or job.data):
        raise layer.error("env", "a job names either model and data, or env. Remove one.")
    if not job.env and not (job.model and job.data and job.data.train):
        absent = "data.train" if job.model else "model"
        raise layer.error(
            "", f"{absent} is missing. Name a model and data.train, or for a control job env.id."
        )
    family = _FAMILY_NAMES[job.family]
    for key in FOREIGN_KEYS[job.family]:
        if key in layer.places and layer.get(key) is not None:
            raise layer.error(key, f"{key} has no meaning in {family}. Remove it.")


def _check_identity(job: Job, layer: Layer) -> None:
    if job.name != safe_name(job.name):
        raise layer.error(
            "name",
            f'name "{job.name}" is also a folder and a Slurm job. Use {safe_name(job.name)}.',
        )
    if job.seed >= 2**32:
        raise layer.error("seed", f"seed must be under {2**32}.")


def _check_length(job: Job, layer: Layer) -> None:
    if job.trainer.steps and job.trainer.epochs:
        raise layer.error(
            "trainer.epochs",
            "trainer.steps and trainer.epochs are both set. Remove one, or set it to null.",
        )
    if not job.trainer.steps and not job.trainer.epochs:
        other = ", or trainer.epochs" if job.family == "lm" else ""
        raise layer.error("", f"trainer.steps is missing. Add it{other}.")


def _check_time_limits(layer: Layer) -> None:
    for key in _TIME_LIMITS:
        if layer.get(key) == 0:
            raise layer.error(key, f"{key} must be above 0. For no limit, write one such as 365d.")


def _check_backend(job: Job, layer: Layer) -> None:
    try:
        backend = parse_backend(job.rollout.backend)
    except BadInput as error:
        raise layer.error("rollout.backend", f"rollout.backend {error}") from None
    if job.family == "control" and backend.engine != "torch":
        raise layer.error(
            "rollout.backend",
            f"rollout.backend {backend.engine} serves only language models. "
            f"Use torch:d{backend.replicas}.",
        )


def _check_environment(job: Job, layer: Layer) -> None:
    for name, value in job.cluster.env.items():
        key = f"cluster.env.{name}"
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise layer.error(key, f"{key} is not a variable's name. Use letters, digits and _.")
        if value and _SECRET.fullmatch(name):
            raise layer.error(
                key,
                f"{key} looks like a secret, and its value would be stored with the run. "
                f"Export {name} in your shell, and leave its value empty here to pass it on.",
            )


def _check_dropped_options(job: Job, layer: Layer) -> None:
    key = "cluster.drop_options"
    for written in job.cluster.drop_options:
        try:
            name = long_name(written, f"{written} in {key}")
        except BadInput as error:
            raise layer.error(key, str(error)) from None
        if name != written:
            raise layer.error(key, f"{key} takes long names. Write {name} for {written}.")


def _check_ports(job: Job, layer: Layer) -> None:
    is_range = re.fullmatch(r"[0-9]{4,5}(-[0-9]{4,5})?", job.cluster.ports)
    if not (is_range and 1024 <= (ports := job.cluster.port_range).start < ports.stop <= 2**16):
        raise layer.error(
            "cluster.ports",
            f'cluster.ports is "{job.cluster.ports}", but must be a range within 1024-65535, '
            "such as 20000-31999.",
        )


def _check_paths(job: Job, layer: Layer) -> None:
    """Only of keys that were typed: what a stored job once named may be gone."""
    named = [*values_of_kind(job, "path"), *values_of_kind(job, "path_or_hub_name")]
    sources = [(key, text.rpartition(":")[0]) for key, text in values_of_kind(job, "import")]
    for key, path in named + [(key, source) for key, source in sources if is_file(source)]:
        must_exist = key in layer.places and key not in _MADE_OR_ELSEWHERE and os.path.isabs(path)
        if must_exist and not os.path.exists(path):
            raise layer.missing_path(key, path)
    python = None if job.cluster.container else job.rollout.python
    if python and "rollout.python" in layer.places and not shutil.which(python):
        if not os.path.exists(python):
            raise layer.missing_path("rollout.python", python)
        raise layer.error(
            "rollout.python", f"rollout.python {python} can't be run. Name a venv's bin/python."
        )
    run_dir = Path(job.run_dir)
    nearest = next(path for path in (run_dir, *run_dir.parents) if os.path.exists(path))
    if not nearest.is_dir():
        raise layer.error("run_dir", f"run_dir can't be {run_dir}: {nearest} is a file. Change it.")


# MERGED: What the `data` and `eval` sections must satisfy beyond their types.


def check_data(data: DataSettings, layer: Layer) -> None:
    train, held_out = data.sets("train"), data.sets("eval")
    for part, sets in (("train", train), ("eval", held_out)):
        for name, each in sets.items():
            key = f"data.{part}.{name}".rstrip(".")
            if isinstance(getattr(data, part), dict) and not re.fullmatch(r"[\w-]+", name):
                raise layer.error(key, f"{key} also names figures. Use letters, digits, _ and -.")
            _check_data_paths(key, each.paths, layer)
            if each.weight and part == "eval":
                raise layer.error(key, f"{key} is evaluated whole. Remove its weight.")
            if each.settings.system != data.system and not data.chat:
                raise _needs_chat(f"{key}.system", layer)
    if len({each.weight is None for each in train.values()}) > 1:
        raise layer.error("data.train", "Give every set of data.train a weight, or none of them.")
    for name in ("system", "chat_template", "chat_template_kwargs", "last_assistant_message"):
        if getattr(data, name) not in (getattr(DataSettings(), name), "") and not data.chat:
            raise _needs_chat(f"data.{name}", layer)


def check_evaluation(job: Job, layer: Layer) -> None:
    settings = job.eval
    for key in ("eval.every", "eval.replicas"):
        if layer.get(key) and job.data and not job.data.eval:
            raise layer.error(key, f"{key} is set, but not data.eval. Add it, or use 0.")
    if settings.replicas and settings.every == 0:
        raise layer.error("eval.replicas", "eval.every is 0, so eval.replicas would idle. Use 0.")
    if settings.replicas and job.rollout.servers:
        raise layer.error("eval.replicas", "rollout.servers also evaluate. Remove eval.replicas.")
    if (most := max(settings.pass_at, default=0)) > settings.samples:
        raise layer.error(
            "eval.pass_at",
            f"pass@{most} needs {most} rollouts of each prompt. Raise eval.samples to {most}.",
        )


def _check_data_paths(key: str, paths: list[str], layer: Layer) -> None:
    """Only of keys that were typed: what a stored job once named may be gone."""
    if not paths:
        raise layer.error(key, f"{key} is an empty list. Name a file.")
    if key not in layer.places:
        return
    seen: set[str] = set()
    for path in paths:
        matches = list(map(str, glob_matches(path))) if os.path.isabs(path) else [path]
        if not matches:
            raise layer.missing_path(key, path)
        if twice := seen.intersection(matches):
            raise layer.error(key, f"{key} names {min(twice)} twice. Name each file once.")
        seen.update(matches)


def _needs_chat(key: str, layer: Layer) -> Exception:
    return layer.error(
        key,
        f"{key} needs the chat template, and data.chat is false. "
        "Remove one, or put the text in data.template.",
    )
