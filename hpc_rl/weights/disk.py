"""Versions on the shared filesystem: one folder each, with a manifest."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import msgspec
import xxhash

from hpc_rl.fs.atomic import is_listed, remove, staged, sync, write_whole
from hpc_rl.fs.manifest import Damaged, checksum
from hpc_rl.rundir.records import Weights

FORMAT = 1
PREFIX = "version-"
_MANIFEST = "manifest.json"


class Unseen(Damaged):
    """A folder or a file is not there, or this host doesn't see it yet."""


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    # The checksum of each of the version's files, however it is stored.
    files: dict[str, str]
    # The files of which the folder has only a delta, and the version to which those apply.
    deltas: list[str] = []
    base_folder: str = ""
    base_seal: str = ""


def folder_name(version: int, incarnation: int, serial: int) -> str:
    """Never used twice, so no host can have cached anything about it. They sort by age."""
    return f"{PREFIX}{version:08d}.{incarnation:04d}.{serial:08d}"


def seal_of(checksums: Mapping[str, str]) -> str:
    """One checksum for them all."""
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(checksums, order="sorted"))


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_whole(folder / _MANIFEST, msgspec.json.encode(manifest), durable=False)


def read_manifest(folder: Path, seal: str) -> Manifest:
    file = folder / _MANIFEST
    if not (is_listed(folder) and is_listed(file)):
        raise Unseen(f"{folder} is not there")
    try:
        manifest = msgspec.json.decode(file.read_bytes(), type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Damaged(f"{file} is not a manifest") from error
    if manifest.format != FORMAT or seal_of(manifest.files) != seal:
        raise Damaged(f"{file} describes other files than were announced")
    return manifest


def seal(folder: Path, version: int) -> Weights:
    """Describe a whole folder that somebody else has written."""
    files = {str(file.relative_to(folder)): checksum(file) for file in _files(folder)}
    write_manifest(folder, Manifest(files=files))
    return Weights(version, seal_of(files), folder.name, seal=seal_of(files))


def keep_copy(source: Path, target: Path) -> None:
    """Keep a whole folder under a name of its own, by hard links where there are any."""
    target.parent.mkdir(exist_ok=True)
    with staged(target) as draft:
        ignore = shutil.ignore_patterns(_MANIFEST)
        shutil.copytree(source, draft, ignore=ignore, copy_function=link_or_copy)
        for file in _files(draft):
            sync(file)
        remove(target)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(os.path.realpath(source), target)
    except OSError:
        shutil.copyfile(source, target)


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]
