"""Deletes what a run no longer needs. Only files that the run wrote go, one by one."""

import re
from collections.abc import Callable, Collection
from pathlib import Path

from hpc_rl.fs.atomic import entries_matching
from hpc_rl.fs.owned import OwnFiles, files_below, recorded_files
from hpc_rl.rundir.checkpoints import CHECKPOINT_NAME, checkpoint_files, draft_name
from hpc_rl.rundir.journal.records import Weights
from hpc_rl.rundir.layout import RunDir
from hpc_rl.weights.disk import version_folders
from hpc_rl.weights.disk.kept import KEPT_NAME
from hpc_rl.weights.disk.version_folders import COPY_NAME, STAGING

# What `staged` adds to a name.
_DRAFT = r"\.(?:{})\.[0-9a-f]{{8}}"
_COPIES = r"copies-\d+"


def versions(run: RunDir) -> list[Path]:
    """Oldest first."""
    return entries_matching(run.weights, version_folders.VERSION_NAME)


def unused_versions(run: RunDir, newest: Weights, in_use: Collection[Weights]) -> list[Path]:
    """Only those older than `newest`: the trainer may be writing the next."""
    chains = {(each.anchor or each.folder, each.folder) for each in (newest, *in_use)}
    return [
        folder
        for folder in versions(run)
        if folder.name < newest.folder
        and not any(first <= folder.name <= last for first, last in chains)
    ]


def published(run: RunDir) -> list[Path]:
    """All that was written for the replicas."""
    return [
        *versions(run),
        *entries_matching(run.weights, rf"layout-[0-9a-f]{{16}}\.json|{_COPIES}"),
    ]


def drafts(run: RunDir) -> list[Path]:
    """What killed writers left half-written."""
    return [
        *entries_matching(run.checkpoints, re.escape(draft_name("")) + CHECKPOINT_NAME),
        *entries_matching(run.exports, _DRAFT.format(KEPT_NAME)),
        *entries_matching(run.best, _DRAFT.format(KEPT_NAME)),
        *entries_matching(run.path, _DRAFT.format(run.final.name)),
    ]


def own_files(path: Path) -> list[OwnFiles]:
    """Of a folder from above, or a checkpoint's."""
    if re.fullmatch(CHECKPOINT_NAME, path.name.removeprefix(draft_name(""))):
        return [checkpoint_files(path)]
    if re.fullmatch(version_folders.VERSION_NAME, path.name):
        return [version_folders.version_files(path)]
    if re.fullmatch(_COPIES, path.name):
        roots = [root for root in entries_matching(path, ".*") if (root / STAGING).is_dir()]
        copies = [
            recorded_files(copy) for root in roots for copy in entries_matching(root, COPY_NAME)
        ]
        staging = [OwnFiles(root / STAGING, files_below(root / STAGING)) for root in roots]
        return [*copies, *staging, *(OwnFiles(folder, []) for folder in (*roots, path))]
    # A hidden draft, whose name is random.
    return [OwnFiles(path, files_below(path))]


def files_in(path: Path) -> list[Path]:
    """Those that `delete` would delete."""
    if path.is_file():
        return [path]
    return [file for part in own_files(path) for file in part.present()]


def delete(paths: Collection[Path]) -> None:
    # All are looked at first: a version that has no manifest is known by those of the others.
    folders = [part for path in paths if path.is_dir() for part in own_files(path)]
    for part in folders:
        part.delete()
    for file in filter(Path.is_file, paths):
        file.unlink(missing_ok=True)


def delete_if_current(paths: Collection[Path], check_current: Callable[[], None]) -> None:
    """The paths were listed before the check, so none of them belongs to a later controller."""
    if paths:
        check_current()
        delete(paths)
