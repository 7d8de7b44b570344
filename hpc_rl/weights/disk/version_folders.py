"""Versions on the shared filesystem: one folder each, with a manifest."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
import xxhash

from hpc_rl.fs.atomic import entries_matching, is_listed, link_or_copy, make_parents, write_atomic
from hpc_rl.fs.checksums import Damaged, checksum
from hpc_rl.fs.owned import OwnFiles, files_below

FORMAT = 1
# The second form is what a RolloutController of release 0.1.0 left.
VERSION_NAME = r"version-\d+\.(?:\d+\.\d+|[0-9a-f]{8})"
# Of a language model's tensors, however many files they take.
SHARD_NAME = r"model(?:-\d+-of-\d+)?\.safetensors(?:\.index\.json)?"
DELTA_SUFFIX = ".delta"
# Of a node's copies: the name of each, and of the folder in which they are made.
COPY_NAME = "[0-9a-f]{32}"
STAGING = ".bench"
_MANIFEST = "manifest.json"


class NotVisible(Damaged):
    """A folder or a file is not there, or this host doesn't see it yet."""


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """The content of a version's manifest.json."""

    format: int = FORMAT
    # The checksum of each of the version's files, however it is stored.
    files: dict[str, str]
    # The files of which the folder has only a delta, and the version to which those apply.
    deltas: list[str] = []
    base_folder: str = ""
    base_seal: str = ""


def folder_name(version: int, incarnation: int, serial: int) -> str:
    """Never used twice, so no host can have cached anything about it. They sort by age."""
    return f"version-{version:08d}.{incarnation:04d}.{serial:08d}"


def seal_of(checksums: Mapping[str, str]) -> str:
    """One checksum for them all."""
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(checksums, order="sorted"))


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_atomic(folder / _MANIFEST, msgspec.json.encode(manifest), durable=False)


def read_manifest(folder: Path, seal: str) -> Manifest:
    file = folder / _MANIFEST
    if not (is_listed(folder) and is_listed(file)):
        raise NotVisible(f"{folder} is not there")
    try:
        manifest = msgspec.json.decode(file.read_bytes(), type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Damaged(f"{file} is not a manifest") from error
    if manifest.format != FORMAT or seal_of(manifest.files) != seal:
        raise Damaged(f"{file} describes other files than were announced")
    return manifest


def file_names(folder: Path) -> list[str]:
    """Of a version, as its manifest has them."""
    return list(msgspec.json.decode((folder / _MANIFEST).read_bytes(), type=Manifest).files)


def holds_tensors(name: str) -> bool:
    return name.endswith(".safetensors")


def version_files(folder: Path) -> OwnFiles:
    """Ours. Until it has a manifest, those are the files that any version has."""
    try:
        names = file_names(folder)
    except (OSError, ValueError):
        usual = rf"(?:[^/]+/|adapter_)?{SHARD_NAME}(?:{DELTA_SUFFIX})?|\.{_MANIFEST}\.[0-9a-f]{{8}}"
        names = [name for name in files_below(folder) if re.fullmatch(usual, name)]
        for other in entries_matching(folder.parent, VERSION_NAME):
            with suppress(OSError, ValueError):
                names += file_names(other)
    stored = (name + suffix for name in names for suffix in ("", DELTA_SUFFIX))
    return OwnFiles(folder, list(dict.fromkeys(stored)), _MANIFEST)


def link_folder(source: Path, target: Path) -> dict[str, str]:
    """Fill a version's folder from a user's, by hard links if possible. Returns the checksums."""
    files = (path for path in source.rglob("*") if path.is_file() and path.name != _MANIFEST)
    names = [str(path.relative_to(source)) for path in files]
    for name in names:
        link_or_copy(source / name, make_parents(target, name))
    return {name: checksum(target / name) for name in names}
