"""The controller's side of checkpoints and exports. `train/checkpointer.py` writes the files."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from hpc_rl.errors import RunError
from hpc_rl.fs.atomic import entries_matching, make_folder, sync
from hpc_rl.rollout.controller.dispatcher import Dispatcher
from hpc_rl.rollout.controller.training import schedule
from hpc_rl.rollout.controller.training.recorder import JournalRecorder
from hpc_rl.rundir.checkpoints import CHECKPOINT_NAME, checkpoint_name, draft_name, written_by_run
from hpc_rl.rundir.heartbeat import Usage
from hpc_rl.rundir.journal import records
from hpc_rl.rundir.journal.records import Checkpointed, Evaluated, Weights
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.scores import ranking_key
from hpc_rl.spec.job import CheckpointSettings
from hpc_rl.weights.disk import cleanup
from hpc_rl.weights.disk.kept import KeptWeights


class Checkpoints:
    """Names checkpoints, commits them once every rank has written, and deletes old ones.

    The `keep_` methods fill exports/, best/ and final/. They block, so they belong in a thread.
    """

    def __init__(
        self,
        run: RunDir,
        recorder: JournalRecorder,
        settings: CheckpointSettings,
        kept: KeptWeights,
        usage: Usage,
    ) -> None:
        self._run = run
        self._event = recorder.event
        self._journal = recorder.journal
        self._ledger = recorder.journal.ledger
        self._settings = settings
        self._kept = kept
        self._usage = usage
        self._serial = 0
        self._saved_at = time.monotonic()
        # By name, the checkpoints being written: their steps, and how many ranks have finished.
        self._saving: dict[str, int] = {}
        self._shares: Counter[str] = Counter()
        # By the name of a folder in checkpoints/: whether this run wrote it.
        self._is_own = {checkpoint.folder: True for checkpoint in self._ledger.checkpoints}

    def note_restored(self, checkpoint: Checkpointed | None, damaged: dict[str, str]) -> None:
        step, ledger = checkpoint.step if checkpoint else 0, self._ledger
        if step < ledger.released:
            raise RunError(
                f"No whole checkpoint is left: {'; '.join(damaged.values())}. "
                "Restore one from a backup, or start a new run from exported weights."
            )
        for folder, reason in damaged.items():
            self._journal.append(records.CheckpointDropped(folder))
            self._event("checkpoint_damaged", folder=folder, reason=reason)
        if step or ledger.batched:
            self._event("resumed", step=step, replay=ledger.batched - step)

    def is_due(self, step: int) -> bool:
        since_last = time.monotonic() - self._saved_at
        settings = self._settings
        if settings.interval is None:
            settings = replace(settings, interval=schedule.best_interval(self._ledger, self._usage))
        return schedule.checkpoint_due(step, settings, self._ledger, since_last)

    def lacks(self, step: int) -> bool:
        """Whether the step has no checkpoint yet, and none on its way."""
        saved = self._ledger.checkpoints[-1].step if self._ledger.checkpoints else 0
        return step > saved and step not in self._saving.values()

    async def begin(self, step: int) -> str:
        """Make the draft folder into which the ranks write. Returns the checkpoint's name."""
        self._serial += 1
        name = checkpoint_name(step, self._journal.incarnation, self._serial)
        self._saving[name], self._saved_at = step, time.monotonic()
        await asyncio.to_thread(make_folder, self._run.checkpoints / draft_name(name))
        return name

    async def add_share(self, checkpoint: Checkpointed, ranks: int, dispatcher: Dispatcher) -> None:
        """One rank has written its share. Returns when all have, and the checkpoint counts."""
        name = checkpoint.folder
        self._shares[name] += 1
        if self._shares[name] < ranks:
            await dispatcher.wait_until(lambda: name not in self._saving)
            return
        await asyncio.to_thread(self._rename_draft, name)
        self._record(checkpoint)
        await dispatcher.commit()
        self._event("checkpoint", step=checkpoint.step, seconds=checkpoint.seconds)
        self._saved_at = time.monotonic()
        await self._delete_old()
        del self._saving[name], self._shares[name]

    def delete_drafts(self) -> None:
        cleanup.delete_if_current(cleanup.drafts(self._run), self._journal.check_current)

    def keep_export(self, weights: Weights) -> None:
        self._kept.add_export(self._folder_of(weights), weights.version)

    def keep_if_best(self, weights: Weights, result: Evaluated) -> None:
        if not self._settings.keep_best or result.metrics.get("reward") is None:
            return
        # Weights that have lost a file since they were evaluated can't be kept.
        with suppress(FileNotFoundError):
            self._kept.add_best(self._folder_of(weights), result.step, result.metrics)
        rollouts, lowest = int(result.metrics["count"] or 1), self._ledger.lowest
        rank = partial(ranking_key, rollouts=rollouts, lowest=lowest)
        self._kept.trim_best(self._settings.keep_best, rank)

    def keep_final(self, weights: Weights) -> None:
        self._kept.put_final(self._folder_of(weights), weights.version)

    def _folder_of(self, weights: Weights) -> Path:
        self._journal.check_current()
        return self._run.weights / weights.folder

    def _rename_draft(self, name: str) -> None:
        self._journal.check_current()
        draft = self._run.checkpoints / draft_name(name)
        sync(draft)
        draft.rename(self._run.checkpoints / name)
        sync(self._run.checkpoints)

    def _record(self, checkpoint: Checkpointed) -> None:
        self._journal.append(checkpoint)
        self._is_own[checkpoint.folder] = True
        if surplus := self._ledger.checkpoints[: -self._settings.keep]:
            for old in surplus:
                self._journal.append(records.CheckpointDropped(old.folder))
            # Until one is dropped, the starting model is the checkpoint to fall back on.
            self._journal.append(records.BatchesReleased(self._ledger.checkpoints[0].step))

    async def _delete_old(self) -> None:
        """Delete dropped checkpoints, and the journal's groups that only they needed."""
        kept = {checkpoint.folder for checkpoint in self._ledger.checkpoints}
        find_group_files = self._journal.find_spent_files(self._settings.keep_rollouts)

        def delete() -> None:
            present = entries_matching(self._run.checkpoints, CHECKPOINT_NAME)
            names = [folder.name for folder in present if folder.name not in kept]
            if unknown := [name for name in names if name not in self._is_own]:
                own = written_by_run(self._journal.folder, unknown)
                self._is_own |= {name: name in own for name in unknown}
            folders = [self._run.checkpoints / name for name in names if self._is_own[name]]
            cleanup.delete_if_current(folders + find_group_files(), self._journal.check_current)

        await asyncio.to_thread(delete)
