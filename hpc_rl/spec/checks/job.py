"""The checks of a whole job, and of its `cluster`, `data` and `eval` sections."""

import os
import re
import shutil
from pathlib import Path

from hpc_rl.errors import BadInput
from hpc_rl.spec.checks.rollout import check_rollout, check_servers
from hpc_rl.spec.checks.serve import check_serve, check_teacher
from hpc_rl.spec.checks.training import check_algorithm, check_weights
from hpc_rl.spec.checks.unused_keys import refuse_unused, unused_keys, unused_replica_keys
from hpc_rl.spec.imports import is_file
from hpc_rl.spec.job import Job
from hpc_rl.spec.parsing.layers import Layer
from hpc_rl.spec.parsing.sbatch import long_name
from hpc_rl.spec.parsing.scalars import glob_matches
from hpc_rl.spec.sections import control, rollout, trainer
from hpc_rl.spec.sections.backend import parse_backend
from hpc_rl.spec.sections.base import values_of_kind
from hpc_rl.spec.sections.cluster import ClusterSettings
from hpc_rl.spec.sections.data import DataSettings
from hpc_rl.spec.sections.sandbox import SandboxSettings

_LANGUAGE_KEYS = [
    *("model", "data", "eval.samples", "eval.sampling", "eval.pass_at", "eval.pass_reward"),
    *("trust_remote_code", "weights.bucket_size", "weights.timeout", "weights.probe_tolerance"),
    *("sandbox", "serve"),
    *(f"rollout.{key}" for key in rollout.LANGUAGE_ONLY),
    *(f"trainer.{key}" for key in trainer.LANGUAGE_ONLY),
]
# By a job's family, the other family's keys, which it refuses.
FOREIGN_KEYS = {"lm": control.CONTROL_ONLY, "control": _LANGUAGE_KEYS}

_TIME_LIMITS = [
    "rollout.timeout",
    "trainer.step_timeout",
    "cluster.silence_limit",
    "cluster.idle_limit",
    "weights.timeout",
    "sandbox.time",
]
# Paths that are made when they are needed, or may be inside a container.
_NEED_NOT_EXIST = re.compile(r"run_dir|cluster\.(runs|cache)|(rollout|serve\..*)\.python")
_NEEDS_CHAT = (
    "needs the chat template, and data.chat is false. Remove one, or put the text in data.template."
)
_SECRET = re.compile(r"(.*_)?(TOKEN|KEY|APIKEY|SECRET|PASSWORD)", re.IGNORECASE)


def checked_job(layer: Layer) -> Job:
    job = layer.to_job()
    _check_family(job, layer)
    check_algorithm(job, layer)
    _check_autoscale(job, layer)
    if job.trainer.steps and job.trainer.epochs:
        raise layer.error(
            "trainer.epochs",
            "trainer.steps and trainer.epochs are both set. Remove one, or set it to null.",
        )
    if not job.trainer.steps and not job.trainer.epochs:
        other = ", or trainer.epochs" if job.family == "lm" else ""
        raise layer.error("", f"trainer.steps is missing. Add it{other}.")
    _check_shared(job, layer)
    if job.family == "lm":
        check_teacher(job, layer)
        check_rollout(job, layer)
    _check_paths(job, layer)
    refuse_unused(job, layer, unused_keys)
    return job


def checked_untrained_job(layer: Layer) -> Job:
    """The job of a RolloutController, which needs no data, reward or number of steps."""
    job = (Layer({"data": {}}) | layer).to_job()
    if job.env or not job.model:
        raise layer.error("env", "Rollouts with no trainer need a language model. Name a model.")
    _check_shared(job, layer)
    check_servers(job, layer)
    _check_paths(job, layer)
    refuse_unused(job, layer, unused_replica_keys)
    return job


def safe_name(text: str) -> str:
    """The text, changed so that it can name a folder and be part of a Slurm job's name."""
    return re.sub(r"[^\w.+-]+", "-", text).lstrip(".-")[:80].rstrip("-") or "job"


def _check_shared(job: Job, layer: Layer) -> None:
    """The checks that apply with or without a trainer."""
    if job.name != safe_name(job.name):
        raise layer.invalid(
            "name", f'"{job.name}" must suit a folder and a Slurm job. Use {safe_name(job.name)}.'
        )
    if job.seed >= 2**32:
        raise layer.invalid("seed", f"must be under {2**32}.")
    for key in _TIME_LIMITS:
        if layer.get(key) == 0:
            raise layer.invalid(key, "must be above 0. For no limit, write one such as 365d.")
    _check_backend(job, layer)
    _check_cluster(job.cluster, layer)
    check_weights(job, layer)
    _check_sandbox(job.sandbox, layer)
    check_serve(job, layer)
    _check_evaluation(job, layer)
    if job.data:
        _check_data(job.data, layer)


def _check_family(job: Job, layer: Layer) -> None:
    if job.env and (job.model or job.data):
        raise layer.error("env", "a job has either model and data, or env, not both. Remove one.")
    has_tasks = job.data and (job.data.train or job.has_seeds_as_tasks)
    if not job.env and not (job.model and has_tasks):
        if job.rollout.env and job.model:
            raise layer.invalid("rollout.env", "needs rollout.workflow: env. Add that.")
        absent = "data.train" if job.model else "model"
        raise layer.error(
            "", f"{absent} is missing. Name a model and data.train, or for a control job env.id."
        )
    family = "a language job" if job.family == "lm" else "a control job"
    for key in FOREIGN_KEYS[job.family]:
        if key in layer.places and layer.get(key) is not None:
            raise layer.invalid(key, f"has no meaning in {family}. Remove it.")


def _check_backend(job: Job, layer: Layer) -> None:
    try:
        backend = parse_backend(job.rollout.backend)
    except BadInput as error:
        raise layer.invalid("rollout.backend", str(error)) from None
    if job.family == "control" and backend.engine != "torch":
        raise layer.invalid(
            "rollout.backend",
            f"{backend.engine} serves only language models. Use torch:d{backend.replicas}.",
        )


def _check_cluster(cluster: ClusterSettings, layer: Layer) -> None:
    for name, value in cluster.env.items():
        key = f"cluster.env.{name}"
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise layer.invalid(key, "is not a variable's name. Use letters, digits and _.")
        if value and _SECRET.fullmatch(name):
            raise layer.invalid(
                key,
                "looks like a secret, and its value would be stored with the run. "
                f"Export {name} in your shell, and leave its value empty here to pass it on.",
            )
    key = "cluster.drop_options"
    for written in cluster.drop_options:
        try:
            name = long_name(written, f"{written} in {key}")
        except BadInput as error:
            raise layer.error(key, str(error)) from None
        if name != written:
            raise layer.invalid(key, f"takes long names. Write {name} for {written}.")
    is_range = re.fullmatch(r"[0-9]{4,5}(-[0-9]{4,5})?", cluster.ports)
    if not (is_range and 1024 <= (ports := cluster.port_range).start < ports.stop <= 2**16):
        raise layer.invalid(
            "cluster.ports",
            f'is "{cluster.ports}", but must be a range within 1024-65535, such as 20000-31999.',
        )


def _check_sandbox(sandbox: SandboxSettings, layer: Layer) -> None:
    for name, least in {"memory": 32 * 2**20, "disk": 2**20, "output": 2**10}.items():
        if getattr(sandbox, name) < least:
            raise layer.invalid(f"sandbox.{name}", "is too small. Give a unit, as in 512M.")
    for name in ("image", "mounts") if sandbox.isolation == "none" else ():
        if getattr(sandbox, name):
            raise layer.invalid(f"sandbox.{name}", "does nothing without isolation. Remove it.")


def _check_paths(job: Job, layer: Layer) -> None:
    """Only keys that were typed are checked: what a stored job once named may be gone."""
    named = [*values_of_kind(job, "path"), *values_of_kind(job, "path_or_hub_name")]
    sources = [(key, text.rpartition(":")[0]) for key, text in values_of_kind(job, "import")]
    for key, path in named + [(key, source) for key, source in sources if is_file(source)]:
        must_exist = key in layer.places and not _NEED_NOT_EXIST.fullmatch(key)
        if must_exist and os.path.isabs(path) and not os.path.exists(path):
            raise layer.missing_path(key, path)
    python = None if job.cluster.container else job.rollout.python
    if python and "rollout.python" in layer.places and not shutil.which(python):
        if not os.path.exists(python):
            raise layer.missing_path("rollout.python", python)
        raise layer.invalid("rollout.python", f"{python} can't be run. Name a venv's bin/python.")
    run_dir = Path(job.run_dir)
    nearest = next(path for path in (run_dir, *run_dir.parents) if os.path.exists(path))
    if not nearest.is_dir():
        raise layer.invalid("run_dir", f"can't be {run_dir}: {nearest} is a file. Change it.")


def _check_data(data: DataSettings, layer: Layer) -> None:
    train, held_out = data.sets("train"), data.sets("eval")
    for part, sets in (("train", train), ("eval", held_out)):
        for name, each in sets.items():
            key = f"data.{part}.{name}".rstrip(".")
            if isinstance(getattr(data, part), dict) and not re.fullmatch(r"[\w-]+", name):
                raise layer.invalid(key, "is used in metric names. Use letters, digits, _ and -.")
            _check_data_paths(key, each.paths, layer)
            if each.weight and part == "eval":
                raise layer.invalid(key, "is always evaluated in full. Remove its weight.")
            if each.settings.system != data.system and not data.chat:
                raise layer.invalid(f"{key}.system", _NEEDS_CHAT)
    if len({each.weight is None for each in train.values()}) > 1:
        raise layer.error("data.train", "Give every set of data.train a weight, or none of them.")
    for name in ("system", "chat_template", "chat_template_kwargs", "last_assistant_message"):
        if getattr(data, name) not in (getattr(DataSettings(), name), "") and not data.chat:
            raise layer.invalid(f"data.{name}", _NEEDS_CHAT)


def _check_evaluation(job: Job, layer: Layer) -> None:
    settings = job.eval
    for key in ("eval.every", "eval.replicas"):
        if layer.get(key) and not job.is_evaluated:
            raise layer.invalid(key, "is set, but data.eval is not. Add that, or use 0.")
    if settings.replicas and settings.every == 0:
        raise layer.invalid("eval.replicas", "would be idle, as eval.every is 0. Set it to 0.")
    if settings.replicas and job.rollout.servers:
        raise layer.invalid("eval.replicas", "can't be used with rollout.servers. Remove it.")
    evaluates = job.is_evaluated and settings.every != 0
    if job.trainer.is_supervised and evaluates and not settings.replicas:
        raise layer.invalid("eval.replicas", "is 0, but with sft no other replica evaluates.")
    if (most := max(settings.pass_at, default=0)) > settings.samples:
        raise layer.error(
            "eval.pass_at",
            f"pass@{most} needs {most} rollouts of each prompt. Raise eval.samples to {most}.",
        )


def _check_data_paths(key: str, paths: list[str], layer: Layer) -> None:
    """Only keys that were typed are checked: what a stored job once named may be gone."""
    if not paths:
        raise layer.invalid(key, "is an empty list. Name a file.")
    if key not in layer.places:
        return
    seen: set[str] = set()
    for path in paths:
        matches = list(map(str, glob_matches(path))) if os.path.isabs(path) else [path]
        if not matches:
            raise layer.missing_path(key, path)
        if twice := seen.intersection(matches):
            raise layer.invalid(key, f"names {min(twice)} twice. Name each file once.")
        seen.update(matches)


def _check_autoscale(job: Job, layer: Layer) -> None:
    key, cluster = "rollout.autoscale", job.cluster
    if not (settings := job.rollout.autoscale):
        return
    if settings.min > settings.max:
        raise layer.invalid(key, f"has a min of {settings.min}, above its max. Lower it.")
    obstacles = {
        f"cluster.layout {cluster.layout}": cluster.layout != "array",
        "cluster.executor allocation": cluster.executor == "allocation",
        "cluster.jobs_may_submit false or a container": cluster.is_confined,
        "rollout.servers": job.rollout.servers,
        "trainer.algorithm sft": job.trainer.is_supervised,
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise layer.invalid(key, f"can't add replicas with {obstacle}. Remove one of them.")
