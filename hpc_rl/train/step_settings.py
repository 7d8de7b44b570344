"""The settings of each step: a replay uses those with which the step was first trained."""

from contextlib import nullcontext

from msgspec.structs import replace

from hpc_rl.rollout.protocol.requests import JoinReply
from hpc_rl.rundir.journal.records import revision_at
from hpc_rl.rundir.state import Revision
from hpc_rl.spec.imports import using_copies
from hpc_rl.spec.job import Job
from hpc_rl.spec.revisions import with_learning_of
from hpc_rl.train.learner import Learner


class StepSettings:
    """Gives the learner the revision of the settings that the journal names for its next step."""

    def __init__(self, job: Job, revisions: list[Revision], joined: JoinReply) -> None:
        self._job = job
        self._revisions = revisions
        self._changes = joined.changes
        self._oldest = revision_at(joined.released + 1, joined.changes)
        self._in_use: int | None = None

    def job_to_build(self) -> Job:
        """It has a reference model if any step that may be replayed needs one."""
        kl_weight = max(each.job.trainer.kl_weight for each in self._revisions[self._oldest :])
        return replace(self._job, trainer=replace(self._job.trainer, kl_weight=kl_weight))

    def apply(self, learner: Learner) -> None:
        number = revision_at(learner.step + 1, self._changes)
        if number != self._in_use:
            revision, self._in_use = self._revisions[number], number
            # The user's loss and advantage function are imported in here.
            are_current = revision.copies.items() <= self._revisions[-1].copies.items()
            with nullcontext() if are_current else using_copies(revision.copies):
                learner.use_settings(with_learning_of(self._job, revision.job))
