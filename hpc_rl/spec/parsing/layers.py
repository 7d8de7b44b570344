"""The layers that are merged into a job: defaults, a site profile, the file, and each override."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from hpc_rl.errors import BadInput, did_you_mean
from hpc_rl.spec.job import Job
from hpc_rl.spec.parsing.document import nested, read_document, read_mapping, read_override
from hpc_rl.spec.parsing.reader import SettingsReader
from hpc_rl.spec.sections.base import dotted


@dataclass(frozen=True)
class Layer:
    """Some of a job's settings as plain values, with the place where each was typed."""

    values: dict[str, Any]
    # Where each dotted key was typed. The empty key is the whole job.
    places: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_file(cls, path: Path) -> "Layer":
        reader = SettingsReader(path.absolute().parent)
        return cls(reader.read(read_document(path)), reader.places | {"": str(path)})

    @classmethod
    def from_mapping(cls, mapping: Mapping[str, Any]) -> "Layer":
        """As in an override, paths start at the working directory, and keys may be dotted."""
        document, layer = read_mapping(mapping), cls({})
        assert isinstance(document.content, dict)
        for key, node in document.content.items():
            reader = SettingsReader(Path.cwd())
            layer |= cls(reader.read(nested(key.split("."), node)), reader.places)
        return layer

    @classmethod
    def from_overrides(cls, overrides: Sequence[str]) -> "Layer":
        layer = cls({})
        for override in overrides:
            reader = SettingsReader(Path.cwd())
            layer |= cls(reader.read(read_override(override)), reader.places)
        return layer.without([""])

    @classmethod
    def from_job(cls, job: Job) -> "Layer":
        """Every setting of a loaded job. No key has a place."""
        return cls(msgspec.json.decode(msgspec.json.encode(job)))

    def __or__(self, above: "Layer") -> "Layer":
        """Mappings merge key by key. Anything else, a list too, replaces what is beneath."""
        return Layer(_merged(self.values, above.values), self.places | above.places)

    @property
    def family(self) -> str:
        """What `Job.family` will be."""
        return "lm" if self.get("env") is None else "control"

    def get(self, key: str) -> Any:
        value: Any = self.values
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def without(self, keys: Sequence[str]) -> "Layer":
        places = {key: place for key, place in self.places.items() if key not in keys}
        return Layer(_without(self.values, keys, ""), places)

    def error(self, key: str, message: str) -> BadInput:
        """An error at the key's file and line. If the key was not typed, it names the job file."""
        place = self.places.get(key) or self.places.get("")
        return BadInput(f"{place}: {message}" if place else message)

    def invalid(self, key: str, problem: str) -> BadInput:
        """An error whose sentence is the key followed by `problem`."""
        return self.error(key, f"{key} {problem}")

    def missing_path(self, key: str, path: str) -> BadInput:
        folder, name = os.path.split(path)
        neighbours = (
            os.listdir(folder) if os.path.isdir(folder) and os.access(folder, os.R_OK) else []
        )
        hint = did_you_mean(name, neighbours) or (
            " A path in a file is relative to that file, and on the command line to the working "
            "directory."
        )
        return self.invalid(key, f"names {path}, which does not exist.{hint}")

    def to_job(self) -> Job:
        try:
            return msgspec.convert(self.values, Job)
        except msgspec.ValidationError as error:
            problem, _, path = str(error).partition(" - at `$.")
            section = path.rstrip("`")
            if missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
                message = f"{dotted(section, missing[1])} is missing. Add it."
            else:
                message = f"{section or 'the job'} is not valid: {problem}"
            raise self.error(section, message) from None


def _merged(beneath: Any, above: Any) -> Any:
    if not isinstance(beneath, dict) or not isinstance(above, dict):
        return above
    return beneath | {name: _merged(beneath.get(name), value) for name, value in above.items()}


def _without(values: Any, keys: Sequence[str], parent: str) -> Any:
    if not isinstance(values, dict):
        return values
    return {
        name: _without(value, keys, key)
        for name, value in values.items()
        if (key := dotted(parent, name)) not in keys
    }
