"""The types of the journal's records.

They are stored by tag and by the position of each field. So keep every tag, and add fields only at
the end, with defaults.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from hpc_rl.stats import MetricValues, Stats


class Task(Struct, frozen=True, array_like=True, omit_defaults=True):
    """One prompt, or one request for environment steps, for training or for an evaluation."""

    # Counts the run's training tasks from 0. In an evaluation it counts that evaluation's.
    id: int
    # The row of the training or evaluation data.
    item: int
    # The step whose weights are evaluated, or None for training.
    eval_step: int | None = None
    # For a task from a user's script: everything that the actor needs to know about it.
    request: bytes = b""

    def __str__(self) -> str:
        if self.eval_step is None:
            return f"task {self.id}"
        return f"task {self.id} of the evaluation at step {self.eval_step}"


# How a version is published. Only a whole folder can be loaded by itself.
Form = Literal["whole", "delta", "adapter", "broadcast"]


class LogprobProbe(Struct, frozen=True):
    """The trainer's log-probabilities of a fixed input, which a replica must reproduce."""

    logprobs: tuple[float, ...]
    precision: str


class Weights(Struct, frozen=True, omit_defaults=True):
    """One publication of a version of the weights.

    A replayed step need not be bit-equal on a GPU, so the version alone does not identify them.
    """

    version: int
    # The checksum of their first publication, even if they are published again in another form.
    checksum: str
    # Names this publication. A broadcast has the name, but no folder.
    folder: str
    form: Form = "whole"
    # The checksum of what this publication holds.
    seal: str = ""
    # The whole folder at which a delta's chain begins.
    anchor: str = ""
    probe: LogprobProbe | None = None


class Extent(Struct, frozen=True, array_like=True):
    """The place of a group's data, in a file relative to the journal's folder."""

    file: str
    offset: int
    size: int
    checksum: int


class GroupSummary(Struct, frozen=True, array_like=True):
    """What the journal keeps of a language job's group when its samples have been cleared."""

    # Its place in the run's rows, from 0.
    row: int
    dataset: str
    rollouts: int
    # How many of the rollouts were cut off, and the length of the longest response.
    truncated: int
    longest: int
    # Of the rollouts' rewards. The mean is None where nothing is scored.
    mean: float | None = None
    low: float = 0.0
    high: float = 0.0
    std: float = 0.0
    # Whether the rewards differ, if only in the turns that earned them.
    is_mixed: bool = False


RejectionCause = Literal["filter", "workflow", "error", "timeout"]


class _JournalRecord(Struct, frozen=True, array_like=True):
    """The base of all records."""


class IssuedTask(_JournalRecord, frozen=True, tag="Issued"):
    """A task was given to a replica that holds `version`."""

    task: Task
    replica: int
    version: int


class SavedProgress(_JournalRecord, frozen=True, tag="Progress"):
    """What a running task has made so far, in place of its earlier progress. None drops that.

    From now on the task keeps its place in the admission window, and `version`, even if it is lost.
    """

    task: Task
    version: int
    data: Extent | None
    # Such progress is dropped as it is given out.
    is_single_use: bool = False


class FinishedTask(_JournalRecord, frozen=True, tag="Finished"):
    """A training task's group arrived. `version` is that of its oldest token."""

    task: Task
    version: int
    cost: int
    data: Extent
    summary: GroupSummary | None = None


class ScoredTask(_JournalRecord, frozen=True, tag="Scored"):
    """An evaluation's task finished."""

    task: Task
    stats: Stats
    data: Extent | None = None
    summary: GroupSummary | None = None


class LostTask(_JournalRecord, frozen=True, tag="Lost"):
    """A task must be issued again. `failed` means that it, and not its replica, was at fault."""

    task: Task
    failed: bool = False
    timed_out: bool = False


class RejectedTask(_JournalRecord, frozen=True, tag="Rejected"):
    """A task gave nothing to train on, and is not tried again."""

    task: Task
    reason: str
    cause: RejectionCause | None = None
    # Only a filter leaves a group.
    data: Extent | None = None
    summary: GroupSummary | None = None


class TasksRested(_JournalRecord, frozen=True, tag="Rested"):
    """The curriculum passed over the task `first` and those after it, which have these rows."""

    first: int
    rows: list[int]


class Batched(_JournalRecord, frozen=True, tag="Batched"):
    """These tasks' groups were chosen as a step's batch."""

    step: int
    tasks: list[Task]


class Published(_JournalRecord, frozen=True, tag="Published"):
    """A version of the weights is ready for the replicas."""

    weights: Weights
    # From now on, no task is issued with a version below this one.
    oldest: int


class Trained(_JournalRecord, frozen=True, tag="Trained"):
    """A step was trained, with these metrics."""

    step: int
    metrics: MetricValues


class UpdateSkipped(_JournalRecord, frozen=True, tag="Skipped"):
    """Updates of a step were not applied. Its batch still counts as trained."""

    step: int
    reason: str


class WeightsReplaced(_JournalRecord, frozen=True, tag="Replaced"):
    """Other weights were loaded at this step. Groups from the older ones must not be trained."""

    step: int


class InputsAccepted(_JournalRecord, frozen=True, tag="InputsTaken"):
    """After this step, the run uses the code and data that this folder holds."""

    step: int
    folder: str


class SettingsChanged(_JournalRecord, frozen=True, tag="SettingsChanged"):
    """The steps after this one use that revision of the settings. The run's state holds them."""

    step: int
    revision: int
    # For people. It names no private value.
    description: str
    # The groups that were not yet in a batch are made again.
    remakes_groups: bool = False
    # Earlier groups say little of what a prompt's rollouts will earn from now on.
    changes_rollouts: bool = False


class EvaluationOpened(_JournalRecord, frozen=True, tag="EvaluationOpened"):
    """An evaluation of `count` tasks began."""

    weights: Weights
    count: int


class Evaluated(_JournalRecord, frozen=True, tag="Evaluated"):
    """An evaluation ended, with these metrics."""

    step: int
    metrics: MetricValues


class Checkpointed(_JournalRecord, frozen=True, tag="Checkpointed"):
    """A checkpoint was completely written."""

    step: int
    folder: str
    seconds: float


class CheckpointDropped(_JournalRecord, frozen=True, tag="CheckpointDropped"):
    """A checkpoint is no longer kept."""

    folder: str


class BatchesReleased(_JournalRecord, frozen=True, tag="Released"):
    """No kept checkpoint needs the batches up to this step for a replay."""

    step: int


class CallbackSums(_JournalRecord, frozen=True, tag="Summed"):
    """The callbacks' sums over the whole run."""

    sums: dict[str, float]


# The records that may point at a group's data.
TaskOutcome = FinishedTask | ScoredTask | RejectedTask
RecordWithData = TaskOutcome | SavedProgress
Record = (
    IssuedTask
    | SavedProgress
    | FinishedTask
    | ScoredTask
    | LostTask
    | RejectedTask
    | TasksRested
    | Batched
    | Published
    | Trained
    | UpdateSkipped
    | WeightsReplaced
    | InputsAccepted
    | SettingsChanged
    | EvaluationOpened
    | Evaluated
    | Checkpointed
    | CheckpointDropped
    | BatchesReleased
    | CallbackSums
)


def revision_at(step: int, changes: Sequence[SettingsChanged]) -> int:
    """The revision of the settings with which a step is trained."""
    return next((change.revision for change in reversed(changes) if change.step < step), 0)
