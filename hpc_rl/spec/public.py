"""Removing from a job the settings that may hold a secret, so that other users can see the rest.

Any text or mapping whose meaning hpc-rl doesn't know is "free-form", and private. So a new text
setting is private until it is listed here. Paths, names of code, numbers and choices are public.
"""

from functools import cache
from typing import Any, TypeVar

from msgspec import inspect
from msgspec.structs import replace

from hpc_rl.spec.job import Job, WandbSettings, WeightsSettings
from hpc_rl.spec.sections.base import Section, kind_of
from hpc_rl.spec.sections.cluster import ClusterSettings
from hpc_rl.spec.sections.control import WarmStartSettings
from hpc_rl.spec.sections.data import DataSettings, SourceSettings
from hpc_rl.spec.sections.rollout import RolloutSettings, Sampling
from hpc_rl.spec.sections.serve import ServeSettings
from hpc_rl.spec.sections.trainer import LoraSettings, TrainerSettings

Value = TypeVar("Value")

# These include the prompt's own text, which shows in every rollout anyway.
_DATA_KEYS = {"config", "prompt_key", "answer_key", "system", "template"}
_PUBLIC_TEXT: dict[type, set[str]] = {
    Job: {"name"},
    DataSettings: {*_DATA_KEYS, "train_split", "eval_split"},
    SourceSettings: {*_DATA_KEYS, "split"},
    WarmStartSettings: {"modules"},
    RolloutSettings: {"backend"},
    ServeSettings: {"backend"},
    TrainerSettings: {"teacher"},
    Sampling: {"stop"},
    LoraSettings: {"targets"},
    WeightsSettings: {"scratch"},
    WandbSettings: {"project", "entity"},
    ClusterSettings: {"drop_options", "gpu_type", "interface", "ports"},
}
# They say what a job holds and where, which monitoring needs and squeue shows anyway.
_PUBLIC_OPTIONS = {
    *("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "exclusive", "nodelist", "exclude"),
    *("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket", "gres", "sockets-per-node"),
    *("cpus-per-task", "cpus-per-gpu", "mem", "mem-per-cpu", "mem-per-gpu", "time"),
    *("clusters", "partition", "qos", "account", "job-name"),
}


def without_private_settings(value: Value) -> Value:
    """A job, or any part of one, with each free-form setting emptied."""
    match value:
        case Section():
            fields = _fields(type(value))
            return replace(value, **{f.name: _public(value, f) for f in fields})
        case dict():
            return {name: without_private_settings(each) for name, each in value.items()}  # type: ignore[return-value]
        case list():
            return [without_private_settings(each) for each in value]  # type: ignore[return-value]
    return value


@cache
def _fields(section: type[Section]) -> tuple[inspect.Field, ...]:
    shape = inspect.type_info(section)
    assert isinstance(shape, inspect.StructType)
    return shape.fields


def _public(section: Section, field: inspect.Field) -> Any:
    value = getattr(section, field.name)
    if kind_of(field.type) == "sbatch":
        return {name: each for name, each in value.items() if name in _PUBLIC_OPTIONS}
    if field.name in _PUBLIC_TEXT.get(type(section), ()) or not _is_free_form(field.type):
        return without_private_settings(value)
    is_default = value is None or value == field.default
    return value if is_default else type(value)() if isinstance(value, dict | list) else "private"


def _is_free_form(shape: inspect.Type) -> bool:
    match shape:
        case inspect.Metadata():
            return not kind_of(shape) and _is_free_form(shape.type)
        case inspect.UnionType(types=options):
            return any(map(_is_free_form, options))
        case inspect.DictType(value_type=inner) | inspect.CollectionType(item_type=inner):
            return _is_free_form(inner)
    return isinstance(shape, inspect.StrType | inspect.AnyType)
