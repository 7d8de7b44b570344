"""Deleting the files that we wrote into a folder, and none that somebody else has put there."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple

import msgspec

from hpc_rl.fs.atomic import entries_matching, write_atomic

_LIST = ".written"


class OwnFiles(NamedTuple):
    """Our part of one folder. The names are relative to it, and need not all be there."""

    folder: Path
    names: list[str]
    # The file that says which are ours. It stays for as long as the folder does.
    record: str = ""

    def present(self) -> list[Path]:
        """No link is followed."""
        there = set(files_below(self.folder)) - {self.record}
        return [self.folder / name for name in self.names if name in there]

    def delete(self) -> None:
        """The folders go too, once they are empty."""
        if self.folder.is_symlink():
            return
        for file in self.present():
            with suppress(OSError):
                file.unlink()
        inner = {parent for name in self.names for parent in _parents_of(name)}
        for parent in sorted(inner, reverse=True):
            with suppress(OSError):
                (self.folder / parent).rmdir()
        with suppress(OSError):
            if os.listdir(self.folder) == [self.record]:
                (self.folder / self.record).unlink()
            self.folder.rmdir()


def files_below(folder: Path) -> list[str]:
    """At any depth, hidden ones too. Links are left out."""
    names = []
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                names += [f"{entry.name}/{name}" for name in files_below(folder / entry.name)]
            elif not entry.is_symlink():
                names.append(entry.name)
    return names


def files_matching(folder: Path, pattern: str) -> OwnFiles:
    """For files whose names only we would give."""
    return OwnFiles(folder, [name for name in files_below(folder) if re.fullmatch(pattern, name)])


def record_files(folder: Path) -> None:
    """Record that all that a new folder holds now is ours."""
    write_atomic(folder / _LIST, msgspec.json.encode(files_below(folder)), durable=False)


def has_recorded_files(folder: Path) -> bool:
    return bool(entries_matching(folder, re.escape(_LIST)))


def recorded_files(folder: Path) -> OwnFiles:
    """A folder whose writer died before `record_files` is all ours."""
    try:
        names = msgspec.json.decode((folder / _LIST).read_bytes(), type=list[str])
    except (OSError, msgspec.DecodeError):
        names = files_below(folder)
    return OwnFiles(folder, names, _LIST)


def _parents_of(name: str) -> Iterable[PurePath]:
    path = PurePath(name)
    return () if path.is_absolute() or ".." in path.parts else path.parents[:-1]
