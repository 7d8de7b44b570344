"""What a run needs from outside, fetched and checked once, at submission."""

from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from hpc_rl.errors import BadInput
from hpc_rl.fs.checksums import Stamp, is_unchanged
from hpc_rl.spec.job import Job


class Inputs(Struct, frozen=True, kw_only=True):
    """Stored in the run's state: add fields with defaults."""

    # The folder in the run directory where the family put its files.
    folder: str
    # How many tasks make one pass over the data. None where tasks need no data.
    train_items: int | None = None
    # How many tasks make one evaluation. 0 where there is nothing to evaluate on.
    eval_items: int = 0
    # How many of the training rows each data set has, in order.
    train_sizes: list[int] = []
    # The starting model's folder.
    model: str | None = None
    # A checksum or revision for each source, by its job key, so that a change is noticed.
    fingerprints: dict[str, str] = {}
    # Of the model's files, by name. They are too large to copy.
    model_files: dict[str, Stamp] = {}

    def check_model(self) -> None:
        """Raises BadInput unless the model's folder still holds what the run began with."""
        if not self.model:
            return
        folder, ending = Path(self.model), "Put back what the run began with, then resume it."
        try:
            names = {file.name for file in folder.iterdir()}
            changed = [
                n for n, old in self.model_files.items() if not is_unchanged(folder / n, old)
            ]
        except OSError as error:
            reason = f"{error.filename}: {error.strerror}"
            raise BadInput(
                f"The run's model in {folder} can't be read ({reason}). {ending}"
            ) from None
        # transformers would prefer a new model.safetensors to the shards that it began with.
        added = [name for name in names - self.model_files.keys() if name.endswith(".safetensors")]
        if self.model_files and (changed := changed + added):
            raise BadInput(f"The run's model in {folder} has changed, in {min(changed)}. {ending}")


# MERGED: What a run should be doing and which jobs do it. Stored: add fields with defaults.

FORMAT = 2

Role = Literal["trainer", "rollout"]


class Slot(Struct, frozen=True, array_like=True):
    """A place that one job at a time fills."""

    role: Role
    index: int = 0
    # How many replicas it has room for, from `index` on.
    room: int = 1

    @property
    def replicas(self) -> range:
        return range(self.index, self.index + self.room) if self.role == "rollout" else range(0)

    def __str__(self) -> str:
        if self.room > 1:
            return f"the job of replicas {self.index} to {self.replicas[-1]}"
        return "the trainer" if self.role == "trainer" else f"replica {self.index}"


TRAINER = Slot("trainer")


class Ending(Struct, frozen=True):
    """Final until a person resumes the run."""

    state: Literal["completed", "failed", "cancelled", "interrupted"]
    reason: str


class CrashRecord(Struct, frozen=True):
    """Why a slot's jobs have been ending, or the process of one replica among a job's several."""

    slot: Slot
    # In a row, with no progress in between.
    crashes: int = 0
    reason: str = ""
    # Set when the slot is not to be filled again.
    final: Literal["failed", "cancelled"] | None = None
    # It gave up on one node, and is being tried on another.
    moved: bool = False


class BadNode(Struct, frozen=True):
    """Where a job failed before it had done any work. New jobs stay away from it for a while."""

    # As Slurm writes them. All of the job's nodes, if the one at fault is not known.
    names: str
    reason: str
    # In Unix time.
    until: float
    # The jobs that were submitted before this was known. Their failing there is no new crash.
    excused: list[str] = []


class PreviousLocation(Struct, frozen=True):
    """The folder that a run was moved or copied from, and the label that its jobs had there."""

    path: str
    label: str


class SubmitOrigin(Struct, frozen=True):
    """Where a person last started the run. A job that submits another passes this on."""

    python: str
    workdir: str
    # What the local executor shares out.
    cores: int
    gpus: list[str]
    host: str = ""
    # The Slurm job that they were in, if any.
    allocation: str = ""
    # The cluster that SLURM_CLUSTERS named when the run first went to Slurm.
    slurm_cluster: str = ""


class State(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    job: Job
    inputs: Inputs
    # `trainer.steps`, or what `trainer.epochs` comes to. 0 for a RolloutController's replicas.
    steps: int
    # Begins the names of the run's jobs, and of no other run's.
    label: str
    origin: SubmitOrigin
    # The run's copies of the user's Python files, by their own paths.
    copies: dict[str, str] = {}
    # Of the user's Python and data files, by path, as they were when the run took them.
    checksums: dict[str, str] = {}
    # Those that were new or changed when a person last accepted changes, if they ever have.
    accepted: list[str] | None = None

    # Counts the times that a person has started the run. An earlier term's trainer can't end it.
    term: int = 1
    ending: Ending | None = None
    # The trainer is in a user's own process, and is no job.
    attached: bool = False
    # The live jobs by id, oldest first.
    jobs: dict[str, Slot] = {}
    crash_records: list[CrashRecord] = field(default_factory=list, name="troubles")
    # How often a half has given its allocation back since the two last met.
    missed: int = 0
    # Why the scheduler would not take a job that the run needs. It is asked again and again.
    refusal: str = ""
    # Those of `jobs` that have trained a step or handed in a group since they started, and when.
    productive: dict[str, float] = {}
    bad_nodes: list[BadNode] = []
    # Until the jobs that were submitted from there have been dealt with.
    previous_locations: list[PreviousLocation] = field(default_factory=list, name="former_homes")

    @property
    def idle_limit(self) -> float:
        """Doubles with each miss, so that the two halves meet in the end."""
        return self.job.cluster.idle_limit * float(2**self.missed)


class ExitReason(Struct, frozen=True):
    """What a job says of its own end, which the scheduler can't know."""

    cause: Literal["notice", "dismissed", "cancelled", "idle", "crash", "gave up"]
    reason: str = ""
    # What `State.missed` is to become.
    missed: int = 0
    # Slurm's name for the node of the process that said it.
    node: str = ""


class _Versioned(Struct):
    format: int


def decode_state(data: bytes) -> State:
    """The result has the current format, in which it will be written again."""
    if (found := msgspec.json.decode(data, type=_Versioned).format) > FORMAT:
        raise BadInput(f"This run has format {found}, from a newer hpc-rl. Upgrade to open it.")
    try:
        return replace(msgspec.json.decode(data, type=State), format=FORMAT)
    except msgspec.ValidationError as error:
        if "unknown field" not in str(error):
            raise
        raise BadInput(f"This run is from a newer hpc-rl ({error}). Upgrade to open it.") from None
