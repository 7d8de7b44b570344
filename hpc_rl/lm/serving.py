"""A replica's work for a RolloutController: each task brings its own row and recipe."""

import asyncio
import inspect
from typing import Any

import msgspec

from hpc_rl.lm.group_maker import Recipe
from hpc_rl.lm.rows import Row
from hpc_rl.lm.sample import Sample, encode_group
from hpc_rl.lm.served import ServedWeights
from hpc_rl.rollout.actor import Group, Task
from hpc_rl.stats import Stats


class Request(msgspec.Struct, frozen=True):
    row: Row
    recipe: Recipe


class ServingActor(ServedWeights):
    async def run(self, task: Task) -> Group:
        version, request = self._version, msgspec.msgpack.decode(task.request, type=Request)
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


async def generate(engine: Any, sample: Sample) -> Sample:
    """The workflow behind `agenerate`. A reward of its own keeps the job's from being called."""
    await engine.generate(sample)
    sample.reward = 0
    return sample
