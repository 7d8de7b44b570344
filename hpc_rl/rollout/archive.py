"""What a run keeps on the disk, and what it clears away."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

import msgspec

from hpc_rl.fs.atomic import is_listed, listing, remove, sync, write_whole
from hpc_rl.rundir.checkpoints import draft_name
from hpc_rl.rundir.journal import Journal
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.records import CheckpointDropped, Checkpointed, Evaluated, Released, Weights
from hpc_rl.rundir.scores import rank_of
from hpc_rl.spec.job import Checkpoint
from hpc_rl.weights.disk import PREFIX, Manifest, keep_copy, write_manifest

_SCORE = "evaluation.json"


class Archive:
    """Methods that touch the journal belong on the event loop. The others may take long."""

    def __init__(self, run: RunDir, journal: Journal, settings: Checkpoint) -> None:
        self._run = run
        self._journal = journal
        self._settings = settings

    def begin_version(self, name: str) -> None:
        (self._run.weights / name).mkdir()

    def seal_version(self, name: str, manifest: Manifest) -> None:
        write_manifest(self._run.weights / name, manifest)

    def begin_checkpoint(self, name: str) -> None:
        (self._run.checkpoints / draft_name(name)).mkdir()

    def place_checkpoint(self, name: str) -> None:
        self._journal.check_current()
        draft = self._run.checkpoints / draft_name(name)
        sync(draft)
        draft.rename(self._run.checkpoints / name)
        sync(self._run.checkpoints)

    def record_checkpoint(self, checkpoint: Checkpointed) -> None:
        ledger = self._journal.ledger
        self._journal.append(checkpoint)
        if surplus := ledger.checkpoints[: -self._settings.keep]:
            for old in surplus:
                self._journal.append(CheckpointDropped(old.folder))
            # Until one is dropped, the starting model is the checkpoint to fall back on.
            self._journal.append(Released(ledger.checkpoints[0].step))

    def keep_export(self, weights: Weights) -> None:
        self._keep(weights, self._run.exports / f"step-{weights.version:08d}")

    def keep_if_best(self, weights: Weights, result: Evaluated) -> None:
        if not self._settings.keep_best or result.figures.get("reward") is None:
            return
        folder = self._run.best / f"step-{result.step:08d}"
        self._keep(weights, folder)
        write_whole(folder / _SCORE, msgspec.json.encode({"step": result.step, **result.figures}))
        rank = partial(self._rank, rollouts=int(result.figures["count"] or 1))
        kept = sorted((self._run.best / name for name in listing(self._run.best)), key=rank)
        self.delete(kept[: -self._settings.keep_best])

    def keep_final(self, weights: Weights) -> None:
        self._keep(weights, self._run.final)

    def spent_weights(self, newest: Weights, in_use: Collection[Weights]) -> list[Path]:
        """Only the older ones: the trainer may be writing the next."""
        chains = {(each.anchor or each.folder, each.folder) for each in (newest, *in_use)}
        return [
            self._run.weights / name
            for name in listing(self._run.weights)
            if PREFIX < name < newest.folder
            and not any(first <= name <= last for first, last in chains)
        ]

    def all_weights(self) -> list[Path]:
        return [self._run.weights / name for name in listing(self._run.weights)]

    def spent_checkpoints(self) -> list[Path]:
        """And the journal's data that only they needed."""
        kept = {checkpoint.folder for checkpoint in self._journal.ledger.checkpoints}
        names = listing(self._run.checkpoints)
        folders = [self._run.checkpoints / name for name in names if name not in kept]
        return folders + self._journal.spent_files(self._settings.keep_rollouts)

    def drafts(self) -> list[Path]:
        """What killed writers left half-written."""
        run = self._run
        return [
            *(
                path
                for folder in (run.checkpoints, run.exports, run.best)
                for path in folder.glob(".*")
            ),
            *run.path.glob(f".{run.final.name}.*"),
        ]

    def delete(self, paths: Collection[Path]) -> None:
        # They were listed before this check, so none of them is a successor's.
        if paths:
            self._journal.check_current()
        for path in paths:
            remove(path)

    def _keep(self, weights: Weights, target: Path) -> None:
        self._journal.check_current()
        keep_copy(self._run.weights / weights.folder, target)

    def _rank(self, folder: Path, rollouts: int) -> tuple[float, float]:
        if not is_listed(folder / _SCORE):
            return float("-inf"), 0
        figures = msgspec.json.decode((folder / _SCORE).read_bytes())
        return rank_of(figures, rollouts, self._journal.ledger.lowest)
