"""The run's state: what it should be doing, and which jobs do it.

All of it is stored in state/: add fields with defaults, and pin the name of one that you rename.
"""

import os
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from hpc_rl.errors import BadInput
from hpc_rl.fs.checksums import Stamp, format_of, is_unchanged
from hpc_rl.spec.job import Job

FORMAT = 2

# "trainer", "rollout", or for a served model "serve." and its name.
Role = str


def served_role(name: str) -> Role:
    return f"serve.{name}"


def served_name(role: Role) -> str:
    """Empty for the trainer and the replicas."""
    return role.partition(".")[2]


def roles_of(job: Job) -> list[Role]:
    return ["trainer", "rollout", *map(served_role, job.serve)]


class Inputs(Struct, frozen=True, kw_only=True):
    """What a run needs from outside: its data and model, fetched and checked once at submission."""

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
    # A stamp for each of the model's files, which are too large to copy.
    model_files: dict[str, Stamp] = {}
    # Whether a replica has to try the sandbox before it takes tasks.
    uses_sandbox: bool = False
    # The served models by name. Each has only its `model` and `model_files`.
    served: dict[str, "Inputs"] = {}
    # In a fork, the seed with which its first ancestor began.
    inherited_seed: int | None = None
    # For a range of trainer nodes: the fewest ranks with which the model fits the GPUs.
    least_trainer_ranks: int = 0

    def first_seed(self, job: Job) -> int:
        """The seed of the data's order and of new weights. A fork's own seed changes neither."""
        return job.seed if self.inherited_seed is None else self.inherited_seed

    def check_model(self) -> None:
        """Raises BadInput unless the model's folder still holds what the run began with."""
        if not self.model:
            return
        folder, fix = Path(self.model), "Put back what the run began with, then resume it."
        try:
            names = {file.name for file in folder.iterdir()}
            changed = [
                n for n, old in self.model_files.items() if not is_unchanged(folder / n, old)
            ]
        except OSError as error:
            reason = f"{error.filename}: {error.strerror}"
            raise BadInput(f"The run's model in {folder} can't be read ({reason}). {fix}") from None
        # transformers would prefer a new model.safetensors to the shards that it began with.
        added = [name for name in names - self.model_files.keys() if name.endswith(".safetensors")]
        if self.model_files and (changed := changed + added):
            raise BadInput(f"The run's model in {folder} has changed, in {min(changed)}. {fix}")


class Slot(Struct, frozen=True, array_like=True):
    """A place that one job at a time fills: the trainer's, some replicas' or a served one's."""

    role: Role
    index: int = 0
    # How many replicas the job holds, from `index` on.
    room: int = 1

    @property
    def replicas(self) -> range:
        return range(self.index, self.index + self.room) if self.role == "rollout" else range(0)

    def __str__(self) -> str:
        if name := served_name(self.role):
            return f"replica {self.index} of the served model {name}"
        if self.room > 1:
            return f"the job of replicas {self.index} to {self.replicas[-1]}"
        return "the trainer" if self.role == "trainer" else f"replica {self.index}"


TRAINER = Slot("trainer")
# A larger job that is to take over from the trainer's, and then the job that it took over from.
OTHER_TRAINER = Slot("trainer", 1)


class Ending(Struct, frozen=True):
    """How and why a run ended. It is final until the user resumes the run."""

    state: Literal["completed", "failed", "cancelled", "interrupted"]
    reason: str


class CrashRecord(Struct, frozen=True):
    """The recent crashes of a slot's jobs, or of one replica in a job that holds several."""

    slot: Slot
    # Crashes in a row, with no progress in between.
    crashes: int = 0
    reason: str = ""
    # Set when the slot gets no more jobs.
    final: Literal["failed", "cancelled"] | None = None
    # It gave up on one node, and is being tried on another.
    moved: bool = False


class BadNode(Struct, frozen=True):
    """A node where a job failed before it had done any work. New jobs avoid it for a while."""

    # As Slurm writes them. All of the job's nodes, if the one at fault is not known.
    names: str
    reason: str
    # In Unix time.
    until: float
    # The jobs that were submitted before this was known. If they fail there, it is no new crash.
    excused: list[str] = []


class PreviousLocation(Struct, frozen=True):
    """The folder that a run was moved or copied from, and the label that its jobs had there."""

    path: str
    label: str


class SubmitOrigin(Struct, frozen=True):
    """The environment in which the user last started the run. Jobs pass it on to later jobs."""

    python: str
    workdir: str
    # The cores and GPUs that the local executor divides among the jobs.
    cores: int
    gpus: list[str]
    host: str = ""
    # The Slurm job in which the user ran the command, if any.
    allocation: str = ""
    # The cluster that SLURM_CLUSTERS named when the run first went to Slurm.
    slurm_cluster: str = ""


class Revision(Struct, frozen=True):
    """The settings and the user's files with which some of a run's steps are trained."""

    job: Job
    copies: dict[str, str]
    checksums: dict[str, str]

    def edited_in(self, later: "Revision") -> list[str]:
        """The files that both have, with other contents."""
        return [
            path for path, old in self.checksums.items() if later.checksums.get(path, old) != old
        ]


class State(Struct, frozen=True, kw_only=True):
    """Everything that the commands and the jobs share about a run, apart from its journal."""

    format: int = FORMAT
    job: Job
    inputs: Inputs
    # `trainer.steps`, or what `trainer.epochs` comes to. 0 for a RolloutController's replicas.
    steps: int
    # The prefix of the names of the run's jobs. No other run has it.
    label: str
    origin: SubmitOrigin
    # The run's copies of the user's Python files, by the originals' paths.
    copies: dict[str, str] = {}
    # The checksums of the user's Python and data files when the run took them, by path.
    checksums: dict[str, str] = {}
    # The files that were new or changed when the user last accepted changes, if they ever have.
    accepted: list[str] | None = None
    # What the run was trained with before each change. The journal says for which steps.
    earlier: list[Revision] = []

    # How often the user has started or resumed the run. An earlier term's trainer can't end it.
    term: int = 1
    ending: Ending | None = None
    # Whether the trainer runs in the user's own process, and not as a job.
    attached: bool = False
    # The live jobs by id, oldest first.
    jobs: dict[str, Slot] = {}
    crash_records: list[CrashRecord] = field(default_factory=list, name="troubles")
    # How often the trainer or a replica has left for being idle, since both last ran together.
    missed: int = 0
    # Why the scheduler refused a job that the run needs. The job is submitted again and again.
    refusal: str = ""
    # Those of `jobs` that have trained a step or handed in a group since they started, and when.
    productive: dict[str, float] = {}
    bad_nodes: list[BadNode] = []
    # Whether `hpc-rl scale` has overridden rollout.autoscale.
    scaled_by_hand: bool = False
    # What rollout.autoscale did last, and why.
    scaling_note: str = ""
    # The fewest nodes of the larger job that the trainer wants. 0 if it wants none.
    larger_trainer: int = 0
    # Kept until the jobs that were submitted from there have been dealt with.
    previous_locations: list[PreviousLocation] = field(default_factory=list, name="former_homes")

    @property
    def revisions(self) -> list[Revision]:
        """By number. The last is the current one."""
        return [*self.earlier, Revision(self.job, self.copies, self.checksums)]

    def moved_to(self, folder: Path) -> "State":
        """The state of a run directory with the same files in another place."""

        def moved(path: str) -> str:
            return str(folder / os.path.relpath(path, self.job.run_dir))

        def moved_copies(copies: dict[str, str]) -> dict[str, str]:
            return {original: moved(copy) for original, copy in copies.items()}

        return replace(
            self,
            job=replace(self.job, run_dir=str(folder)),
            inputs=replace(self.inputs, folder=moved(self.inputs.folder)),
            copies=moved_copies(self.copies),
            earlier=[replace(each, copies=moved_copies(each.copies)) for each in self.earlier],
        )

    @property
    def idle_limit(self) -> float:
        """It doubles with each miss, so that the trainer and the replicas overlap in the end."""
        return self.job.cluster.idle_limit * float(2**self.missed)


class ExitReason(Struct, frozen=True):
    """A job's own account of why it ended, which the scheduler can't know."""

    cause: Literal["notice", "dismissed", "cancelled", "idle", "crash", "gave up"]
    reason: str = ""
    # What `State.missed` is to become.
    missed: int = 0
    # Slurm's name for the node of the process that wrote this.
    node: str = ""


def decode_state(data: bytes) -> State:
    """The result has the current format, in which it will be written again."""
    if (found := format_of(data)) > FORMAT:
        raise BadInput(f"This run has format {found}, from a newer hpc-rl. Upgrade to open it.")
    try:
        return replace(msgspec.json.decode(data, type=State), format=FORMAT)
    except msgspec.ValidationError as error:
        if "unknown field" not in str(error):
            raise
        raise BadInput(f"This run is from a newer hpc-rl ({error}). Upgrade to open it.") from None
