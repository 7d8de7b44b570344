"""Making paths, hub names and import strings independent of the folder where they were typed."""

import glob
import os
import re
from pathlib import Path

from hpc_rl.spec.imports import is_file

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_DATA_FILE = re.compile(
    r".*\.(jsonl?|ndjson|csv|tsv|txt|parquet|arrow|gz|bz2|xz|zst|zip|xlsx?)", re.IGNORECASE
)
# After a colon, the name may also be an id of Gymnasium, as in myenv:lab/Reach-v0.
_IN_MODULE = re.compile(r"(\w+(?:\.\w+)*):([\w./-]+)|(\w+(?:\.\w+)*)\.(\w+)")


def absolute(text: str, folder: Path) -> str:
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
    return text if could_be_on_hub and not os.path.exists(folder / text) else absolute(text, folder)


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
        return f"{absolute(source, folder)}:{name}"
    if (match := _IN_MODULE.fullmatch(text)) and not text.startswith("hpc_rl."):
        module = folder.joinpath(*(match[1] or match[3]).split("."))
        for file in (module / "__init__.py", module.with_suffix(".py")):
            if os.path.isfile(file):
                return f"{file}:{match[2] or match[4]}"
    return text
