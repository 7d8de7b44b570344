"""What both kinds of language actor do about their engine's weights."""

import asyncio
import inspect
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from hpc_rl.lm.data.mixture import Mixture
from hpc_rl.lm.data.rows import EVAL_FILE, TRAIN_FILE, Row, RowFile
from hpc_rl.lm.model import probe
from hpc_rl.lm.model.files import custom_template
from hpc_rl.lm.rollout.evaluation import evaluation_stats
from hpc_rl.lm.rollout.group_runner import GroupRunner, GroupSettings
from hpc_rl.lm.sample import Sample, encode_group
from hpc_rl.rollout.actor import ActorBroken, Group, Task
from hpc_rl.rollout.schedule import takes_turns
from hpc_rl.rundir.journal.records import Weights
from hpc_rl.rundir.state import Inputs
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.trainer import ADVANTAGES, TrainerSettings
from hpc_rl.stats import Stats
from hpc_rl.weights.broadcast.group_spec import GroupMember, configure_nccl

if TYPE_CHECKING:
    from hpc_rl.lm.engines import Engine


class ServedWeights:
    def __init__(self, job: Job, inputs: Inputs, index: int) -> None:
        assert inputs.model
        self._job = job
        self._model = Path(inputs.model)
        self._maker = GroupRunner.of_replica(
            _with_server_options(job, inputs),
            self._model,
            index,
            custom_template(Path(inputs.folder)),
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
            from hpc_rl.lm.model.lora_merge import merge_adapter

            folder = await asyncio.to_thread(merge_adapter, folder, self._model)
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


# MERGED: A replica's work in a language job: a task names a row, and the row becomes a group.

# Of the cost of training on a group. Enough that flat groups are spread over the ranks too.
_FLAT_GROUP_COST = 0.1


class LanguageActor(ServedWeights):
    def __init__(self, job: Job, inputs: Inputs, index: int = 0) -> None:
        assert job.data
        super().__init__(job, inputs, index)
        self._train_rows = RowFile(Path(inputs.folder, TRAIN_FILE))
        if inputs.eval_items:
            self._eval_rows = RowFile(Path(inputs.folder, EVAL_FILE))
        weights = [each.weight for each in job.data.sets("train").values() if each.weight]
        self._mixture = Mixture(inputs.train_sizes, weights, job.seed) if weights else None

    async def run(self, task: Task) -> Group:
        version_at_start, is_eval = self._version, task.eval_step is not None
        row = await asyncio.to_thread(self._row_of, task)
        assert self._job.data
        recipe = group_settings_for(self._job, is_eval).for_row(row, self._job.data)
        rollouts = await self._maker.make(task, row, recipe)
        samples = [sample for siblings in rollouts for sample in siblings]
        versions = [version for sample in samples if (version := sample.version) is not None]
        version = min(versions, default=version_at_start)
        if is_eval:
            return Group(
                b"", version, stats=evaluation_stats(rollouts, row.dataset, self._job.eval)
            )
        data = await asyncio.to_thread(encode_group, samples)
        return Group(data, version, _cost_of(samples, self._job.trainer), self._maker.take_stats())

    def _row_of(self, task: Task) -> Row:
        if task.eval_step is not None:
            return self._eval_rows[task.item]
        return self._train_rows[self._mixture.row_of(task) if self._mixture else task.item]


def group_settings_for(job: Job, is_eval: bool) -> GroupSettings:
    rollout = job.rollout
    size, sampling = rollout.group_size, rollout.sampling
    if is_eval:
        size, sampling = job.eval.samples, job.eval.sampling or sampling
    return GroupSettings(
        rollout.workflow,
        rollout.workflow_kwargs,
        size,
        sampling,
        is_eval,
        None if is_eval else rollout.filter,
    )


def _cost_of(samples: list[Sample], trainer: TrainerSettings) -> int:
    """An estimate. The trainer computes each distinct prompt once, and only reads a flat group."""
    prompts = {tuple(sample.prompt_tokens) for sample in samples}
    tokens = sum(map(len, prompts)) + sum(sample.response_length for sample in samples)
    by_rewards_alone = trainer.advantage in ADVANTAGES and not trainer.overlong_buffer
    is_flat = by_rewards_alone and len({sample.reward for sample in samples}) == 1
    return math.ceil(tokens * _FLAT_GROUP_COST) if is_flat and trainer.skips_flat_groups else tokens


# MERGED: A replica's work for a RolloutController: each task brings its own row and recipe.


class ScriptRequest(msgspec.Struct, frozen=True):
    row: Row
    recipe: GroupSettings


class ServingActor(ServedWeights):
    async def run(self, task: Task) -> Group:
        version, request = self._version, msgspec.msgpack.decode(task.request, type=ScriptRequest)
        rollouts = await self._maker.make(task, request.row, request.recipe)
        samples = [sample for siblings in rollouts for sample in siblings]
        return Group(await asyncio.to_thread(encode_group, samples), version)

    def take_stats(self) -> Stats:
        return self._maker.take_stats()


async def call_method(actor: ServingActor, method: str, arguments: dict[str, Any]) -> Any:
    """The actor's, or else its engine's. An attribute is its own answer."""
    found = getattr(actor if hasattr(actor, method) else actor.engine, method)
    result = found(**arguments) if callable(found) else found
    return await result if inspect.isawaitable(result) else result


async def generate_unscored(engine: Any, sample: Sample) -> Sample:
    """The workflow behind `agenerate`. A reward of its own keeps the job's from being called."""
    await engine.generate(sample)
    sample.reward = 0
    return sample
