"""The actor of a language job: what one replica does with tasks and with new weights."""

import asyncio
import inspect
import math
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from hpc_rl.errors import BadInput, RunError, SandboxError
from hpc_rl.lm.data.rows import EVAL_FILE, TRAIN_FILE, Row, RowFile
from hpc_rl.lm.engines.engine import Engine, EnginePlacement, engine_for
from hpc_rl.lm.model import probe
from hpc_rl.lm.model.files import custom_template
from hpc_rl.lm.rewards.functions import reward_setups
from hpc_rl.lm.rewards.pool import RewardError, RewardPool, RewardScorer
from hpc_rl.lm.rollout.engine_queue import Ticket
from hpc_rl.lm.rollout.evaluation import evaluation_stats
from hpc_rl.lm.rollout.group_runner import FilterRejected, GroupRunner, all_or_none
from hpc_rl.lm.rollout.progress import GroupProgress
from hpc_rl.lm.rollout.summary import summary_of
from hpc_rl.lm.rollout.workflow_engine import GroupSettings
from hpc_rl.lm.rollout.workflows import mixed_rewards
from hpc_rl.lm.sample import TEACHER_LOGPROBS, Sample, encode_for_reading, encode_group
from hpc_rl.lm.served.client import connection_to, served_model, use_served_models
from hpc_rl.rollout.actor import ActorBroken, ContractError, Group
from hpc_rl.rollout.data_order import visits_of
from hpc_rl.rollout.protocol.served import AbsenceClock
from hpc_rl.rollout.replica.node_group import NodeGroup
from hpc_rl.rundir.journal.records import Task, Weights
from hpc_rl.rundir.state import Inputs
from hpc_rl.sandbox.process import try_sandbox, use_settings
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.trainer import ADVANTAGES, TrainerSettings
from hpc_rl.stats import Stats
from hpc_rl.weights.broadcast.group_spec import GroupMember, configure_nccl

# What a flat group costs the trainer, as a share of what training on it would. It is above 0 so
# that flat groups are spread over the ranks too.
_FLAT_GROUP_COST = 0.1


class ScriptRequest(msgspec.Struct, frozen=True):
    """A task of a `RolloutController`, which brings its own row and settings."""

    row: Row
    settings: GroupSettings


class LanguageActor:
    """A replica's engine and reward processes: it runs tasks on them, and updates the weights."""

    # Made by `start`.
    engine: Engine
    runner: GroupRunner

    def __init__(
        self, job: Job, inputs: Inputs, index: int = 0, node_group: NodeGroup | None = None
    ) -> None:
        assert job.data and inputs.model
        self._job = job
        self._data = job.data
        self._inputs = inputs
        self._model = Path(inputs.model)
        self._placement = EnginePlacement(index, job.cluster.port_range, node_group)
        self._version = 0
        self._tickets: dict[Task, Ticket] = {}
        # A script sends whole weights, whatever its job file says.
        self._has_adapter = bool(job.trainer.lora and job.is_trained)
        size = job.rollout.reward_processes
        self._pools = {name: RewardPool(setup, size) for name, setup in reward_setups(job).items()}
        # A script's replicas have no rows.
        if inputs.train_items != 0:
            self._train_rows = RowFile(Path(inputs.folder, TRAIN_FILE))
            self._visit_of = visits_of(job, inputs)
            if inputs.eval_items:
                self._eval_rows = RowFile(Path(inputs.folder, EVAL_FILE))
        configure_nccl(job)
        use_settings(job.sandbox)
        use_served_models(job)
        interval = min(job.cluster.silence_limit, job.rollout.timeout) / 12
        self._absence = AbsenceClock(list(map(connection_to, job.serve)), interval)

    @property
    def device(self) -> str:
        return self.engine.model.device

    async def start(self) -> None:
        try:
            if self._inputs.uses_sandbox:
                await asyncio.to_thread(try_sandbox, self._job.sandbox)
            for pool in self._pools.values():
                await pool.start()
            await asyncio.to_thread(self._build)
        except (BadInput, RewardError) as error:
            raise ContractError(str(error)) from None
        except SandboxError as error:
            raise RunError(str(error)) from None
        await self.engine.start()
        self._watching = asyncio.create_task(self._absence.run())

    def progress_of(self, task: Task, saved: bytes) -> GroupProgress | None:
        is_training = task.eval_step is None and not task.request
        return GroupProgress(saved, self.runner.is_repeatable) if is_training else None

    async def run(self, task: Task, progress: GroupProgress | None = None) -> Group:
        # The older the version with which a task begins, the sooner it is due.
        began = progress.version if progress else None
        ticket = self._tickets[task] = Ticket(priority=-(self._version if began is None else began))
        try:
            return await self._run(task, ticket, progress)
        finally:
            # A cancelled attempt may end after the next has begun.
            if self._tickets.get(task) is ticket:
                del self._tickets[task]

    def queued_seconds(self, task: Task) -> float:
        return self._tickets.get(task, Ticket()).queued_seconds + self._absence.seconds

    async def _run(self, task: Task, ticket: Ticket, progress: GroupProgress | None) -> Group:
        version_at_start, is_eval = self._version, task.eval_step is not None
        if task.request:
            request = msgspec.msgpack.decode(task.request, type=ScriptRequest)
            rollouts = await self.runner.run(task, request.row, request.settings, ticket)
            data = await asyncio.to_thread(encode_group, list(chain(*rollouts)))
            return Group(data, version_at_start)
        number = task.item if is_eval else self._visit_of(task).row
        rows = self._eval_rows if is_eval else self._train_rows
        row = await asyncio.to_thread(rows.__getitem__, number)
        settings = group_settings_for(self._job, is_eval).for_row(row, self._data)

        def group_of(
            rollouts: list[list[Sample]], encode: Callable[[list[Sample]], bytes]
        ) -> Group:
            samples = list(chain(*rollouts))
            versions = [version for each in samples if (version := each.version) is not None]
            summary = summary_of(rollouts, number, row.dataset, settings)
            return Group(encode(samples), min(versions, default=version_at_start), summary=summary)

        try:
            # Its errors name the row, which is not the task's item where data sets have weights.
            rollouts = await self.runner.run(
                replace(task, item=number), row, settings, ticket, progress
            )
        except FilterRejected as rejection:
            rejection.group = await asyncio.to_thread(
                group_of, rejection.rollouts, encode_for_reading
            )
            raise
        if is_eval:
            group = await asyncio.to_thread(group_of, rollouts, encode_for_reading)
            return replace(group, stats=evaluation_stats(rollouts, row.dataset, self._job.eval))
        samples = list(chain(*rollouts))
        if teacher := self._job.trainer.teacher:
            await all_or_none(_ask_teacher(teacher, each) for each in samples if not each.removed)
        group = await asyncio.to_thread(group_of, rollouts, encode_group)
        return replace(group, cost=_cost_of(samples, self._job.trainer), stats=self.take_stats())

    async def load(self, folder: Path, version: int) -> None:
        await (self.engine.load_adapter if self._has_adapter else self.engine.load)(folder, version)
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
        """Raise ActorBroken unless the engine scores the probe as the trainer did."""
        assert weights.probe
        found = probe.distance(await self.engine.probe(), weights.probe.logprobs)
        tolerance = probe.tolerance(self.engine.model.dtype, weights.probe.precision)
        limit = self._job.weights.probe_tolerance or tolerance
        if not found <= limit:
            raise ActorBroken(
                f"With version {weights.version}, the engine's log-probabilities for a fixed input "
                f"are {found:.2g} from the trainer's, where at most {limit:g} is allowed. It may "
                "have skipped tensors whose names it doesn't know. If it is meant to differ, "
                "as when it is quantized, raise weights.probe_tolerance."
            )

    async def sleep(self) -> None:
        await self.engine.sleep()

    def take_pause_seconds(self) -> float:
        return self.engine.take_pause_seconds()

    def take_stats(self) -> Stats:
        """What workflows have recorded since the last call. A script asks for it by name."""
        return self.runner.shared.metrics.take()

    async def close(self) -> None:
        if hasattr(self, "_watching"):
            self._watching.cancel()
        for pool in self._pools.values():
            pool.close()
        if hasattr(self, "runner"):
            await self.runner.close()
        if hasattr(self, "engine"):
            await self.engine.close()

    def _build(self) -> None:
        """The slow imports and reads."""
        self.engine = engine_for(self._job, self._model, self._placement)
        self.engine.model.vocabulary.use_template(custom_template(Path(self._inputs.folder)))
        self.runner = GroupRunner(self._job, self.engine, RewardScorer(self._pools))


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
        needs_reward=is_eval or job.trainer.advantage != "none",
    )


async def _ask_teacher(name: str, sample: Sample) -> None:
    """What it says goes into the journal with the sample, so that a replay needs no teacher."""
    logprobs = await served_model(name).logprobs(sample.tokens, len(sample.prompt_tokens))
    sample.token_data = sample.token_data | {TEACHER_LOGPROBS: logprobs}


def _cost_of(samples: list[Sample], trainer: TrainerSettings) -> int:
    """Estimate the trainer's work. It computes each prompt once, and only reads a flat group."""
    prompts = {tuple(sample.prompt_tokens) for sample in samples}
    tokens = sum(map(len, prompts)) + sum(sample.response_length for sample in samples)
    by_rewards_alone = trainer.advantage in ADVANTAGES and not trainer.overlong_buffer
    is_flat = by_rewards_alone and not mixed_rewards(samples)
    return math.ceil(tokens * _FLAT_GROUP_COST) if is_flat and trainer.skips_flat_groups else tokens


async def call_method(actor: LanguageActor, method: str, arguments: dict[str, Any]) -> Any:
    """Call a method of the actor, or else of its engine. An attribute is returned as it is."""
    found = getattr(actor if hasattr(actor, method) else actor.engine, method)
    result = found(**arguments) if callable(found) else found
    return await result if inspect.isawaitable(result) else result


async def generate_unscored(engine: Any, sample: Sample) -> Sample:
    """The workflow behind `agenerate`. It sets a reward so that the job's is not called."""
    await engine.generate(sample)
    sample.reward = 0
    return sample
