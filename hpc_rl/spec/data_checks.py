"""What the `data` and `eval` sections must satisfy beyond their types."""

import os
import re

from hpc_rl.spec.data import Data
from hpc_rl.spec.job import Job
from hpc_rl.spec.layers import Layer
from hpc_rl.spec.paths import matches_of


def check_data(data: Data, layer: Layer) -> None:
    train, held_out = data.sets("train"), data.sets("eval")
    for part, sets in (("train", train), ("eval", held_out)):
        for name, each in sets.items():
            key = f"data.{part}.{name}".rstrip(".")
            if isinstance(getattr(data, part), dict) and not re.fullmatch(r"[\w-]+", name):
                raise layer.error(key, f"{key} also names figures. Use letters, digits, _ and -.")
            _check_paths(key, each.paths, layer)
            if each.weight and part == "eval":
                raise layer.error(key, f"{key} is evaluated whole. Remove its weight.")
            if each.settings.system != data.system and not data.chat:
                raise _needs_chat(f"{key}.system", layer)
    if len({each.weight is None for each in train.values()}) > 1:
        raise layer.error("data.train", "Give every set of data.train a weight, or none of them.")
    for name in ("system", "chat_template", "chat_template_kwargs", "last_assistant_message"):
        if getattr(data, name) not in (getattr(Data(), name), "") and not data.chat:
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


def _check_paths(key: str, paths: list[str], layer: Layer) -> None:
    """Only of keys that were typed: what a stored job once named may be gone."""
    if not paths:
        raise layer.error(key, f"{key} is an empty list. Name a file.")
    if key not in layer.places:
        return
    seen: set[str] = set()
    for path in paths:
        matches = list(map(str, matches_of(path))) if os.path.isabs(path) else [path]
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
