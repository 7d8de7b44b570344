"""What the trainer's ranks ask of the controller, and its replies.

Every rank makes the same requests in the same order. The controller acts on rank 0's and gives
all ranks that one answer, so they agree without a collective. The exceptions are `FromRankZero`,
and `FromBackground` and `PrefetchBatch`, which threads send on connections of their own.
"""

from typing import Any, Literal

from hpc_rl.rollout.protocol.messages import Message
from hpc_rl.rundir.journal.records import (
    Checkpointed,
    Evaluated,
    Extent,
    Form,
    LogprobProbe,
    SettingsChanged,
)
from hpc_rl.stats import MetricValues
from hpc_rl.weights.broadcast.group_spec import GroupSpec, StoreAddress


class Join(Message, frozen=True):
    """A rank's first request. The `JoinReply` comes when all ranks have joined."""

    rank: int
    ranks: int
    # The controller's address that this rank reached, if it is on another host.
    dialled: str | None
    # Where rank 0 hosts torch's rendezvous.
    store_port: int = 0


class JoinReply(Message, frozen=True):
    """Where the ranks meet, and what they need to resume."""

    # Rank 0's address and port, as other hosts reach it. None if all ranks are on one host.
    store_host: str | None
    store_port: int
    # Oldest first.
    checkpoints: list[Checkpointed]
    # The journal's last step. Those before it are replayed, and not published.
    last_step: int
    sums: dict[str, float]
    changes: list[SettingsChanged]
    # No step up to this one will be replayed.
    released: int


class Restored(Message, frozen=True):
    """The checkpoint from which the trainer has started."""

    checkpoint: Checkpointed | None
    # What is wrong with each newer checkpoint, by its folder.
    damaged: dict[str, str]


class GetBatch(Message, frozen=True):
    """Asks for this rank's groups. If a `WaitResult` comes instead, the trainer asks again."""

    step: int
    timeout: float | None
    # The batch is divided among the data-parallel ranks.
    data_rank: int = 0
    data_ranks: int = 1
    # Groups that the rank has already. They are not sent again if they are its share.
    prefetched: list[Extent] = []


class PrefetchBatch(Message, frozen=True):
    """Asks for this rank's likely groups. None come if the step before ends first."""

    step: int
    data_rank: int
    data_ranks: int


class BatchGroup(Message, frozen=True):
    """Comes with the data of one group."""


class BatchEnd(Message, frozen=True):
    """Follows the last `BatchGroup`."""

    # Where the share's groups are in the journal.
    extents: list[Extent] = []


class WaitResult(Message, frozen=True):
    """What has ended a wait without a batch: news for callbacks, or something to do first."""

    recreated: list[int] = []
    evaluated: list[Evaluated] = []
    # A replica lacks the newest weights, and can't get them as they were published.
    republish: bool = False
    end: Literal["stopped", "completed"] | None = None
    # The name of a checkpoint to write before it stops.
    checkpoint: str | None = None


class BeginPublish(Message, frozen=True):
    """Asks for a `PublishTarget`."""

    version: int
    # The form that the trainer would choose.
    form: Form
    # They are the weights that it published last.
    again: bool = False
    ranks: int = 1
    store_address: StoreAddress | None = None


class PublishTarget(Message, frozen=True):
    """Where and in which form to publish a version."""

    # Empty if nobody needs this version.
    folder: str
    form: Form
    # None unless replicas wait for a broadcast.
    group_spec: GroupSpec | None = None
    # The version will be evaluated or exported, for which this form is not enough.
    also_whole: bool = False


class SharePublished(Message, frozen=True):
    """One rank's share of a version has been written or sent."""

    version: int
    checksums: dict[str, str]
    deltas: list[str] = []
    size: int = 0
    probe: LogprobProbe | None = None


class ReportStep(Message, frozen=True):
    """Reports a step, and asks for its `StepPlan`."""

    step: int
    # None where the trainer starts at this step, and has not just trained it.
    metrics: MetricValues | None
    # Why updates of the step were not applied, if any were not.
    skip_reason: str = ""


class StepPlan(Message, frozen=True):
    """What the trainer does after a step."""

    # The step's line in metrics.jsonl. None for a replayed step.
    metrics: MetricValues | None = None
    # The name of a checkpoint to write now.
    checkpoint: str | None = None
    is_last: bool = False


class ShareSaved(Message, frozen=True):
    """One rank's share of a checkpoint is on the disk. The answer comes when all shares are."""

    checkpoint: Checkpointed
    ranks: int = 1


class BackgroundFailure(Message, frozen=True):
    """A share of a version or a checkpoint could not be written."""

    error: str


class Finish(Message, frozen=True):
    """Waits for the last evaluation, and completes the run. The answer is a `WaitResult`."""

    step: int


class Stop(Message, frozen=True):
    """Stops before the run's end. The answer is a `WaitResult`."""

    step: int


class ReplaceWeights(Message, frozen=True):
    """The trainer has loaded other weights as this step's. The answer is a `StepPlan`."""

    step: int


class Quit(Message, frozen=True):
    """The trainer has done all that it was told to, and its callbacks have returned."""


class RecordSums(Message, frozen=True):
    """The sums that callbacks keep over the run's lifetime."""

    sums: dict[str, float]


class CallReplicas(Message, frozen=True):
    """Runs a function on every replica."""

    function: str
    kwargs: dict[str, Any]
    timeout: float


class CallResults(Message, frozen=True):
    """What a function returned or raised, by the replica's index."""

    values: dict[int, Any]
    errors: dict[int, str]


class WaitForReplicas(Message, frozen=True):
    """Waits until this many replicas hold the newest weights."""

    count: int
    timeout: float


class ReplicaHealth(Message, frozen=True):
    """The answer to `WaitForReplicas`."""

    healthy: list[int]
    recreated: list[int]
    # How often each replica has restarted in this incarnation.
    restarts: dict[int, int]


class Accepted(Message, frozen=True):
    """The answer to a request that needs no other."""


FromAllRanks = Restored | GetBatch | BeginPublish | ReportStep | Finish | Stop | ReplaceWeights
FromRankZero = RecordSums | CallReplicas | WaitForReplicas
FromBackground = SharePublished | ShareSaved | BackgroundFailure
Request = Join | FromAllRanks | FromRankZero | FromBackground | PrefetchBatch | Quit
Reply = (
    JoinReply
    | BatchGroup
    | BatchEnd
    | WaitResult
    | PublishTarget
    | StepPlan
    | CallResults
    | ReplicaHealth
    | Accepted
)
