"""A prompt becomes a group of scored rollouts, through a workflow, an engine and a reward."""

import asyncio
import copy
import inspect
import reprlib
from collections.abc import Callable, Coroutine, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from msgspec.structs import replace

from hpc_rl.errors import BadInput
from hpc_rl.host.children import kill_subprocesses_on_failure
from hpc_rl.lm.check.job_checks import import_functions
from hpc_rl.lm.data.rows import Row
from hpc_rl.lm.rewards.functions import reward_setups
from hpc_rl.lm.rewards.pool import RewardError, RewardPool, RewardScorer
from hpc_rl.lm.rollout.workflow_engine import WorkflowEngine
from hpc_rl.lm.rollout.workflow_rules import WorkflowRuleError, checked_siblings
from hpc_rl.lm.rollout.workflows import resolve_filter, resolve_workflow
from hpc_rl.lm.sample import Sample, SampleError
from hpc_rl.lm.user_code import call_off_loop
from hpc_rl.rollout.actor import ContractError, RolloutRejected, Task
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.data import DataSettings
from hpc_rl.spec.sections.rollout import Sampling
from hpc_rl.stats import Stats

if TYPE_CHECKING:
    from hpc_rl.lm.engines import Engine
    from hpc_rl.lm.rollout.workshop import Workshop

T = TypeVar("T")


class GroupSettings(NamedTuple):
    """How to make one group. It may differ from task to task."""

    workflow: str
    workflow_kwargs: dict[str, Any]
    group_size: int
    sampling: Sampling
    is_eval: bool
    filter: str | None = None
    # Without it, a sample that nothing scores keeps None for its reward.
    needs_reward: bool = True
    # How the row's named data set shapes prompts. None is as the job's `data` section does.
    data: DataSettings | None = None

    def for_row(self, row: Row, data: DataSettings) -> "GroupSettings":
        """`hpc-rl eval` takes the training sets where there are no others."""
        sets = (self.is_eval and data.sets("eval")) or data.sets("train")
        if not row.dataset:
            return self
        return self._replace(data=replace(sets[row.dataset].settings, train=None, eval=None))


class GroupRunner:
    """Runs the job's workflow and rewards on an engine."""

    shop: "Workshop"

    def __init__(
        self, job: Job, build_engine: Callable[[], "Engine"], scorer: RewardScorer | None
    ) -> None:
        """`build_engine` is slow, and is called in a thread."""
        self._job = job
        self._build_engine = build_engine
        self._scorer = scorer

    @classmethod
    def of_replica(
        cls, job: Job, model: Path, replica: int = 0, template: str | None = None
    ) -> Self:
        """With the job's engine, and a pool of processes for each reward."""

        def build() -> "Engine":
            from hpc_rl.lm.engines import build_engine

            precision, trusted = job.trainer.precision, job.trust_remote_code
            engine = build_engine(model, job.rollout, precision, replica, trusted)
            engine.model.vocabulary.use_template(template)
            return engine

        size = job.rollout.reward_processes
        pools = {name: RewardPool(setup, size) for name, setup in reward_setups(job).items()}
        return cls(job, build, RewardScorer(pools) if pools else None)

    @property
    def engine(self) -> "Engine":
        return self.shop.engine

    async def start(self) -> None:
        try:
            if self._scorer:
                await self._scorer.start()
            await asyncio.to_thread(self._open)
        except (BadInput, RewardError) as error:
            raise ContractError(str(error)) from None
        await self.engine.start()

    async def close(self) -> None:
        if self._scorer:
            self._scorer.close()
        if hasattr(self, "shop"):
            await self.shop.close()

    def take_stats(self) -> Stats:
        """What workflows have recorded since the last call."""
        stats, self.shop.stats = self.shop.stats, {}
        return stats

    async def make(self, task: Task, row: Row, recipe: GroupSettings) -> list[list[Sample]]:
        """Each rollout's siblings. A row with no tokens is rendered here.

        Raises Rejected and ContractError.
        """
        kind = "evaluation task" if recipe.is_eval else "task"
        place = f"{kind} {task.id} (row {task.item + 1})"
        indices = range(task.id * recipe.group_size, (task.id + 1) * recipe.group_size)
        try:
            rollouts = await _all_or_none(self._roll_out(task, row, recipe, n) for n in indices)
            samples = [sample for siblings in rollouts for sample in siblings]
            if not samples:
                raise RolloutRejected(f"workflow {recipe.workflow} rejected every rollout")
            await self.shop.score(samples, recipe.needs_reward)
        except (WorkflowRuleError, SampleError) as rule:
            raise ContractError(
                f"Workflow {recipe.workflow} broke a rule on {place}: {str(rule).rstrip('.')}."
            ) from None
        if recipe.filter:
            await _apply_filter(recipe.filter, samples, place)
        return [siblings for siblings in rollouts if siblings]

    def _open(self) -> None:
        """The slow imports and reads."""
        from hpc_rl.lm.rollout.workshop import Workshop

        self.shop = Workshop(self._job, self._build_engine(), self._scorer)
        import_functions(self._job.rollout)

    async def _roll_out(
        self, task: Task, row: Row, recipe: GroupSettings, index: int
    ) -> list[Sample]:
        prompt, label, metadata = copy.deepcopy((row.prompt, row.label, row.metadata))
        sample = Sample(prompt=prompt, label=label, metadata=metadata, tokens=list(row.tokens))
        sample.index, sample.rollout_id, sample.group_index = index, index, task.id
        sample.tokens = sample.tokens or self.shop.tokens_of(sample, recipe.data)
        stream = f"{self._job.seed}/{task.eval_step}/{index}"
        engine = WorkflowEngine(self.shop, recipe, sample, stream)
        running = resolve_workflow(recipe.workflow)(engine, sample, **recipe.workflow_kwargs)
        if not inspect.isawaitable(running):
            raise WorkflowRuleError("it must be an async function")
        with kill_subprocesses_on_failure():
            siblings = checked_siblings(await running, index, task.id)
        for sibling in siblings:
            # An engine reports experts at the end, which a stream that was left never reached.
            if engine.replay.routing and sibling.routed_experts is None:
                await self.engine.record_routing(sibling)
        return siblings


async def _apply_filter(name: str, samples: list[Sample], place: str) -> None:
    verdict = await call_off_loop(resolve_filter(name), samples)
    if verdict not in (True, False):
        raise ContractError(
            f"Filter {name} broke a rule on {place}: it must return True or False, not "
            f"{reprlib.repr(verdict)}."
        )
    if not verdict:
        raise RolloutRejected(f"filter {name} rejected the group")


async def _all_or_none(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The first failure cancels the rest, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in work]
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise first
