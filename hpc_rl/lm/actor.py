"""A replica's work in a language job: a task names a row, and the row becomes a group."""

import asyncio
import math
from pathlib import Path

from hpc_rl.lm.evaluation import evaluation_of
from hpc_rl.lm.group_maker import Recipe
from hpc_rl.lm.mixture import Mixture
from hpc_rl.lm.rows import EVAL_FILE, TRAIN_FILE, Row, Rows
from hpc_rl.lm.sample import Sample, encode_group
from hpc_rl.lm.served import ServedWeights
from hpc_rl.rollout.actor import Group, Task
from hpc_rl.rundir.inputs import Inputs
from hpc_rl.spec.job import Job
from hpc_rl.spec.trainer import ADVANTAGES, Trainer

# Of the cost of training on a group. Enough that flat groups are spread over the ranks too.
_READING = 0.1


class LanguageActor(ServedWeights):
    def __init__(self, job: Job, inputs: Inputs, index: int = 0) -> None:
        assert job.data
        super().__init__(job, inputs, index)
        self._train_rows = Rows(Path(inputs.folder, TRAIN_FILE))
        if inputs.eval_items:
            self._eval_rows = Rows(Path(inputs.folder, EVAL_FILE))
        weights = [each.weight for each in job.data.sets("train").values() if each.weight]
        self._mixture = Mixture(inputs.train_sizes, weights, job.seed) if weights else None

    async def run(self, task: Task) -> Group:
        version_at_start, is_eval = self._version, task.eval_step is not None
        row = await asyncio.to_thread(self._row_of, task)
        assert self._job.data
        recipe = recipe_of(self._job, is_eval).for_row(row, self._job.data)
        rollouts = await self._maker.make(task, row, recipe)
        samples = [sample for siblings in rollouts for sample in siblings]
        versions = [version for sample in samples if (version := sample.version) is not None]
        version = min(versions, default=version_at_start)
        if is_eval:
            return Group(b"", version, stats=evaluation_of(rollouts, row.dataset, self._job.eval))
        data = await asyncio.to_thread(encode_group, samples)
        return Group(data, version, _cost_of(samples, self._job.trainer), self._maker.take_stats())

    def _row_of(self, task: Task) -> Row:
        if task.eval_step is not None:
            return self._eval_rows[task.item]
        return self._train_rows[self._mixture.row_of(task) if self._mixture else task.item]


def recipe_of(job: Job, is_eval: bool) -> Recipe:
    rollout = job.rollout
    size, sampling = rollout.group_size, rollout.sampling
    if is_eval:
        size, sampling = job.eval.samples, job.eval.sampling or sampling
    return Recipe(
        rollout.workflow,
        rollout.workflow_kwargs,
        size,
        sampling,
        is_eval,
        None if is_eval else rollout.filter,
    )


def _cost_of(samples: list[Sample], trainer: Trainer) -> int:
    """An estimate. The trainer computes each distinct prompt once, and only reads a flat group."""
    prompts = {tuple(sample.prompt_tokens) for sample in samples}
    tokens = sum(map(len, prompts)) + sum(sample.response_length for sample in samples)
    by_rewards_alone = trainer.advantage in ADVANTAGES and not trainer.overlong_buffer
    is_flat = by_rewards_alone and len({sample.reward for sample in samples}) == 1
    return math.ceil(tokens * _READING) if is_flat and trainer.skips_flat_groups else tokens
