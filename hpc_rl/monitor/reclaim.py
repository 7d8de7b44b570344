"""`hpc-rl gc`: the files that an ended run doesn't need to be resumed, exported or audited."""

import time
from pathlib import Path

from hpc_rl.cluster.executors import LIVE_PHASES
from hpc_rl.cluster.reconcile import Reconciler
from hpc_rl.errors import RunError
from hpc_rl.fs.atomic import entries_matching
from hpc_rl.host.owner import as_owner
from hpc_rl.monitor.listing import READ_TIMEOUT_SECONDS
from hpc_rl.rundir.checkpoints import CHECKPOINT_NAME, find_damage, written_by_run
from hpc_rl.rundir.journal.segments import read_tail
from hpc_rl.rundir.layout import RunDir
from hpc_rl.weights.disk import cleanup

# For checking and deleting terabytes.
_DELETING_SECONDS = 6 * 3600

# What can be deleted from one run: bytes, by path within the run.
Reclaimable = dict[str, int]


def find_reclaimable(path: Path, least_age: float) -> Reclaimable:
    """Raises OwnerCallFailed, as `delete_reclaimable` does."""

    def find() -> Reclaimable:
        run = RunDir.open(path)
        unneeded = _reclaimable_paths(run, least_age)
        return {str(each.relative_to(run.path)): _size(each) for each in unneeded}

    return as_owner(RunDir(path).state_folder, find, Reclaimable, READ_TIMEOUT_SECONDS)


def delete_reclaimable(path: Path, listed: Reclaimable, least_age: float) -> Reclaimable:
    """Deletes those of the listed paths that are still not needed, and returns them."""

    def delete() -> Reclaimable:
        run = RunDir.open(path)
        kept = read_tail(run.journal).ledger.checkpoints
        if kept and (fault := find_damage(run.checkpoints / kept[-1].folder)):
            raise RunError(f"Its last checkpoint is damaged, so everything is kept: {fault}")
        # A resume has to wait until the check and the deletion are done.
        with Reconciler(run).exclusive():
            unneeded = _reclaimable_paths(run, least_age)
            gone = {name: size for name, size in listed.items() if run.path / name in unneeded}
            cleanup.delete([run.path / name for name in gone])
        return {name: n for name, n in gone.items() if not _is_left(run.path / name)}

    return as_owner(RunDir(path).state_folder, delete, Reclaimable, _DELETING_SECONDS)


def _reclaimable_paths(run: RunDir, least_age: float) -> list[Path]:
    """A run whose jobs have all died has no ending, and cron may be about to revive it."""
    if not run.state.read().ending or time.time() - run.state.changed_at() < least_age:
        return []
    if not (unneeded := _unneeded_paths(run)):
        return []
    jobs = Reconciler(run).take_snapshot().seen.values()
    return [] if any(job.phase in LIVE_PHASES for job in jobs) else unneeded


def _unneeded_paths(run: RunDir) -> list[Path]:
    """Only what the run wrote: a person may have put their own files beside it, or into it."""
    ledger, unneeded = read_tail(run.journal).ledger, []
    present = [folder.name for folder in entries_matching(run.checkpoints, CHECKPOINT_NAME)]
    if ledger.checkpoints and (last := ledger.checkpoints[-1].folder) in present:
        # A later one than the journal knows of would mean that the journal is damaged.
        older = {name for name in present if name < last}
        own = older & {checkpoint.folder for checkpoint in ledger.checkpoints}
        own |= written_by_run(run.journal, older - own) if older - own else set()
        unneeded += [run.checkpoints / name for name in sorted(own)]
    if not ledger.evaluations:
        unneeded += cleanup.published(run)
    unneeded += cleanup.drafts(run)
    return [each for each in unneeded if _is_left(each) and not each.parent.is_symlink()]


def _is_left(path: Path) -> bool:
    """Whether it is still there. A folder that has only a user's files doesn't count."""
    return bool(cleanup.files_in(path)) or (path.is_dir() and not any(path.iterdir()))


def _size(path: Path) -> int:
    """A file that final/ or best/ links to as well frees nothing."""
    found = map(Path.lstat, cleanup.files_in(path))
    return sum(each.st_size for each in found if each.st_nlink == 1)
