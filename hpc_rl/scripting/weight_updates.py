"""How a `RolloutController` publishes a script's weights. It does what a trainer's rank does."""

import asyncio
import json
import math
import secrets
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from hpc_rl.errors import BadInput
from hpc_rl.lm.model.files import empty_network
from hpc_rl.lm.model.probe import score_probe
from hpc_rl.lm.training.hf_export import TensorRecipe, export_files, export_pieces, tensor_recipes
from hpc_rl.rollout.protocol.requests import BeginPublish, PublishTarget, SharePublished
from hpc_rl.rundir.journal.records import LogprobProbe, Weights
from hpc_rl.scripting.controller_thread import ControllerThread
from hpc_rl.weights.broadcast.group_spec import configure_nccl
from hpc_rl.weights.broadcast.sender import Sender
from hpc_rl.weights.buckets import PublishedFiles, plan_buckets
from hpc_rl.weights.disk.version_folders import link_folder
from hpc_rl.weights.disk.writer import Writer
from hpc_rl.weights.export import Export

# To score a folder's probe, this much of it is held in memory. The rest is read layer by layer.
_PROBE_MEMORY = "8GiB"


class WeightUpdates:
    """Its public coroutines run on the script's own thread, which has the script's GPU."""

    def __init__(self, thread: ControllerThread) -> None:
        state = thread.run.state.read()
        self._job, self._model = state.job, Path(str(state.inputs.model))
        self._network = empty_network(self._model, self._job.trust_remote_code)
        self._files = export_files(self._network, self._model)
        self._thread = thread
        self._root = thread.run.weights
        self._pool, self._dispatcher = thread.controller.pool, thread.controller.dispatcher
        self._versions = thread.controller.weights
        self._sending_thread = ThreadPoolExecutor(1, thread_name_prefix="broadcast")
        self._sender: Sender | None = None
        # A copy of the newest weights if they were broadcast, for replicas that come later.
        self._export: Export | None = None
        self._publishing = asyncio.Lock()
        thread.run_beside(self._republish_when_needed())

    async def from_folder(self, source: Path, version: int) -> None:
        if not any(source.glob("*.safetensors")):
            raise BadInput(f"{source} holds no .safetensors file. Save the model there first.")
        probe = self._probe_folder(source)
        await asyncio.wrap_future(self._thread.spawn(self._update(source, version, probe)))

    async def from_model(self, model: Any, version: int) -> None:
        self._start_sender()
        copies = self._copy_tensors(model)
        # On the CPU: for a GPU, `transformers` would reserve as much memory again as the model has.
        probe = self._probe(None, state_dict=copies, dtype=next(iter(copies.values())).dtype)
        recipes = {name: TensorRecipe([copy]) for name, copy in copies.items()}
        export = Export(export_pieces(self._network, recipes), self._files)
        await asyncio.wrap_future(self._thread.spawn(self._update(export, version, probe)))

    async def form_group(self) -> bool:
        """Have the replicas join the group, by a broadcast of nothing. Returns whether all did."""
        sender, broadcasts = self._start_sender(), self._versions.broadcasts
        nothing = Weights(0, "", f"group-{secrets.token_hex(8)}", "broadcast")

        async def form() -> bool:
            async with self._publishing:
                await asyncio.to_thread(sender.set_buckets, [], keep_copies=False)
                await self._dispatcher.wait_until(broadcasts.have_ended, self._job.weights.timeout)
                members = self._pool.broadcast_members()
                group = broadcasts.begin(members, nothing, sender.store_address())
                try:
                    await asyncio.to_thread(lambda: sender.send(group)())
                finally:
                    self._pool.end_broadcast()
                await self._dispatcher.wait_until(broadcasts.have_ended)
                return nothing.folder not in self._pool.damaged

        return await asyncio.wrap_future(self._thread.spawn(form()))

    def close(self) -> None:
        if self._sender:
            self._sending_thread.submit(self._sender.close)
        self._sending_thread.shutdown()

    async def _update(
        self, source: Path | Export, version: int, probe: LogprobProbe | None
    ) -> None:
        async with self._publishing:
            await self._publish(source, version, probe, again=False)
            self._export = source if isinstance(source, Export) else None
        await self._thread.wait_until_current(1, can_republish=isinstance(source, Export))
        await self._versions.delete_unused()

    async def _republish_when_needed(self) -> None:
        while True:
            await self._dispatcher.wait_until(
                lambda: self._export and self._versions.must_republish
            )
            async with self._publishing:
                if self._export and self._pool.newest and self._versions.must_republish:
                    await self._publish(self._export, self._pool.newest.version, None, again=True)

    async def _publish(
        self, source: Path | Export, version: int, probe: LogprobProbe | None, again: bool
    ) -> None:
        request = BeginPublish(version, "whole", again)
        if isinstance(source, Export):
            assert self._sender
            buckets = plan_buckets(source, self._job.weights.bucket_size)
            await asyncio.to_thread(self._sender.set_buckets, buckets, keep_copies=False)
            request = BeginPublish(version, "broadcast", again, 1, self._sender.store_address())
        target = await self._versions.begin(request)
        try:
            files = await asyncio.to_thread(self._transfer, source, target)
            await self._versions.add_share(SharePublished(version, *files, probe))
        finally:
            self._versions.end()

    def _transfer(self, source: Path | Export, target: PublishTarget) -> PublishedFiles:
        if isinstance(source, Path):
            return PublishedFiles(link_folder(source, self._root / target.folder), [], 0)
        if target.form == "broadcast":
            assert self._sender
            return self._sender.send(target.group_spec)()
        writer = Writer(source, self._job.weights.bucket_size, 0, 1)
        writer.copy(as_delta=False)
        return writer.write(self._root / target.folder)

    def _start_sender(self) -> Sender:
        job = self._job
        if job.rollout.servers:
            raise BadInput("rollout.servers join no broadcast. Use update_weights_from_disk.")
        if job.cluster.executor != "local" and job.weights.via != "broadcast":
            raise BadInput(
                "Replicas on other hosts must be started for broadcasts. "
                "Set weights.via: broadcast."
            )
        if not self._sender:
            configure_nccl(job)
            on_gpu = job.weights.via == "broadcast" and torch.cuda.is_available()
            device = torch.device(f"cuda:{torch.cuda.current_device()}" if on_gpu else "cpu")
            self._sender = Sender(job, self._root, device, self._sending_thread)
        return self._sender

    def _copy_tensors(self, model: Any) -> dict[str, torch.Tensor]:
        """Of a `transformers` model or its state dict, which must be the job's, and whole."""
        given = model.state_dict() if isinstance(model, torch.nn.Module) else model
        if not isinstance(given, Mapping):
            raise BadInput("Give a transformers model, or its state_dict().")
        needed = tensor_recipes(self._network)
        for name, ([like], _) in needed.items():
            if not torch.is_tensor(given.get(name)) or given[name].shape != like.shape:
                raise BadInput(f"The job's model needs {name}, of shape {list(like.shape)}.")
        return {name: given[name].detach().to("cpu", copy=True) for name in needed}

    def _probe_folder(self, source: Path) -> LogprobProbe | None:
        """None for quantized weights, which `transformers` can't run on a CPU."""
        configs = [file for folder in (source, self._model) for file in folder.glob("config.json")]
        if any("quantization_config" in json.loads(file.read_bytes()) for file in configs):
            return None
        with tempfile.TemporaryDirectory(prefix="hpc-rl-probe-") as scratch:
            memory = {"cpu": _PROBE_MEMORY}
            return self._probe(source, device_map="auto", max_memory=memory, offload_folder=scratch)

    def _probe(self, folder: Path | None, **options: Any) -> LogprobProbe:
        """Score the probe. Not in a side thread: loading changes torch's default dtype a while."""
        network, found = type(self._network).from_pretrained(
            folder,
            config=self._network.config,
            generation_config=self._network.generation_config,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
        if wrong := [*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])]:
            raise BadInput(f"{folder} does not hold the job's model: {min(wrong)} does not fit.")
        logprobs = score_probe(network)
        if not all(map(math.isfinite, logprobs)):
            raise BadInput("The model's output is not finite with these weights. None were sent.")
        return LogprobProbe(logprobs, str(network.dtype).removeprefix("torch."))
