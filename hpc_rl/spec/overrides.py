"""Working with a loaded job: overriding its keys, writing it out, and comparing it with another."""

from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from hpc_rl.spec.checks.job import FOREIGN_KEYS, checked_job
from hpc_rl.spec.checks.unused_keys import unused_keys
from hpc_rl.spec.defaults import family_defaults, with_derived_defaults
from hpc_rl.spec.job import Job
from hpc_rl.spec.parsing import scalars
from hpc_rl.spec.parsing.layers import Layer
from hpc_rl.spec.sections.base import dotted

_ABSENT = object()
# The keys that can't be overridden in a loaded job, each with the rest of its error's sentence.
_FIXED_KEYS = {
    "cluster.site": "was merged into the job when the run began. "
    "Override the profile's keys themselves, as in cluster.sbatch.partition=gpu.",
    "run_dir": "can't change a run's folder. Move the folder, and resume it there.",
}


def override(job: Job, overrides: Sequence[str]) -> Job:
    """Apply `key=value` overrides and check the result. Only overridden paths need to exist."""
    changes = Layer.from_overrides(overrides)
    stored = Layer.from_job(job)
    for key, reason in _FIXED_KEYS.items():
        if changes.get(key) not in (None, stored.get(key)):
            raise changes.invalid(key, reason)
    if job.family == "lm" and changes.get("trainer.algorithm"):
        stored |= _other_preset(stored, changes)
    return checked_job(with_derived_defaults(stored | changes))


def _other_preset(stored: Layer, changes: Layer) -> Layer:
    """The new algorithm's defaults, for the keys that still have the old algorithm's."""
    plain = Layer.from_job(Job(name="", run_dir=""))
    old, new = (plain | family_defaults("lm", each) for each in (stored, stored | changes))
    values: dict[str, Any] = {}
    for key in _differing(old.values, new.values, ""):
        if stored.get(key) == old.get(key):
            section, name = key.split(".")
            values.setdefault(section, {})[name] = new.get(key)
    return Layer(values)


def dump_job(job: Job) -> str:
    """A job file that loads as the same job from any folder. Only unused keys are left out."""
    values = Layer.from_job(job).without([*FOREIGN_KEYS[job.family], *unused_keys(job)]).values
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


def differences(old: Job, new: Job) -> list[str]:
    """The dotted keys whose values differ."""
    return list(_differing(Layer.from_job(old).values, Layer.from_job(new).values, ""))


def _differing(old: Any, new: Any, key: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _differing(old.get(name, _ABSENT), new.get(name, _ABSENT), dotted(key, name))
    elif old != new:
        yield key


class _Dumper(yaml.SafeDumper):
    """Quotes text that YAML 1.2 would read as a number, such as 1e-6; PyYAML knows only 1.1."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        needs_quotes = scalars.looks_like_number(text) or "\x85" in text
        return self.represent_scalar("tag:yaml.org,2002:str", text, '"' if needs_quotes else None)


_Dumper.add_representer(str, _Dumper.represent_text)
