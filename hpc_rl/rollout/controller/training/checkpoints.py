"""What a run keeps on the disk, and what it clears away."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from hpc_rl.fs.atomic import entries_matching, make_folder, sync
from hpc_rl.fs.private import PRIVATE_FOLDER
from hpc_rl.rundir.checkpoints import CHECKPOINT_NAME, draft_name, written_by_run
from hpc_rl.rundir.journal.records import (
    BatchesReleased,
    CheckpointDropped,
    Checkpointed,
    Evaluated,
    Weights,
)
from hpc_rl.rundir.journal.writer import Journal
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.scores import ranking_key
from hpc_rl.spec.job import CheckpointSettings
from hpc_rl.weights.disk import cleanup
from hpc_rl.weights.disk.kept import KeptWeights
from hpc_rl.weights.disk.version_folders import Manifest, write_manifest


class Archive:
    """`record_checkpoint` and `find_spent_checkpoints` belong on the event loop, and no others.

    Only the owner can read weights that are `private`.
    """

    def __init__(
        self, run: RunDir, journal: Journal, settings: CheckpointSettings, *, private: bool = False
    ) -> None:
        self._run = run
        self._journal = journal
        self._settings = settings
        self._private = private
        self._kept = KeptWeights(run, private=private)
        # By the name of a folder in checkpoints/: whether this run wrote it.
        self._is_own = {checkpoint.folder: True for checkpoint in journal.ledger.checkpoints}

    def begin_version(self, name: str) -> None:
        (self._run.weights / name).mkdir(PRIVATE_FOLDER if self._private else 0o777)

    def seal_version(self, name: str, manifest: Manifest) -> None:
        write_manifest(self._run.weights / name, manifest)

    def begin_checkpoint(self, name: str) -> None:
        make_folder(self._run.checkpoints / draft_name(name))

    def place_checkpoint(self, name: str) -> None:
        self._journal.check_current()
        draft = self._run.checkpoints / draft_name(name)
        sync(draft)
        draft.rename(self._run.checkpoints / name)
        sync(self._run.checkpoints)

    def record_checkpoint(self, checkpoint: Checkpointed) -> None:
        ledger = self._journal.ledger
        self._journal.append(checkpoint)
        self._is_own[checkpoint.folder] = True
        if surplus := ledger.checkpoints[: -self._settings.keep]:
            for old in surplus:
                self._journal.append(CheckpointDropped(old.folder))
            # Until one is dropped, the starting model is the checkpoint to fall back on.
            self._journal.append(BatchesReleased(ledger.checkpoints[0].step))

    def keep_export(self, weights: Weights) -> None:
        self._kept.add_export(self._source(weights), weights.version)

    def keep_if_best(self, weights: Weights, result: Evaluated) -> None:
        if not self._settings.keep_best or result.figures.get("reward") is None:
            return
        # Weights that have lost a file since they were evaluated can't be kept.
        with suppress(FileNotFoundError):
            self._kept.add_best(self._source(weights), result.step, result.figures)
        rollouts, lowest = int(result.figures["count"] or 1), self._journal.ledger.lowest
        rank = partial(ranking_key, rollouts=rollouts, lowest=lowest)
        self._kept.trim_best(self._settings.keep_best, rank)

    def keep_final(self, weights: Weights) -> None:
        self._kept.put_final(self._source(weights), weights.version)

    def spent_weights(self, newest: Weights, in_use: Collection[Weights]) -> list[Path]:
        """Only the older ones: the trainer may be writing the next."""
        chains = {(each.anchor or each.folder, each.folder) for each in (newest, *in_use)}
        return [
            folder
            for folder in cleanup.versions(self._run)
            if folder.name < newest.folder
            and not any(first <= folder.name <= last for first, last in chains)
        ]

    def find_spent_checkpoints(self) -> Callable[[], list[Path]]:
        """A search, for any thread. It also finds the journal's data that only they needed."""
        kept = {checkpoint.folder for checkpoint in self._journal.ledger.checkpoints}
        spent_files = self._journal.find_spent_files(self._settings.keep_rollouts)

        def search() -> list[Path]:
            present = entries_matching(self._run.checkpoints, CHECKPOINT_NAME)
            names = [folder.name for folder in present if folder.name not in kept]
            if unknown := [name for name in names if name not in self._is_own]:
                own = written_by_run(self._journal.folder, unknown)
                self._is_own |= {name: name in own for name in unknown}
            return [self._run.checkpoints / n for n in names if self._is_own[n]] + spent_files()

        return search

    def clear_drafts(self) -> None:
        self.delete(cleanup.drafts(self._run))

    def clear_weights(self) -> None:
        self.delete(cleanup.published(self._run))

    def delete(self, paths: Collection[Path]) -> None:
        # They were listed before this check, so none of them is a successor's.
        if paths:
            self._journal.check_current()
            cleanup.delete(paths)

    def _source(self, weights: Weights) -> Path:
        self._journal.check_current()
        return self._run.weights / weights.folder
