"""For `hpc-rl check`: the job's workflow and rewards, run in this process on scripted replies."""

import asyncio
import dataclasses
import itertools
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from msgspec.structs import replace

from hpc_rl.lm.data.rows import Row
from hpc_rl.lm.engines.engine import Backlog, Engine, ServedModel
from hpc_rl.lm.engines.generation import Chunk, Generation, Token
from hpc_rl.lm.rewards.functions import RewardFunction, RewardSetup, reward_setups
from hpc_rl.lm.rewards.pool import RewardScorer
from hpc_rl.lm.rewards.scores import Score
from hpc_rl.lm.rollout.actor import group_settings_for
from hpc_rl.lm.rollout.group_runner import GroupRunner
from hpc_rl.lm.sample import Sample, decode_group, encode_group
from hpc_rl.rundir.journal.records import Task
from hpc_rl.sandbox.process import use_settings
from hpc_rl.spec.job import Job
from hpc_rl.spec.sections.data import DataSettings

# A workflow may go on until it hears what a script never says.
MAX_REPLIES = 100
# Room for any scripted reply, so that the job's own limit doesn't cut off its answer.
_MIN_NEW_TOKENS = 4096

_Call = tuple[Callable[[], Any], asyncio.Future[Any]]


class ScriptEnded(Exception):
    """The workflow asked for more than MAX_REPLIES."""


class ScriptedEngine(Engine):
    """An engine with no weights. It gives its script's replies in turn, then repeats the last."""

    def __init__(self, model: ServedModel) -> None:
        super().__init__(model)
        self._replies: Iterator[str] = iter(())

    def script(self, replies: Sequence[str]) -> None:
        repeated = itertools.chain(replies, itertools.repeat(replies[-1]))
        self._replies = itertools.islice(repeated, MAX_REPLIES)

    async def start(self) -> None:
        """There is nothing to load."""

    async def close(self) -> None:
        """There is nothing to free."""

    def _has_no_weights(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("A scripted engine has no weights.")

    load = load_adapter = join_group = receive = commit = probe = _has_no_weights
    sleep = set_version = pause = resume = _token_logprobs = _classify = _has_no_weights

    async def backlog(self) -> Backlog:
        return Backlog()

    async def _sample_chunks(self, generation: Generation) -> AsyncGenerator[Chunk, None]:
        reply = next(self._replies, None)
        if reply is None:
            raise ScriptEnded
        vocabulary, finder = self.model.vocabulary, self._stop_finder(generation)
        # A prompt may have opened the reasoning, which a model closes before it answers.
        if style := vocabulary.open_reasoning(generation.tokens):
            reply = f"Let me see.{style.filler}{style.closer}{reply.removeprefix(style.closer)}"
        said = vocabulary.tokenizer.encode(reply, add_special_tokens=False)
        tokens, stopped = [], False
        for token in [*said, *sorted(vocabulary.stop_ids)[:1]][
            : generation.sampling.max_new_tokens
        ]:
            kept = np.array([token], np.int32) if generation.recording.kept_sets else None
            tokens.append(Token(token, 0.0, 0, kept))
            if stopped := finder.add(token):
                break
        shape = (len(generation.tokens) + len(tokens) - 1, *self.model.routing_shape)
        experts = np.zeros(shape, np.int32) if generation.recording.routing else None
        yield Chunk(tokens, experts, at_stop_string=stopped)


class ScriptedRunner:
    """Runs one rollout at a time, all in this process, so that a debugger can reach any of it."""

    def __init__(self, job: Job, model: Path, template: str | None) -> None:
        use_settings(job.sandbox)
        self._loop = asyncio.new_event_loop()
        self._calls: list[_Call] = []
        self.engine = ScriptedEngine(ServedModel.read(model, "float32", job.trust_remote_code))
        self.engine.model.vocabulary.use_template(template)
        runners = {
            name: _LocalReward(setup, self._calls) for name, setup in reward_setups(job).items()
        }
        self.runner = GroupRunner(job, self.engine, RewardScorer(runners))
        settings = group_settings_for(job, is_eval=False)
        budget = max(settings.sampling.max_new_tokens, _MIN_NEW_TOKENS)
        sampling = replace(settings.sampling, max_new_tokens=budget)
        self._settings = settings._replace(group_size=1, sampling=sampling, filter=None)

    def roll_out(self, row: Row, data: DataSettings, replies: Sequence[str]) -> list[Sample]:
        """Raises what the workflow or a reward does."""
        self.engine.script(replies)
        settings = self._settings._replace(data=data)
        [siblings] = self._run(self.runner.run(Task(id=0, item=0), row, settings))
        return list(siblings)

    def close(self) -> None:
        self._run(self.runner.close())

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
    """A reward in this process. A sync one runs as in a pool: on the main thread, with no loop."""

    def __init__(self, setup: RewardSetup, calls: list[_Call]) -> None:
        self.setup = setup
        self._reward = RewardFunction(setup)
        self._calls = calls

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
