"""A node's own copies of published versions, which its replicas share and load from.

Locks are taken on folders, which every filesystem locks within the host, and which a kill frees.
A replica holds a shared one on its run's folder while it lives, and on a version while it loads.
"""

import errno
import fcntl
import logging
import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from hpc_rl.errors import RunError
from hpc_rl.fs.atomic import (
    entries_matching,
    link_or_copy,
    make_folder,
    make_parents,
    remove,
    staged,
)
from hpc_rl.fs.checksums import Damaged, checksum
from hpc_rl.fs.owned import OwnFiles, record_files, recorded_files
from hpc_rl.rundir.journal.records import Weights
from hpc_rl.weights.disk import delta, version_folders

log = logging.getLogger(__name__)

# This marker is deleted first, so that a copy which a kill left incomplete is never used.
_WHOLE = ".whole"
_FULL = (errno.ENOSPC, errno.EDQUOT)


class NodeCache:
    """Copies versions to a node's disk, applies deltas and verifies checksums.

    `label` names the run. Unless `private`, other hosts read the copies, which one replica owns.
    """

    def __init__(self, published: Path, scratch: Path, label: str, *, private: bool) -> None:
        self._published = published
        self._private = private
        own = f"hpc-rl-weights-{os.getuid()}-{socket.gethostname()}"
        self._base = scratch / own if private else scratch
        self._root = self._base / label
        # Whoever has locked this may add and remove versions.
        self._staging = self._root / version_folders.STAGING
        self._alive = ExitStack()
        self._in_use = ExitStack()
        try:
            self._enter()
        except OSError as error:
            raise RunError(
                f"Weights can't be kept in {self._base}: {error.strerror}. "
                "Set weights.scratch to a folder on the compute nodes' own disks."
            ) from None

    def fetch(self, weights: Weights) -> Path:
        """A folder that holds exactly these weights, until `release`. Raises Damaged."""
        folder = self._root / weights.seal
        with exclusively(self._staging):
            try:
                if not self._has(weights.seal):
                    self._build(weights, folder)
            except OSError as error:
                return self._fall_back(error, weights)
            self._in_use.enter_context(_locked(folder, fcntl.LOCK_SH))
        return folder

    def release(self) -> None:
        self._in_use.close()

    def close(self) -> None:
        """The last replica to leave takes the copies with it."""
        self.release()
        self._alive.close()
        with suppress(OSError), exclusively(self._base):
            _remove_unused_runs(self._base)

    def _enter(self) -> None:
        # Only a node's own scratch folder may be missing. The other is in the run's.
        self._base.mkdir(0o700 if self._private else 0o755, parents=self._private, exist_ok=True)
        if self._base.lstat().st_uid != os.getuid():
            raise PermissionError(errno.EACCES, "another user owns it")
        with exclusively(self._base):
            # What killed replicas left, of this run or of another.
            _remove_unused_runs(self._base)
            make_folder(self._root)
            make_folder(self._staging)
            self._alive.enter_context(_locked(self._root, fcntl.LOCK_SH))

    def _has(self, seal: str) -> bool:
        return (self._root / seal / _WHOLE).exists()

    def _build(self, weights: Weights, target: Path) -> None:
        for abandoned in self._staging.iterdir():
            remove(abandoned)
        chain = self._chain(weights)
        oldest = chain[0][1]
        base = self._root / oldest.base_seal if oldest.deltas else None
        _remove_unused(self._root, but=base)
        try:
            with staged(target, within=self._staging) as draft:
                draft.mkdir()
                for name, expected in chain[-1][1].files.items():
                    self._assemble(name, chain, base, make_parents(draft, name))
                    _verify(draft / name, expected, chain[-1][0] / name)
                (draft / _WHOLE).touch()
                record_files(draft)
        finally:
            # The base has given up its files, or may be what is damaged.
            _remove_unused(self._root, but=target)

    def _chain(self, weights: Weights) -> list[tuple[Path, version_folders.Manifest]]:
        """Oldest first, from a whole folder or from a version that is here."""
        folder, seal, chain = self._published / weights.folder, weights.seal, []
        while True:
            manifest = version_folders.read_manifest(folder, seal)
            chain.append((folder, manifest))
            if not manifest.deltas or self._has(manifest.base_seal):
                return chain[::-1]
            if manifest.base_folder >= folder.name:
                raise Damaged(f"{folder} names a base that is no older than itself")
            folder, seal = self._published / manifest.base_folder, manifest.base_seal

    def _assemble(
        self,
        name: str,
        chain: list[tuple[Path, version_folders.Manifest]],
        base: Path | None,
        file: Path,
    ) -> None:
        patches: list[Path] = []
        for folder, manifest in reversed(chain):
            if name not in manifest.deltas:
                (shutil.copyfile if patches else link_or_copy)(folder / name, file)
                break
            patches.append(folder / (name + version_folders.DELTA_SUFFIX))
        else:
            assert base
            self._take_over(base, name, file)
        for patch in reversed(patches):
            delta.apply(patch, file)

    def _take_over(self, base: Path, name: str, file: Path) -> None:
        """The file itself, to be changed in place, unless anyone else could see that."""
        if self._private and (base / name).stat().st_nlink == 1 and _is_unused(base):
            (base / _WHOLE).unlink(missing_ok=True)
            (base / name).rename(file)
        else:
            shutil.copyfile(base / name, file)

    def _fall_back(self, error: OSError, weights: Weights) -> Path:
        if error.errno not in _FULL:
            kind = version_folders.NotVisible if isinstance(error, FileNotFoundError) else Damaged
            raise kind(f"{error.filename} can't be read: {error.strerror}") from error
        message = f"{self._base} has no room for the weights. Set weights.scratch to a larger disk."
        if weights.form != "whole":
            raise RunError(message) from error
        log.warning("%s They are read from the shared filesystem.", message)
        folder = self._published / weights.folder
        for name, expected in version_folders.read_manifest(folder, weights.seal).files.items():
            _verify(folder / name, expected, folder / name)
        return folder


def exclusively(folder: Path) -> AbstractContextManager[None]:
    """Among this host's processes."""
    return _locked(folder, fcntl.LOCK_EX)


def _verify(file: Path, expected: str, origin: Path) -> None:
    if checksum(file) != expected:
        raise Damaged(f"{origin} is not what the trainer wrote")


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)


def _is_unused(folder: Path) -> bool:
    try:
        with _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return True
    except BlockingIOError:
        return False


def _remove_unused(root: Path, but: Path | None = None) -> None:
    for copy in entries_matching(root, version_folders.COPY_NAME):
        if copy != but and _is_unused(copy):
            (copy / _WHOLE).unlink(missing_ok=True)
            recorded_files(copy).delete()


def _remove_unused_runs(home: Path) -> None:
    for root in entries_matching(home, ".*"):
        if (root / version_folders.STAGING).is_dir() and _is_unused(root):
            _remove_unused(root)
            remove(root / version_folders.STAGING)
            OwnFiles(root, []).delete()
