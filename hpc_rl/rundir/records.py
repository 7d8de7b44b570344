"""What the journal records. Stored: add fields with defaults, and rename nothing."""

from typing import Literal

from msgspec import Struct

from hpc_rl.stats import Figures, Stats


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


class Probe(Struct, frozen=True):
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
    probe: Probe | None = None


class Extent(Struct, frozen=True, array_like=True):
    """Where a group's data lies, relative to the journal's folder."""

    file: str
    offset: int
    size: int
    checksum: int


class _Record(Struct, frozen=True, array_like=True):
    pass


class Issued(_Record, frozen=True, tag="Issued"):
    task: Task
    replica: int
    version: int


class Finished(_Record, frozen=True, tag="Finished"):
    task: Task
    version: int
    cost: int
    data: Extent


class Scored(_Record, frozen=True, tag="Scored"):
    """An evaluation's task has finished."""

    task: Task
    stats: Stats


class Lost(_Record, frozen=True, tag="Lost"):
    """The task is to be issued again. `failed` blames the task, and not its replica."""

    task: Task
    failed: bool = False


class Rejected(_Record, frozen=True, tag="Rejected"):
    task: Task
    reason: str


class Batched(_Record, frozen=True, tag="Batched"):
    step: int
    tasks: list[Task]


class Published(_Record, frozen=True, tag="Published"):
    weights: Weights
    # No task is issued with a version below this one any more.
    oldest: int


class Trained(_Record, frozen=True, tag="Trained"):
    step: int
    figures: Figures


class Skipped(_Record, frozen=True, tag="Skipped"):
    """Updates of the step were not applied. Its batch counts as trained all the same."""

    step: int
    reason: str


class Replaced(_Record, frozen=True, tag="Replaced"):
    """Other weights were loaded as this step's. What older ones made or are making is void."""

    step: int


class InputsTaken(_Record, frozen=True, tag="InputsTaken"):
    """From the step after this one, the run has the code and data that this folder holds."""

    step: int
    folder: str


class EvaluationOpened(_Record, frozen=True, tag="EvaluationOpened"):
    weights: Weights
    count: int


class Evaluated(_Record, frozen=True, tag="Evaluated"):
    step: int
    figures: Figures


class Checkpointed(_Record, frozen=True, tag="Checkpointed"):
    step: int
    folder: str
    seconds: float


class CheckpointDropped(_Record, frozen=True, tag="CheckpointDropped"):
    folder: str


class Released(_Record, frozen=True, tag="Released"):
    """No kept checkpoint needs the batches up to this step for a replay."""

    step: int


class Summed(_Record, frozen=True, tag="Summed"):
    """The callbacks' lifetime sums."""

    sums: dict[str, float]


Record = (
    Issued
    | Finished
    | Scored
    | Lost
    | Rejected
    | Batched
    | Published
    | Trained
    | Skipped
    | Replaced
    | InputsTaken
    | EvaluationOpened
    | Evaluated
    | Checkpointed
    | CheckpointDropped
    | Released
    | Summed
)
