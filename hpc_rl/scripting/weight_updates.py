"""A RolloutController's broadcasts. It keeps a copy of the last, for replicas that come later."""

import asyncio
import secrets
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from hpc_rl.errors import BadInput
from hpc_rl.lm.model.files import empty_network
from hpc_rl.lm.training.hf_export import TensorRecipe, export_pieces, tensor_recipes
from hpc_rl.rollout.controller.broadcasts import Broadcasts
from hpc_rl.rollout.controller.replica_pool import Replica
from hpc_rl.rundir.journal.records import Weights
from hpc_rl.scripting.controller_thread import ControllerThread
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.backend import parse_backend
from hpc_rl.weights.broadcast.group_spec import configure_nccl
from hpc_rl.weights.broadcast.sender import Sender
from hpc_rl.weights.buckets import Bucket, gathered, plan_buckets, whole_shape
from hpc_rl.weights.disk.version_folders import seal_of
from hpc_rl.weights.export import Export


class Broadcaster:
    """Its coroutines belong on the pool's thread, and the rest on the script's, for its GPU."""

    def __init__(self, pool: ControllerThread) -> None:
        state = pool.run.state.read()
        job = self._job = state.job
        _check_can_broadcast(job)
        configure_nccl(job)
        on_gpu = job.weights.via == "broadcast" and torch.cuda.is_available()
        device = (
            torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        )
        self._network = empty_network(Path(str(state.inputs.model)), job.trust_remote_code)
        self._pool = pool
        self._backlog = pool.backlog
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="broadcast")
        self._sender = Sender(job, pool.run.weights, device, self._thread)
        self._broadcasts = Broadcasts(self._backlog, parse_backend(job.rollout.backend).tp)
        self._buckets: list[Bucket] = []
        self._sending = asyncio.Lock()
        pool.spawn(self._keep_all_current())

    def copy_of(self, model: Any) -> list[Bucket]:
        """Of a `transformers` model or its state dict, which must be the job's, and whole."""
        given = model.state_dict(keep_vars=True) if isinstance(model, torch.nn.Module) else model
        if not isinstance(given, Mapping):
            raise BadInput("Give a transformers model, or its state_dict().")
        recipes = {}
        for name, ([like], _) in tensor_recipes(self._network).items():
            if not torch.is_tensor(given.get(name)) or whole_shape(given[name]) != like.shape:
                raise BadInput(f"The job's model needs {name}, of shape {list(like.shape)}.")
            recipes[name] = TensorRecipe([gathered(given[name]).to("cpu", copy=True)])
        return plan_buckets(
            Export(export_pieces(self._network, recipes), {}), self._job.weights.bucket_size
        )

    async def join_group(self) -> bool:
        """Whether the group has formed."""
        async with self._sending:
            weights = await self._broadcast([], self._backlog.listeners)
            await self._pool.wait_until(lambda: self._broadcasts.settled, None)
            return weights.folder not in self._backlog.damaged

    async def send(self, buckets: list[Bucket], version: int) -> None:
        async with self._sending:
            weights = await self._broadcast(buckets, self._backlog.listeners, version)
            self._buckets, self._backlog.version, self._backlog.serving = buckets, version, weights

    def close(self) -> None:
        self._thread.submit(self._sender.close)
        self._thread.shutdown()

    async def _keep_all_current(self) -> None:
        backlog = self._backlog
        while True:
            await self._pool.wait_until(backlog.left_behind, None)
            async with self._sending:
                if backlog.left_behind() and (before := backlog.serving):
                    weights = await self._broadcast(self._buckets, backlog.left_behind)
                    # The script may have renumbered them meanwhile, or served others.
                    if backlog.serving and backlog.serving.folder == before.folder:
                        backlog.serving = replace(backlog.serving, folder=weights.folder)

    async def _broadcast(
        self,
        buckets: list[Bucket],
        members: Callable[[], list[Replica]],
        version: int | None = None,
    ) -> Weights:
        await asyncio.to_thread(self._sender.lay_out, buckets, keep_copies=False)
        await self._pool.wait_until(lambda: self._broadcasts.settled, self._job.weights.timeout)
        version = self._backlog.version if version is None else version
        weights = Weights(version, "", f"broadcast-{secrets.token_hex(8)}", "broadcast")
        group_spec = self._broadcasts.call(members(), weights, self._sender.store_address())
        self._pool.stir()
        try:
            seal = seal_of(
                (await asyncio.to_thread(lambda: self._sender.send(group_spec)())).checksums
            )
        finally:
            self._backlog.broadcasting = False
            self._pool.stir()
        return replace(weights, checksum=seal, seal=seal)


def _check_can_broadcast(job: Job) -> None:
    if job.rollout.servers:
        raise BadInput("rollout.servers join no broadcast. Use update_weights_from_disk.")
    if job.cluster.executor != "local" and job.weights.via != "broadcast":
        raise BadInput(
            "Replicas on other hosts must be started for broadcasts. Set weights.via: broadcast."
        )
