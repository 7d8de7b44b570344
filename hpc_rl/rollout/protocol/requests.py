"""What the trainer's ranks ask of the controller, and its replies.

Every rank makes the same requests in the same order. The controller acts on rank 0's and gives
all ranks that one answer, so they agree without a collective. Only rank 0 sends an `FromRankZero`.
Each rank also has couriers, with connections of their own, which send `FromBackground`s.
"""

from typing import Any, Literal

from hpc_rl.rollout.protocol.messages import Message
from hpc_rl.rundir.journal.records import Checkpointed, Evaluated, Form, LogprobProbe
from hpc_rl.stats import MetricValues
from hpc_rl.weights.broadcast.group_spec import GroupSpec, StoreAddress


class Join(Message, frozen=True):
    rank: int
    ranks: int
    # The controller's address that this rank reached, if it is on another host.
    dialled: str | None
    # Where rank 0 hosts torch's rendezvous.
    store_port: int = 0


class Restored(Message, frozen=True):
    checkpoint: Checkpointed | None
    # What is wrong with each newer checkpoint, by its folder.
    damaged: dict[str, str]


class GetBatch(Message, frozen=True):
    step: int
    # Seconds to wait for the batch. None is for as long as it takes.
    patience: float | None


class BeginPublish(Message, frozen=True):
    """Ask how to publish a version."""

    version: int
    # How the trainer would by itself.
    form: Form
    # They are the weights that it published last.
    again: bool = False
    ranks: int = 1
    store_address: StoreAddress | None = None


class SharePublished(Message, frozen=True):
    """One rank's share of a publication has been written or sent."""

    checksums: dict[str, str]
    deltas: list[str] = []
    size: int = 0
    probe: LogprobProbe | None = None


class BackgroundFailure(Message, frozen=True):
    error: str


class ReportStep(Message, frozen=True):
    step: int
    # None where the trainer starts at this step, and has not just trained it.
    figures: MetricValues | None
    # Why updates of the step were not applied, if any were not.
    skip_reason: str = ""


class Conclude(Message, frozen=True):
    """Wait for the last evaluation, and complete the run."""

    step: int


class ReplaceWeights(Message, frozen=True):
    """The trainer has loaded other weights in place of this step's, and asks for a checkpoint."""

    step: int


class Stop(Message, frozen=True):
    step: int


class ShareSaved(Message, frozen=True):
    """One rank's share is on the disk. The answer comes when all are, and the checkpoint counts."""

    checkpoint: Checkpointed
    ranks: int = 1


class Quit(Message, frozen=True):
    """The trainer has done all that it was told to, and its callbacks have returned."""


class RecordSums(Message, frozen=True):
    sums: dict[str, float]


class CallReplicas(Message, frozen=True):
    function: str
    kwargs: dict[str, Any]
    timeout: float


class WaitForReplicas(Message, frozen=True):
    """Wait until so many replicas hold the newest weights."""

    count: int
    timeout: float


FromRankZero = RecordSums | CallReplicas | WaitForReplicas
FromBackground = SharePublished | ShareSaved | BackgroundFailure
FromAllRanks = (
    Restored | GetBatch | BeginPublish | ReportStep | Conclude | ReplaceWeights | Stop | Quit
)
Request = Join | FromAllRanks | FromRankZero | FromBackground


class JoinReply(Message, frozen=True):
    incarnation: int
    # Rank 0's address and port, as other hosts reach it. None if all ranks are on one host.
    store_host: str | None
    store_port: int
    # Oldest first.
    checkpoints: list[Checkpointed]
    # The journal's last step. Those before it are replayed, and not published.
    batched: int
    sums: dict[str, float]


class PublishTarget(Message, frozen=True):
    """The answer to an `BeginPublish`."""

    folder: str
    form: Form
    # None unless replicas wait for a broadcast.
    group_spec: GroupSpec | None = None


class BatchGroup(Message, frozen=True):
    """Comes with one group of a rank's share."""


class BatchEnd(Message, frozen=True):
    """Follows the last `BatchGroup`."""


Outcome = Literal["go on", "stop", "conclude", "completed"]


class StepPlan(Message, frozen=True):
    outcome: Outcome = "go on"
    # The name of a checkpoint to write now.
    checkpoint: str | None = None
    # The line of a step that has been trained for the first time.
    figures: MetricValues | None = None
    recreated: list[int] = []
    evaluated: list[Evaluated] = []
    # Publish the same weights again, and then report once more.
    republish: bool = False


class CallResults(Message, frozen=True):
    values: dict[int, Any]
    errors: dict[int, str]


class ReplicaHealth(Message, frozen=True):
    healthy: list[int]
    # As in a verdict.
    recreated: list[int]
    # How often each replica has come back in this incarnation.
    restarts: dict[int, int]


Reply = JoinReply | PublishTarget | BatchGroup | BatchEnd | StepPlan | CallResults | ReplicaHealth
