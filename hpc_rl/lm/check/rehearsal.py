"""For `hpc-rl check`: the job's workflow and rewards, run in this process on scripted replies."""

import asyncio
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hpc_rl.lm.actor import recipe_of
from hpc_rl.lm.engines.model import ServedModel
from hpc_rl.lm.engines.scripted_engine import ScriptedEngine
from hpc_rl.lm.group_maker import GroupMaker
from hpc_rl.lm.rewards.functions import RewardFunction, RewardSetup, setups_of
from hpc_rl.lm.rewards.scorer import Scorer
from hpc_rl.lm.rewards.scores import Score
from hpc_rl.lm.rows import Row
from hpc_rl.lm.sample import Sample, decode_group, encode_group
from hpc_rl.rollout.actor import Task
from hpc_rl.spec.data import Data
from hpc_rl.spec.job import Job

# Room for any scripted reply, so that the job's own limit doesn't cut off its answer.
_LEAST_BUDGET = 4096

_Call = tuple[Callable[[], Any], asyncio.Future[Any]]


class Rehearsal:
    """One rollout at a time, with nothing in another process, so that a debugger reaches it all."""

    def __init__(self, job: Job, model: Path, template: str | None) -> None:
        self._loop = asyncio.new_event_loop()
        self._calls: list[_Call] = []
        self.engine = ScriptedEngine(ServedModel.read(model, "float32", job.trust_remote_code))
        self.engine.model.vocabulary.use_template(template)
        runners = {name: _LocalReward(setup, self._calls) for name, setup in setups_of(job).items()}
        self.maker = GroupMaker(job, lambda: self.engine, Scorer(runners) if runners else None)
        recipe = recipe_of(job, is_eval=False)
        budget = max(recipe.sampling.max_new_tokens, _LEAST_BUDGET)
        sampling = replace(recipe.sampling, max_new_tokens=budget)
        self._recipe = recipe._replace(group_size=1, sampling=sampling, filter=None)
        self._run(self.maker.start())

    def roll_out(self, row: Row, data: Data, replies: Sequence[str]) -> list[Sample]:
        """Raises what the workflow or a reward does."""
        self.engine.script(replies)
        recipe = self._recipe._replace(data=data)
        [siblings] = self._run(self.maker.make(Task(id=0, item=0), row, recipe))
        return list(siblings)

    def close(self) -> None:
        self._run(self.maker.close())

    def _run(self, work: Any) -> Any:
        task = self._loop.create_task(work)
        task.add_done_callback(lambda _: self._loop.stop())
        while not task.done():
            self._loop.run_forever()
            while self._calls:
                call, result = self._calls.pop(0)
                try:
                    result.set_result(call())
                except SystemExit as error:  # A future can't carry it.
                    result.set_exception(RuntimeError(f"The reward raised {error!r}."))
                except Exception as error:
                    result.set_exception(error)
        return task.result()


class _LocalReward:
    """A sync reward is called as in a process of its own: on the main thread, with no loop."""

    def __init__(self, setup: RewardSetup, calls: list[_Call]) -> None:
        self.setup = setup
        self._reward = RewardFunction(setup)
        self._calls = calls

    async def start(self) -> None:
        """It is imported already."""

    def close(self) -> None:
        """It has no process."""

    async def score(self, samples: Sequence[Sample]) -> list[Score | None]:
        copies = decode_group(encode_group(samples))
        if self._reward.form != "trl":
            return [score for sample in copies for score in await self._score([sample])]
        # It may compare the completions of a group, so it gets one more.
        other = dataclasses.replace(copies[-1], response="I do not know.")
        return (await self._score([*copies, other]))[:-1]

    async def _score(self, samples: list[Sample]) -> list[Score | None]:
        if self._reward.is_async:
            return await self._reward.score_async(samples)
        loop = asyncio.get_running_loop()
        result: asyncio.Future[list[Score | None]] = loop.create_future()
        self._calls.append((partial(self._reward.score, samples), result))
        loop.stop()
        return await result
