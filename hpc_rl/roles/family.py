"""What a family gives the spine."""

from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from hpc_rl.rollout.actor import Actor
from hpc_rl.rundir.state import Inputs
from hpc_rl.spec.job import Job

if TYPE_CHECKING:
    from hpc_rl.train.objective import Objective


class Family(Protocol):
    """A module. Importing it is cheap: each function imports what it needs."""

    def prepare(self, job: Job, folder: Path, show: Callable[[str], None]) -> Inputs:
        """Fetch and check all that the job names, so that its jobs need only local files.

        Raises BadInput. `show` takes what a person should see before they queue the job.
        """

    def try_out(self, job: Job, inputs: Inputs, show: Callable[[str], None]) -> int:
        """For `hpc-rl check`: show what the job's own code makes of a task.

        Returns the number of warnings that it showed. Raises BadInput if that code fails.
        """

    def build_actor(self, job: Job, inputs: Inputs, index: int) -> Actor:
        """For the replica with that index."""

    def build_objective(self, job: Job, inputs: Inputs) -> "Objective[Any]":
        """Called on every rank, with torch seeded alike."""

    def describe(self, data: bytes) -> Iterator[dict[str, Any]]:
        """A group's rollouts, as `hpc-rl rollouts` prints them."""


def family_of(job: Job) -> Family:
    return cast(Family, import_module(f"hpc_rl.{job.family}.family"))
