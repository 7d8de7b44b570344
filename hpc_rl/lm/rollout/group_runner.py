"""Running one group: a prompt's rollouts go through the workflow, the rewards and the filter."""

import asyncio
import copy
import inspect
import reprlib
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from functools import partial
from typing import Any, TypeVar

from hpc_rl.host.children import kill_subprocesses_on_failure
from hpc_rl.lm.agents.chat_format import ChatFormat
from hpc_rl.lm.agents.endpoint import Endpoint
from hpc_rl.lm.agents.tools import Toolbox
from hpc_rl.lm.data.prompts import PromptRenderer
from hpc_rl.lm.data.rows import Row
from hpc_rl.lm.engines.engine import Engine
from hpc_rl.lm.envs.environments import Environments
from hpc_rl.lm.repeatable import is_repeatable
from hpc_rl.lm.rewards.pool import RewardScorer
from hpc_rl.lm.rollout.engine_queue import EngineQueue, Ticket
from hpc_rl.lm.rollout.progress import GroupProgress, RolloutRecord
from hpc_rl.lm.rollout.workflow_engine import (
    GroupSettings,
    SharedParts,
    WorkflowEngine,
    WorkflowMetrics,
)
from hpc_rl.lm.rollout.workflow_rules import RuleError, checked_siblings, require_rewards
from hpc_rl.lm.rollout.workflows import resolve_filter, resolve_workflow
from hpc_rl.lm.sample import Sample, SampleError
from hpc_rl.lm.user_code import call_off_loop, resolve_function
from hpc_rl.rollout.actor import ActorBroken, ContractError, RolloutRejected
from hpc_rl.rundir.journal.records import Task
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.data import DataSettings
from hpc_rl.spec.sections.rollout import RolloutSettings
from hpc_rl.stats import Count

T = TypeVar("T")

_SEEDS = 2**30
_SEED_STRIDE = 10_000_019


class FilterRejected(RolloutRejected):
    """The filter's rejection of these rollouts."""

    def __init__(self, name: str, rollouts: list[list[Sample]]) -> None:
        super().__init__(f"filter {name} rejected the group")
        self.rollouts = rollouts


class GroupRunner:
    """Turns a task's row into a group of scored samples."""

    def __init__(self, job: Job, engine: Engine, rewards: RewardScorer) -> None:
        """It imports the user's code, which is slow. Raises BadInput."""
        assert job.data
        rollout = job.rollout
        self._seed = job.seed
        self._data = job.data
        self._vocabulary = engine.model.vocabulary
        # By the settings in which named data sets may differ.
        self._renderers: dict[tuple[str | None, ...], PromptRenderer] = {}
        self.shared = SharedParts(
            settings=rollout,
            engine=engine,
            queue=EngineQueue(engine),
            rewards=rewards,
            toolbox=Toolbox(rollout.tools),
            chat=ChatFormat(self._renderer_for(job.data).template, rollout.tool_parser),
            endpoint=Endpoint(job.model or engine.model.folder.name),
            metrics=WorkflowMetrics(),
            environments=Environments(rollout) if rollout.env else None,
        )
        self.is_repeatable = self._is_repeatable(rollout)
        if rollout.filter:
            resolve_filter(rollout.filter)

    async def close(self) -> None:
        self.shared.queue.close()
        if self.shared.environments:
            self.shared.environments.close()
        await self.shared.endpoint.close()

    async def run(
        self,
        task: Task,
        row: Row,
        settings: GroupSettings,
        ticket: Ticket | None = None,
        progress: GroupProgress | None = None,
    ) -> list[list[Sample]]:
        """Returns each rollout's siblings. A row with no tokens is rendered here.

        Raises RolloutRejected and ContractError.
        """
        kind = "evaluation task" if settings.is_eval else "task"
        place = f"{kind} {task.id} (row {task.item + 1})"
        indices = range(task.id * settings.group_size, (task.id + 1) * settings.group_size)
        roll_out = partial(self._roll_out, task, row, settings, ticket or Ticket())
        if progress:
            roll_out = partial(self._go_on, progress, roll_out)
            if progress.restarted:
                self.shared.metrics.record("restarted_rollouts", Count(progress.restarted))
        try:
            rollouts = await all_or_none(map(roll_out, indices))
            samples = [sample for siblings in rollouts for sample in siblings]
            if not samples:
                raise RolloutRejected(f"workflow {settings.workflow} rejected every rollout")
            await self.shared.rewards.score(samples)
            if settings.needs_reward:
                require_rewards(samples)
        except (RuleError, SampleError) as rule:
            raise ContractError(
                f"Workflow {settings.workflow} broke a rule on {place}: {str(rule).rstrip('.')}."
            ) from None
        rollouts = [siblings for siblings in rollouts if siblings]
        if settings.filter and not await _is_accepted(settings.filter, samples, place):
            raise FilterRejected(settings.filter, rollouts)
        return rollouts

    def _is_repeatable(self, rollout: RolloutSettings) -> bool:
        """Whether all the user's code that a rollout runs is marked so."""
        workflow, environments = resolve_workflow(rollout.workflow), self.shared.environments
        marks = [rollout.workflow.isidentifier() or is_repeatable(workflow)]
        if rollout.agent:
            marks.append(is_repeatable(resolve_function("rollout.agent", rollout.agent, {})))
        if environments:
            marks.append(environments.is_repeatable)
        return all(marks) and self.shared.toolbox.is_repeatable

    async def _go_on(
        self,
        progress: GroupProgress,
        roll_out: Callable[..., Awaitable[list[Sample]]],
        index: int,
    ) -> list[Sample]:
        if index in progress.finished:
            continued = sum(sum(each.loss_mask) for each in progress.finished[index])
        else:
            record = progress.record_of(index)
            try:
                progress.finish(index, await roll_out(index, record))
            except Exception as error:
                record.has_failed = not isinstance(error, ActorBroken)
                raise
            continued = record.continued_tokens
        if continued:
            self.shared.metrics.record("continued_tokens", Count(continued))
        return progress.finished[index]

    def _renderer_for(self, data: DataSettings) -> PromptRenderer:
        key = (data.prompt_key, data.answer_key, data.system, data.template)
        if key not in self._renderers:
            self._renderers[key] = PromptRenderer(data, self._vocabulary)
        return self._renderers[key]

    async def _roll_out(
        self,
        task: Task,
        row: Row,
        settings: GroupSettings,
        ticket: Ticket,
        index: int,
        record: RolloutRecord | None = None,
    ) -> list[Sample]:
        prompt, label, metadata = copy.deepcopy((row.prompt, row.label, row.metadata))
        sample = Sample(prompt=prompt, label=label, metadata=metadata, tokens=list(row.tokens))
        sample.index, sample.rollout_id, sample.group_index = index, index, task.id
        renderer = self._renderer_for(settings.data or self._data)
        if not sample.tokens and prompt != "":
            sample.tokens = renderer.tokens(prompt, renderer.columns_of(sample))
        seed = f"{self._seed}/{task.eval_step}/{index}"
        task_seed = _task_seed(task, self._seed, settings.is_eval)
        engine = WorkflowEngine(
            self.shared, settings, renderer, sample, seed, ticket, task_seed, record
        )
        running = resolve_workflow(settings.workflow)(engine, sample, **settings.workflow_kwargs)
        if not inspect.isawaitable(running):
            raise RuleError("it must be an async function")
        with kill_subprocesses_on_failure():
            siblings = checked_siblings(await running, index, task.id)
        for sibling in siblings:
            # An engine reports experts at the end, so a stream that was left early has none.
            if engine.recording.routing and sibling.routed_experts is None:
                await self.shared.engine.record_routing(sibling)
        return siblings


def _task_seed(task: Task, job_seed: int, is_eval: bool) -> int:
    """Below 2**31, which every library takes. An evaluation's are the same in every run."""
    return _SEEDS + task.id if is_eval else (job_seed * _SEED_STRIDE + task.id) % _SEEDS


async def _is_accepted(name: str, samples: list[Sample], place: str) -> bool:
    accepted = await call_off_loop(resolve_filter(name), samples)
    if accepted not in (True, False):
        raise ContractError(
            f"Filter {name} broke a rule on {place}: it must return True or False, not "
            f"{reprlib.repr(accepted)}."
        )
    return bool(accepted)


async def all_or_none(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Await all. The first failure cancels the rest, and is raised without an ExceptionGroup."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in work]
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise first
