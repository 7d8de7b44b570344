"""Deleting the files that we wrote into a folder, and none that somebody else has put there."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple

import msgspec

from hpc_rl.fs.atomic import entries_matching, write_atomic

_FILE_LIST = ".written"


class OwnFiles(NamedTuple):
    """The files that we wrote into one folder. The names are relative, and need not all exist."""

    folder: Path
    names: list[str]
    # The file that lists ours. It is deleted only together with the folder.
    record: str = ""

    def present(self) -> list[Path]:
        """Those that exist. No link is followed."""
        there = set(files_below(self.folder)) - {self.record}
        return [self.folder / name for name in self.names if name in there]

    def delete(self) -> None:
        """Delete the files, and the folders that this leaves empty."""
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
    """The relative names of the files at any depth, hidden ones too. Links are left out."""
    names = []
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                names += [f"{entry.name}/{name}" for name in files_below(folder / entry.name)]
            elif not entry.is_symlink():
                names.append(entry.name)
    return names


def files_matching(folder: Path, pattern: str) -> OwnFiles:
    """The files whose names match. Use it only for names that a user would not choose."""
    return OwnFiles(folder, [name for name in files_below(folder) if re.fullmatch(pattern, name)])


def record_files(folder: Path) -> None:
    """Record that every file now in a new folder is ours."""
    write_atomic(folder / _FILE_LIST, msgspec.json.encode(files_below(folder)), durable=False)


def has_recorded_files(folder: Path) -> bool:
    return bool(entries_matching(folder, re.escape(_FILE_LIST)))


def recorded_files(folder: Path) -> OwnFiles:
    """The files that `record_files` listed, or all of them if the writer died before that."""
    try:
        names = msgspec.json.decode((folder / _FILE_LIST).read_bytes(), type=list[str])
    except (OSError, msgspec.DecodeError):
        names = files_below(folder)
    return OwnFiles(folder, names, _FILE_LIST)


def _parents_of(name: str) -> Iterable[PurePath]:
    path = PurePath(name)
    return () if path.is_absolute() or ".." in path.parts else path.parents[:-1]
