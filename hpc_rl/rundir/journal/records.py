"""What the journal records. Stored: add fields with defaults, and rename nothing."""

from typing import Literal

from msgspec import Struct

from hpc_rl.stats import MetricValues, Stats


class Task(Struct, frozen=True, array_like=True, omit_defaults=True):
    # Counts the run's training tasks from 0. In an evaluation it counts that evaluation's.
    id: int
    # The row of the training or evaluation data.
    item: int
    # The step whose weights are evaluated, or None for training.
    eval_step: int | None = None
    # Where a user's script gives the task, all that the actor needs to know of it.
    request: bytes = b""

    def __str__(self) -> str:
        if self.eval_step is None:
            return f"task {self.id}"
        return f"task {self.id} of the evaluation at step {self.eval_step}"


# How a version is published. Only a whole folder is a model by itself.
Form = Literal["whole", "delta", "adapter", "broadcast"]


class LogprobProbe(Struct, frozen=True):
    """What the trainer made of a fixed input."""

    logprobs: tuple[float, ...]
    precision: str


class Weights(Struct, frozen=True, omit_defaults=True):
    """A replayed step need not be bit-equal on a GPU, so the number alone names no weights."""

    version: int
    # That of their first publication, also when they are published again in another form.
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
    """Where a group's data lies, relative to the journal's folder."""

    file: str
    offset: int
    size: int
    checksum: int


class _JournalRecord(Struct, frozen=True, array_like=True):
    pass


class IssuedTask(_JournalRecord, frozen=True, tag="Issued"):
    task: Task
    replica: int
    version: int


class FinishedTask(_JournalRecord, frozen=True, tag="Finished"):
    task: Task
    version: int
    cost: int
    data: Extent


class ScoredTask(_JournalRecord, frozen=True, tag="Scored"):
    """An evaluation's task has finished."""

    task: Task
    stats: Stats


class LostTask(_JournalRecord, frozen=True, tag="Lost"):
    """The task is to be issued again. `failed` blames the task, and not its replica."""

    task: Task
    failed: bool = False


class RejectedTask(_JournalRecord, frozen=True, tag="Rejected"):
    task: Task
    reason: str


class Batched(_JournalRecord, frozen=True, tag="Batched"):
    step: int
    tasks: list[Task]


class Published(_JournalRecord, frozen=True, tag="Published"):
    weights: Weights
    # No task is issued with a version below this one any more.
    oldest: int


class Trained(_JournalRecord, frozen=True, tag="Trained"):
    step: int
    figures: MetricValues


class UpdateSkipped(_JournalRecord, frozen=True, tag="Skipped"):
    """Updates of the step were not applied. Its batch counts as trained all the same."""

    step: int
    reason: str


class WeightsReplaced(_JournalRecord, frozen=True, tag="Replaced"):
    """Other weights were loaded as this step's. What older ones made or are making is void."""

    step: int


class InputsAccepted(_JournalRecord, frozen=True, tag="InputsTaken"):
    """From the step after this one, the run has the code and data that this folder holds."""

    step: int
    folder: str


class EvaluationOpened(_JournalRecord, frozen=True, tag="EvaluationOpened"):
    weights: Weights
    count: int


class Evaluated(_JournalRecord, frozen=True, tag="Evaluated"):
    step: int
    figures: MetricValues


class Checkpointed(_JournalRecord, frozen=True, tag="Checkpointed"):
    step: int
    folder: str
    seconds: float


class CheckpointDropped(_JournalRecord, frozen=True, tag="CheckpointDropped"):
    folder: str


class BatchesReleased(_JournalRecord, frozen=True, tag="Released"):
    """No kept checkpoint needs the batches up to this step for a replay."""

    step: int


class CallbackSums(_JournalRecord, frozen=True, tag="Summed"):
    """The callbacks' lifetime sums."""

    sums: dict[str, float]


Record = (
    IssuedTask
    | FinishedTask
    | ScoredTask
    | LostTask
    | RejectedTask
    | Batched
    | Published
    | Trained
    | UpdateSkipped
    | WeightsReplaced
    | InputsAccepted
    | EvaluationOpened
    | Evaluated
    | Checkpointed
    | CheckpointDropped
    | BatchesReleased
    | CallbackSums
)
