"""What both kinds of language actor do about their engine's weights."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from hpc_rl.lm import probe
from hpc_rl.lm.group_maker import GroupMaker
from hpc_rl.lm.model_files import own_template
from hpc_rl.rollout.actor import ActorBroken
from hpc_rl.rollout.schedule import takes_turns
from hpc_rl.rundir.inputs import Inputs
from hpc_rl.rundir.records import Weights
from hpc_rl.spec.job import Job
from hpc_rl.weights.broadcast.group_spec import GroupMember, configure_nccl

if TYPE_CHECKING:
    from hpc_rl.lm.engines import Engine


class ServedWeights:
    def __init__(self, job: Job, inputs: Inputs, index: int) -> None:
        assert inputs.model
        self._job = job
        self._model = Path(inputs.model)
        self._maker = GroupMaker.of_replica(
            _with_server_options(job, inputs), self._model, index, own_template(Path(inputs.folder))
        )
        self._version = 0
        configure_nccl(job)

    @property
    def engine(self) -> "Engine":
        return self._maker.engine

    @property
    def device(self) -> str:
        return self._maker.engine.model.device

    async def start(self) -> None:
        await self._maker.start()

    async def load(self, folder: Path, version: int) -> None:
        is_adapter = bool(self._job.trainer.lora) and not any(folder.glob("*.safetensors"))
        if is_adapter:
            from hpc_rl.lm.merging import merge_beside

            folder = await asyncio.to_thread(merge_beside, folder, self._model)
        await self.engine.load(folder, version, partial=is_adapter)
        self._version = version

    async def join_group(self, member: GroupMember) -> None:
        await self.engine.join_group(member)

    async def receive(self, member: GroupMember, version: int) -> None:
        await self.engine.receive(member, version)

    async def commit(self, weights: Weights) -> None:
        await self.engine.commit(weights.version, weights.seal)
        self._version = weights.version

    async def renumber(self, version: int) -> None:
        await self.engine.set_version(version)
        self._version = version

    async def verify(self, weights: Weights) -> None:
        assert weights.probe
        found = probe.distance(await self.engine.probe(), weights.probe.logprobs)
        served = self._job.rollout.server_options.get("dtype", self.engine.model.dtype)
        limit = self._job.weights.probe_tolerance or probe.tolerance(
            served, weights.probe.precision
        )
        if not found <= limit:
            raise ActorBroken(
                f"With version {weights.version}, the engine's log-probabilities for a fixed input "
                f"are {found:.2g} from the trainer's, where at most {limit:g} is allowed. It may "
                "have passed over tensors whose names it doesn't know. If it is meant to differ, "
                "as when it is quantized, raise weights.probe_tolerance."
            )

    async def sleep(self) -> None:
        await self.engine.sleep()

    def take_pause_seconds(self) -> float:
        seconds, self.engine.pause_seconds = self.engine.pause_seconds, 0.0
        return seconds

    async def close(self) -> None:
        await self._maker.close()


def _with_server_options(job: Job, inputs: Inputs) -> Job:
    """Those that follow from how it samples and how its weights will come. The job's own win."""
    own, lora = job.rollout.server_options, bool(job.trainer.lora)
    options: dict[str, object] = {}
    if takes_turns(job):
        import torch

        on_gpu = bool(torch.cuda.device_count())
        options["enable-memory-saver"] = on_gpu
        # An adapter brings only the weights that it changes.
        options["enable-weights-cpu-backup"] = on_gpu and lora
    samplings = [job.rollout.sampling, job.eval.sampling or job.rollout.sampling]
    if any(each.min_p for each in samplings) and any(each.top_p < 1 for each in samplings):
        # While any request of a batch has a min-p, FlashInfer's sampler normalises between top-k
        # and top-p, for all of them. The plain one never does.
        options["sampling-backend"] = "pytorch"
    if inputs.train_items and not job.rollout.servers:
        if "schedule-policy" not in own:
            # So that the probe need not queue behind the rollouts.
            options |= {"enable-priority-scheduling": True, "default-priority-value": 0}
        if not (lora or "quantization" in own):
            # It starts sooner with random weights, and the probe shows any that an update leaves.
            options["load-format"] = "dummy"
    return replace(job, rollout=replace(job.rollout, server_args=options | own))
