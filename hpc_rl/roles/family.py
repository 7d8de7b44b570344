"""The interface of a family: language models (`lm/family.py`) or control (`control/family.py`)."""

from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from hpc_rl.rollout.actor import Actor, Group, ServingActor
from hpc_rl.rundir.journal.records import Task
from hpc_rl.rundir.scores import EvaluationSize
from hpc_rl.rundir.state import Inputs
from hpc_rl.spec.job import Job

if TYPE_CHECKING:
    from hpc_rl.rollout.replica.node_group import FollowerLauncher, NodeGroup
    from hpc_rl.train.objective import Objective
    from hpc_rl.weights.export import Sharding


class Family(Protocol):
    """What a family's module provides. It is cheap to import: functions import what they need."""

    # The most training tasks that one replica runs at once, if there is a limit.
    MAX_RUNNING_TASKS: int | None

    def prepare(self, job: Job, folder: Path, show: Callable[[str], None]) -> Inputs:
        """Fetch and check all that the job names, so that its jobs need only local files.

        Raises BadInput. `show` takes what a person should see before they queue the job.
        """

    def check_change(self, job: Job, inputs: Inputs) -> Inputs:
        """Check a job's other reward or sampling against the inputs that it has already.

        Raises BadInput. Only the language family has it.
        """

    def try_out(self, job: Job, inputs: Inputs, show: Callable[[str], None]) -> int:
        """For `hpc-rl check`: show what the job's own code makes of a task.

        Returns the number of warnings that it showed. Raises BadInput if that code fails.
        """

    def evaluation_size(self, job: Job, inputs: Inputs) -> EvaluationSize:
        """How many tasks and rollouts one evaluation has."""

    def build_actor(
        self, job: Job, inputs: Inputs, index: int, node_group: "NodeGroup | None"
    ) -> Actor:
        """For the replica with that index. It has a `node_group` if it spans several nodes."""

    def build_served(self, job: Job, inputs: Inputs) -> ServingActor:
        """From a `served_job` and its inputs. Only the language family has it."""

    def label_reader(self, job: Job, inputs: Inputs) -> Callable[[Task], Group]:
        """For supervised training, which only the language family has. It needs no torch."""

    def build_follower(self, job: Job, inputs: Inputs, node: int) -> "FollowerLauncher":
        """For a replica's other nodes. Only a family whose replicas can span nodes has it."""

    def build_objective(self, job: Job, inputs: Inputs, sharding: "Sharding") -> "Objective[Any]":
        """Called on every rank, with torch seeded alike."""

    def build_for_export(self, job: Job, inputs: Inputs) -> "Objective[Any]":
        """An objective whose trained values will come from a checkpoint."""

    def describe(self, data: bytes) -> Iterator[dict[str, Any]]:
        """A group's rollouts, as `hpc-rl rollouts` prints them."""


def family_of(job: Job) -> Family:
    return cast(Family, import_module(f"hpc_rl.{job.family}.family"))
