"""`hpc-rl export`: a saved step's weights, in the form that `final/` has."""

import os
import shutil
from pathlib import Path

from hpc_rl.errors import BadInput
from hpc_rl.fs.atomic import staged
from hpc_rl.fs.private import PRIVATE_FOLDER
from hpc_rl.roles.family import family_of
from hpc_rl.roles.process_setup import apply_run_settings
from hpc_rl.rundir.checkpoints import find_damage
from hpc_rl.rundir.journal.segments import read_tail
from hpc_rl.rundir.layout import RunDir
from hpc_rl.weights.disk.kept import KeptWeights, has_private_weights


def export(run: RunDir, target: Path, step: int | None = None) -> int:
    """From a checkpoint, or from weights that the run has kept. Returns the step."""
    if target.is_file() or (target.is_dir() and any(target.iterdir())):
        raise BadInput(f"{target} is in the way, and will not be overwritten. Name a new folder.")
    kept = KeptWeights(run).by_step()
    checkpoints = {
        c.step: run.checkpoints / c.folder for c in read_tail(run.journal).ledger.checkpoints
    }
    steps = sorted({*kept, *checkpoints})
    if not steps or step not in (None, *steps):
        have = f"It has steps {', '.join(map(str, steps))}." if steps else "It has saved none yet."
        raise BadInput(
            f"{run.path} has no weights{'' if step is None else f' of step {step}'}. {have}"
        )
    step = steps[-1] if step is None else step
    target = target.absolute()
    target.parent.mkdir(parents=True, exist_ok=True)
    with staged(target) as draft:
        if step in kept:
            shutil.copytree(kept[step], draft)
        else:
            _convert(run, checkpoints[step], draft)
    return step


def _convert(run: RunDir, checkpoint: Path, target: Path) -> None:
    if not os.access(run.inputs, os.R_OK):
        raise BadInput(
            f"Only the owner of {run.path} can export a checkpoint, which needs the run's code and "
            "settings. Ask them, or name a step that is in exports/ or best/ with --step."
        )
    if fault := find_damage(checkpoint):
        raise BadInput(f"That checkpoint is damaged: {fault}. Choose another with --step.")
    from hpc_rl.train.checkpoint_files import SavedValues
    from hpc_rl.weights.buckets import write_export

    state = run.state.read()
    apply_run_settings(state)
    job = state.job
    objective = family_of(job).build_for_export(job, state.inputs)
    values = SavedValues(objective, checkpoint)
    target.mkdir(PRIVATE_FOLDER if has_private_weights(job) else 0o777)
    write_export(objective.export()._replace(sharding=values), target, job.weights.bucket_size)
