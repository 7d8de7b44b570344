"""Passing the GPUs between the trainer and the engines, in a colocated run."""

from hpc_rl.cluster.resources import takes_turns
from hpc_rl.rollout.controller.controller import Controller
from hpc_rl.rollout.controller.training.evaluations import Evaluations
from hpc_rl.spec.job import Job


class GpuTurns:
    """Puts the engines to sleep for each step, and wakes them. In other runs it does nothing."""

    def __init__(self, job: Job, controller: Controller, evaluations: Evaluations) -> None:
        self._are_shared = takes_turns(job)
        self._controller = controller
        self._pool = controller.pool
        self._evaluations = evaluations
        self._pool.set_asleep(self._are_shared)

    @property
    def may_train(self) -> bool:
        """Engines that have the GPUs finish their evaluations first."""
        return not (self._are_shared and not self._pool.is_asleep and self._evaluations.any_open)

    async def give_to_trainer(self) -> None:
        if self._are_shared:
            await self._controller.weights.wait_for_publication()
            self._pool.set_asleep(True)
            replicas = self._pool.replicas.values()
            await self._controller.dispatcher.wait_until(
                lambda: not any(replica.held or replica.loading for replica in replicas)
            )

    async def give_to_replicas(self) -> None:
        """Only once the trainer waits, since a checkpoint needs the GPUs' memory too."""
        if self._pool.is_asleep:
            await self._controller.weights.wait_for_publication()
            # A replay publishes nothing, and has no use for the replicas.
            self._pool.set_asleep(not self._pool.newest)
