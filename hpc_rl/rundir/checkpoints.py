"""Checkpoint folders. One counts only once the journal has recorded it."""

import re
from collections.abc import Iterable
from pathlib import Path

from hpc_rl.fs.atomic import listing, sync
from hpc_rl.fs.manifest import Damaged, verify, write_manifest


def checkpoint_name(step: int, incarnation: int, serial: int) -> str:
    return f"step-{step:08d}.{incarnation}.{serial}"


def is_checkpoint_name(name: str) -> bool:
    return bool(re.fullmatch(r"step-\d+\.\d+\.\d+", name))


def draft_name(name: str) -> str:
    return f".{name}"


def seal_share(folder: Path, files: Iterable[Path], rank: int, ranks: int) -> None:
    """Put the files that one rank wrote on the disk, and describe them."""
    files = list(files)
    for file in files:
        sync(file)
    write_manifest(folder / f"manifest-{rank}-of-{ranks}.json", files)


def damage(folder: Path, rank: int = 0, ranks: int = 1) -> str | None:
    """What is wrong with one rank's share of the checking, if anything."""
    manifests = [name for name in listing(folder) if name.startswith("manifest-")]
    if not manifests or not manifests[0].endswith(f"-of-{len(manifests)}.json"):
        return f"{folder} lacks a manifest"
    try:
        for name in manifests[rank::ranks]:
            verify(folder / name)
    except Damaged as error:
        return str(error)
    return None
