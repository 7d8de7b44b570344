"""Parsing one setting's text as a number, duration, size, boolean, path or import string.

Paths become independent of the folder where they were typed. A ValueError says what was expected.
"""

import glob
import math
import os
import re
from pathlib import Path
from typing import Any

from hpc_rl.spec.imports import is_file

_DECIMAL = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_NUMBER = re.compile(rf"[-+]?{_DECIMAL}(?:[eE][-+]?[0-9]+)?")
_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_RADIX = re.compile(r"0x[0-9a-fA-F]{1,100}|0o[0-7]{1,100}")
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)")
_CLOCK = re.compile(r"(?:(?:([0-9]{1,9})-)?([0-9]{1,9}):)?([0-9]{1,9}):([0-5]?[0-9])")
_SPAN = re.compile(rf"({_DECIMAL}) *([a-z]+) *")
_SIZE = re.compile(rf"({_DECIMAL}) *(?:([kmgt])i?)?b?")

_SECONDS_IN = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_DATA_FILE = re.compile(
    r".*\.(jsonl?|ndjson|csv|tsv|txt|parquet|arrow|gz|bz2|xz|zst|zip|xlsx?)", re.IGNORECASE
)
# After a colon, the name may also be an id of Gymnasium, as in myenv:lab/Reach-v0.
_IN_MODULE = re.compile(r"(\w+(?:\.\w+)*):([\w./-]+)|(\w+(?:\.\w+)*)\.(\w+)")


def number(text: str) -> float:
    digits = text.replace("_", "")
    if not _NUMBER.fullmatch(digits) or not math.isfinite(float(digits)):
        raise ValueError("a number, such as 0.5 or 1e-6")
    return float(digits)


def integer(text: str) -> int:
    digits = text.replace("_", "")
    if not _NUMBER.fullmatch(digits) or not float(digits).is_integer():
        raise ValueError("a whole number")
    value = int(digits) if _INTEGER.fullmatch(digits) else int(float(digits))
    if abs(value) >= 2**63:
        raise ValueError("a whole number of at most 18 digits")
    return value


def boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError("true or false")
    return _BOOLEANS[text.lower()]


def duration(text: str) -> float:
    """In seconds. With colons it reads as in sbatch: [[days-]hours:]minutes:seconds."""
    if _NUMBER.fullmatch(text):
        return number(text)
    if clock := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = (float(part or 0) for part in clock.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    spans = _SPAN.findall(text[:100])
    if not spans or _SPAN.sub("", text[:100]) or any(unit not in _SECONDS_IN for _, unit in spans):
        raise ValueError("a duration, such as 90s, 30m, 2h or 1:30:00")
    return sum(float(amount) * _SECONDS_IN[unit] for amount, unit in spans)


def size(text: str) -> int:
    """In bytes. K, M, G and T are powers of 1024, as in sbatch."""
    match = _SIZE.fullmatch(text.lower()) if len(text) < 20 else None
    if not match:
        raise ValueError("a size, such as 512M or 2G")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def untyped(text: str) -> Any:
    """What YAML 1.2's core schema makes of unquoted text that is not null."""
    if text in ("true", "True", "TRUE", "false", "False", "FALSE"):
        return boolean(text)
    if _INTEGER.fullmatch(text):
        return int(text)
    if _RADIX.fullmatch(text):
        return int(text, 0)
    if _NOT_FINITE.fullmatch(text):
        raise ValueError("finite, since a job is stored as JSON. Write a large number, or quote it")
    return number(text) if _NUMBER.fullmatch(text) else text


def looks_like_number(text: str) -> bool:
    return any(form.fullmatch(text) for form in (_NUMBER, _RADIX, _NOT_FINITE))


def absolute_path(text: str, folder: Path) -> str:
    """The path with ~ and $VARIABLE expanded. Links stay, since a venv's python is one."""
    if not text or "\0" in text:
        raise ValueError("a path")
    if not os.path.exists(folder / text):
        text = os.path.expandvars(os.path.expanduser(text))
        if text.startswith("$"):
            raise ValueError("a path, and its first variable is not set. Export it")
    path = folder / text
    # After a link, .. leads to the parent of its target.
    if ".." in path.parts:
        path = Path(os.path.realpath(path.parent), path.name)
    return os.path.abspath(path)


def path_or_hub_name(text: str, folder: Path) -> str:
    could_be_on_hub = _HUB_NAME.fullmatch(text) and not _DATA_FILE.fullmatch(text)
    return (
        text
        if could_be_on_hub and not os.path.exists(folder / text)
        else absolute_path(text, folder)
    )


def glob_matches(pattern: str) -> list[Path]:
    """The sorted matches. The part that exists is literal, so a folder's name may have brackets."""
    path = Path(pattern)
    root = next(each for each in (path, *path.parents) if os.path.exists(each))
    if root == path:
        return [path]
    found = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)
    matches = [root / name for name in sorted(found)]
    # A pattern such as ** also matches the folders of its files.
    return [match for match in matches if match.is_file()] or matches


def import_string(text: str, folder: Path) -> str:
    """Resolve a file, or a module in `folder`. A built-in or an installed module stays as it is."""
    source, _, name = text.rpartition(":")
    if is_file(text):
        raise ValueError(f"a file and a name in it, as in {text}:name")
    if is_file(source):
        return f"{absolute_path(source, folder)}:{name}"
    if (match := _IN_MODULE.fullmatch(text)) and not text.startswith("hpc_rl."):
        module = folder.joinpath(*(match[1] or match[3]).split("."))
        for file in (module / "__init__.py", module.with_suffix(".py")):
            if os.path.isfile(file):
                return f"{file}:{match[2] or match[4]}"
    return text
