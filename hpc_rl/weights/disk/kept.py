"""final/, best/ and exports/: weights that are kept for people, who add files of their own there.

For each folder that a run fills, state/kept/ has a record of the files. Only a file that is still
as it was recorded is ever deleted.
"""

import errno
import filecmp
import itertools
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from hpc_rl.fs.atomic import (
    draft_of,
    entries_matching,
    is_listed,
    link_or_copy,
    make_folder,
    make_parents,
    read_fresh,
    remove,
    sync,
    write_atomic,
)
from hpc_rl.fs.checksums import Stamp, is_unchanged, stamp_of
from hpc_rl.fs.lines import every_line
from hpc_rl.fs.owned import OwnFiles, files_below
from hpc_rl.fs.private import PRIVATE_FILE, PRIVATE_FOLDER, restrict
from hpc_rl.rundir.layout import RunDir
from hpc_rl.spec.job import Job
from hpc_rl.stats import MetricValues
from hpc_rl.weights.disk import version_folders

# A number follows where the plain name was taken.
KEPT_NAME = r"(?:step-\d{8,}|earlier-final)(?:-\d+)?"
_SCORE = "evaluation.json"


class _KeptRecord(msgspec.Struct, frozen=True):
    """Stored: add fields with defaults."""

    step: int | None
    files: dict[str, Stamp]
    # Of its evaluation, for a folder in best/.
    metrics: MetricValues | None = msgspec.field(default=None, name="figures")


def has_private_weights(job: Job) -> bool:
    """A module is saved with its `network_kwargs`, which are free-form."""
    return any(module.network_kwargs for module in job.modules.values())


class KeptWeights:
    """The kept folders of one run. `version` is always a whole version's folder."""

    def __init__(self, run: RunDir, *, private: bool = False) -> None:
        self._run = run
        self._private = private

    def by_step(self) -> dict[int, Path]:
        """Those in best/ and exports/ that are whole."""
        recorded, others = {}, {}
        for folder in [*self._folders(self._run.best), *self._folders(self._run.exports)]:
            record, present = self._record(folder), set(files_below(folder))
            if record:
                if record.step is not None and record.files and record.files.keys() <= present:
                    recorded[record.step] = folder
            # Runs from before there were records.
            elif re.fullmatch(r"step-\d+", folder.name) and any(
                map(version_folders.holds_tensors, present)
            ):
                others[int(folder.name.removeprefix("step-"))] = folder
        return others | recorded

    def add_export(self, version: Path, step: int) -> None:
        self._export(version, version_folders.file_names(version), step, replaces_own=True)

    def add_best(self, version: Path, step: int, metrics: MetricValues) -> None:
        names = version_folders.file_names(version)
        self._record_older_best(names)
        target = next(t for t in _names(self._run.best, step) if self._vacate(t, names))
        self._fill(target, version, names, _KeptRecord(step, {}, metrics))

    def trim_best(self, count: int, rank: Callable[[MetricValues], tuple[float, float]]) -> None:
        records = {folder: self._record(folder) for folder in self._folders(self._run.best)}
        ranks = {f: rank(each.metrics) for f, each in records.items() if each and each.metrics}
        for folder in sorted(ranks, key=ranks.__getitem__)[:-count]:
            self._discard(folder)

    def put_final(self, version: Path, step: int) -> None:
        """The weights that final/ had become an export. Other files there stay where they are."""
        final, names = self._run.final, version_folders.file_names(version)
        record = self._record(final)
        if record and record.step == step:
            self._discard(final)
        recorded = record.files if record else {}
        earlier = [
            name
            for name in files_below(final)
            if name in names or name in recorded or re.fullmatch(version_folders.SHARD_NAME, name)
        ]
        if earlier and not (set(earlier) == set(names) and _holds(final, version, names)):
            was = record.step if record else self._last_completed_step()
            self._export(final, earlier, was, replaces_own=False)
        OwnFiles(final, earlier).delete()
        self._fill(final, version, names, _KeptRecord(step, {}))

    def _export(self, source: Path, names: list[str], step: int | None, replaces_own: bool) -> None:
        for target in _names(self._run.exports, step):
            if _holds(target, source, names):
                return
            if self._vacate(target, names) if replaces_own else not is_listed(target):
                self._fill(target, source, names, _KeptRecord(step, {}))
                return

    def _vacate(self, folder: Path, names: Collection[str]) -> bool:
        """Whether these files can go there, once those of an earlier try are out of the way."""
        if not is_listed(folder):
            return True
        if not self._record(folder):
            return False
        self._discard(folder)
        return set(files_below(folder)).isdisjoint([*names, _SCORE])

    def _discard(self, folder: Path) -> None:
        if not (record := self._record(folder)):
            return
        OwnFiles(folder, list(_unchanged(folder, record.files))).delete()
        if is_listed(folder):
            self._write_record(folder, _KeptRecord(record.step, {}))
        else:
            self._record_path(folder).unlink(missing_ok=True)

    def _fill(self, target: Path, source: Path, names: list[str], record: _KeptRecord) -> None:
        """By hard links where there are any. A new folder appears whole."""
        make_folder(target.parent)
        draft = draft_of(target)
        try:
            draft.mkdir(PRIVATE_FOLDER if self._private else 0o777)
            for name in names:
                link_or_copy(source / name, make_parents(draft, name))
            if record.metrics:
                score = msgspec.json.encode({"step": record.step, **record.metrics})
                (draft / _SCORE).write_bytes(score)
            for name in (written := files_below(draft)):
                restrict(draft / name, PRIVATE_FILE if self._private else 0o777)
                sync(draft / name)
            stamps = {name: stamp_of(draft / name) for name in written}
            self._write_record(target, msgspec.structs.replace(record, files=stamps))
            _move_in(draft, target)
        finally:
            remove(draft)

    def _record_older_best(self, names: Collection[str]) -> None:
        """From before there were records. It is ours if its score is a line of eval.jsonl."""
        for folder in self._folders(self._run.best):
            if self._record(folder) or not is_listed(folder / _SCORE):
                continue
            with suppress(OSError, ValueError):
                score = msgspec.json.decode((folder / _SCORE).read_bytes(), type=dict)
                if score in every_line(self._run.evaluations):
                    step = score.pop("step")
                    own = {
                        name: stamp_of(folder / name)
                        for name in files_below(folder)
                        if name in (*names, _SCORE)
                        or re.fullmatch(version_folders.SHARD_NAME, name)
                    }
                    if folder == next(_names(self._run.best, step)):
                        self._write_record(folder, _KeptRecord(step, own, score))

    def _last_completed_step(self) -> int | None:
        ends = [e for e in every_line(self._run.events) if e.get("event") == "completed"]
        return ends[-1]["step"] if ends else None

    def _folders(self, parent: Path) -> list[Path]:
        return entries_matching(parent, KEPT_NAME)

    def _record(self, folder: Path) -> _KeptRecord | None:
        if not is_listed(path := self._record_path(folder)):
            return None
        return msgspec.json.decode(read_fresh(path), type=_KeptRecord)

    def _write_record(self, folder: Path, record: _KeptRecord) -> None:
        make_folder(self._run.kept, 0o755)
        write_atomic(self._record_path(folder), msgspec.json.encode(record))

    def _record_path(self, folder: Path) -> Path:
        return self._run.kept / f"{'.'.join(folder.relative_to(self._run.path).parts)}.json"


def _names(parent: Path, step: int | None) -> Iterator[Path]:
    name = "earlier-final" if step is None else f"step-{step:08d}"
    yield parent / name
    yield from (parent / f"{name}-{number}" for number in itertools.count(2))


def _holds(folder: Path, source: Path, names: Collection[str]) -> bool:
    if not (is_listed(folder) and set(names) <= set(files_below(folder))):
        return False
    pairs = ((folder / name, source / name) for name in names)
    return all(os.path.samefile(*pair) or filecmp.cmp(*pair, shallow=False) for pair in pairs)


def _unchanged(folder: Path, stamps: Mapping[str, Stamp]) -> Iterator[str]:
    for name, stamp in stamps.items():
        with suppress(OSError, ValueError):
            if is_unchanged(folder / name, stamp):
                yield name


def _move_in(draft: Path, target: Path) -> None:
    _move_link_aside(target)
    try:
        draft.rename(target)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
            raise
        for name in files_below(draft):
            for part in (*reversed(Path(name).parents), Path(name)):
                _move_link_aside(target / part)
            shutil.move(draft / name, make_parents(target, name))


def _move_link_aside(path: Path) -> None:
    """Nothing is written through a user's link. It stays in its folder, as it may be relative."""
    if path.is_symlink():
        names = (path.with_name(f"{path.name}.link-{number}") for number in itertools.count(1))
        path.rename(next(name for name in names if not os.path.lexists(name)))
