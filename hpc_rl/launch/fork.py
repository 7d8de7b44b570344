"""`hpc-rl fork`: a new run that goes on from a step of another, and needs nothing more of it."""

import os
import shutil
import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from hpc_rl.cluster.slurm.options import start_conditions
from hpc_rl.errors import BadInput
from hpc_rl.fs.atomic import entries_matching, link_or_copy, make_parents, remove, staged
from hpc_rl.launch import lifecycle
from hpc_rl.launch.changes import outdated_roles, revise
from hpc_rl.launch.inputs import Show
from hpc_rl.rollout.controller.training.schedule import is_last
from hpc_rl.rundir.checkpoints import checkpoint_files, checkpoint_name
from hpc_rl.rundir.journal.inherit import JournalSurvey, inherit
from hpc_rl.rundir.journal.records import Checkpointed, SettingsChanged, revision_at
from hpc_rl.rundir.journal.segments import read_tail
from hpc_rl.rundir.journal.writer import Journal
from hpc_rl.rundir.layout import INPUTS_NAME, RunDir
from hpc_rl.rundir.metrics import MetricsWriter
from hpc_rl.rundir.state import State
from hpc_rl.spec.checks.job import safe_name
from hpc_rl.spec.job import Job
from hpc_rl.spec.overrides import differences, override
from hpc_rl.spec.revisions import (
    INPUT_KEYS,
    ROLLOUT_KEYS,
    TASK_KEYS,
    among,
    describe_changes,
    with_learning_of,
)

# The incarnation under which a fork has what it inherits.
_INHERITED = 0
# After a change to any other key, the parent's rollouts still show what the fork's will earn.
_ROLLOUT_SHAPING = {*ROLLOUT_KEYS, *INPUT_KEYS, *TASK_KEYS} - {"seed", "trainer.batch_size"}


def fork(
    parent: RunDir,
    path: str | os.PathLike[str],
    step: int | None = None,
    overrides: Sequence[str] = (),
    *,
    accept_changes: bool = False,
    show: Show = lifecycle.to_stderr,
) -> RunDir:
    """Make the run, which appears whole or not at all, and submit it. The parent is only read."""
    run = RunDir(path)
    _check_folders(parent, run)
    point = _ForkPoint(parent, step)
    job = point.job_with(safe_name(run.path.name), overrides)
    try:
        run.path.parent.mkdir(parents=True, exist_ok=True)
        with staged(run.path) as folder:
            draft = RunDir(folder)
            draft.make_folders()
            state = point.fill(draft, job, accept_changes, show)
            draft.state.create(state.moved_to(run.path))
    except FileNotFoundError:
        raise BadInput(
            f"{parent.path} has just deleted what step {point.step} needs. Choose a later step."
        ) from None
    except OSError as error:
        raise BadInput(f"{run.path} can't be made: {error.strerror}.") from None
    lifecycle.write_job_file(run)
    replay = f", after replaying {point.step - point.saved} step(s)" * (point.step > point.saved)
    show(f"{job.name} goes on from step {point.step} of {parent.path}{replay}.")
    if state.steps == point.step:
        show("That is its last step. To train further, raise trainer.steps with `hpc-rl resume`.")
    elif is_last(point.step, state, read_tail(run.journal).ledger):
        show("That step reached trainer.stop_at_reward. To train further, raise it with `resume`.")
    has_own_conditions = start_conditions(job) != start_conditions(point.base)
    lifecycle.submit_new(run, show, partial(remove, run.path), has_own_conditions)
    return run


class _ForkPoint:
    """A step of the parent, with what leads to it."""

    def __init__(self, parent: RunDir, step: int | None) -> None:
        self._parent = parent
        self._survey = survey = JournalSurvey(
            parent.journal,
            lambda each: bool(checkpoint_files(parent.checkpoints / each.folder).names),
        )
        # After the journal, so that it has every revision that the journal names.
        self._state = state = parent.state.read()
        self.step = _chosen_step(parent, survey.reachable(), step)
        self._checkpoint = survey.checkpoint_for(self.step)
        # The step from which the fork replays.
        self.saved = self._checkpoint.step if self._checkpoint else 0
        following = revision_at(self.step + 1, survey.changes) if self.step < survey.trained else -1
        # The job with which the parent went on from here.
        self.base = with_learning_of(state.job, state.revisions[following].job)

    def job_with(self, name: str, overrides: Sequence[str]) -> Job:
        job = override(replace(self.base, name=name), overrides)
        outdated_roles(self._parent, self._state.job, job, "fork")
        if job.trainer.epochs and job.trainer.batch_size != self.base.trainer.batch_size:
            raise BadInput(
                "With another trainer.batch_size, the steps of an epoch can't be counted. "
                "Add trainer.epochs=null trainer.steps=N."
            )
        lifecycle.check_startable(job, lifecycle.origin_now(self._state), attached=False)
        return job

    def fill(self, draft: RunDir, job: Job, accept_changes: bool, show: Show) -> State:
        """Give the folder all but its state, which is returned. Large files are hard links."""
        parent = self._state
        keys = [key for key in differences(self.base, job) if key != "data.curriculum"]
        changes_rollouts = bool(accept_changes or among(keys, _ROLLOUT_SHAPING))
        # A fork that inherits no step measures its own start.
        evaluated = {n for n in self._survey.evaluated if self.step and n <= self.step}
        with closing(Journal(draft.journal, _INHERITED)) as journal:
            checkpoint = self._link_checkpoint(draft)
            inherit(self._parent.journal, journal, self.step, self.saved, evaluated)
            if checkpoint:
                journal.append(checkpoint)
            journal.prepare_commit()()
            for folder in entries_matching(self._parent.inputs, INPUTS_NAME):
                shutil.copytree(folder, draft.inputs / folder.name, copy_function=link_or_copy)
            inputs = replace(parent.inputs, inherited_seed=parent.inputs.first_seed(parent.job))
            old = replace(parent, inputs=inputs, accepted=None).moved_to(draft.path)
            new, _ = revise(draft, old, job, "fork", accept_changes, show)
            edited = [
                f"edited {Path(file).name}"
                for file in old.revisions[-1].edited_in(new.revisions[-1])
            ]
            words = [f"forked from {parent.job.name}", *describe_changes(self.base, job), *edited]
            revision, description = len(old.revisions), ", ".join(words)
            journal.append(
                SettingsChanged(self.step, revision, description, True, changes_rollouts)
            )
            journal.prepare_commit()()
            with closing(MetricsWriter(draft, journal.ledger)) as results:
                event = {"event": "settings_changed", "step": self.step, "changes": description}
                results.events.append({"time": time.time(), **event})
        return replace(
            lifecycle.unsubmitted_state(new.job),
            inputs=new.inputs,
            steps=new.steps,
            origin=lifecycle.origin_now(parent),
            copies=new.copies,
            checksums=new.checksums,
            earlier=old.revisions,
        )

    def _link_checkpoint(self, draft: RunDir) -> Checkpointed | None:
        """The fork's trainer verifies it. That would take too long on a login node."""
        if not self._checkpoint:
            return None
        source = self._parent.checkpoints / self._checkpoint.folder
        target = draft.checkpoints / checkpoint_name(self.saved, _INHERITED, 1)
        target.mkdir()
        if not (names := checkpoint_files(source).names):
            raise FileNotFoundError(source)
        for name in names:
            link_or_copy(source / name, make_parents(target, name))
        return replace(self._checkpoint, folder=target.name)


def _check_folders(parent: RunDir, run: RunDir) -> None:
    if not parent.state.read().steps:
        raise BadInput(f"{parent.path} belonged to a RolloutController, and has no steps to fork.")
    if not os.access(parent.inputs, os.R_OK):
        raise BadInput(
            f"Only the owner of {parent.path} can fork it, which needs its code and data."
        )
    if "=" in run.path.name:
        raise BadInput(f"{run.path.name} is a setting. Name the new run's folder before it.")
    is_empty = run.path.is_dir() and not run.path.is_symlink() and not any(run.path.iterdir())
    if os.path.lexists(run.path) and not is_empty:
        raise BadInput(f"{run.path} is in the way, and is never overwritten. Name a new folder.")
    if run.path.resolve().is_relative_to(parent.path.resolve()):
        raise BadInput(f"{run.path} is inside {parent.path}. Name a folder beside it.")


def _chosen_step(parent: RunDir, reachable: list[range], step: int | None) -> int:
    if step is None and reachable:
        return reachable[-1][-1]
    if step is not None and any(step in each for each in reachable):
        return step
    spans = [f"{each[0]} to {each[-1]}" if each[1:] else str(each[0]) for each in reachable]
    raise BadInput(
        f"{parent.path} can't be forked{f' at step {step}' * (step is not None)}. The steps that "
        f"its checkpoints and its journal reach are: {', '.join(spans) or 'none'}. To reach "
        "further back in another run, raise checkpoint.keep or checkpoint.keep_rollouts."
    )
