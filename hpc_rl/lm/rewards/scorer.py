"""All of a job's rewards together."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Protocol

from hpc_rl.lm.rewards.functions import RewardSetup
from hpc_rl.lm.rewards.pool import RewardError
from hpc_rl.lm.rewards.scores import Score, weighted_sum
from hpc_rl.lm.sample import Sample


class Runner(Protocol):
    """Where one reward runs: in a pool of processes, or for `hpc-rl check` in this one."""

    setup: RewardSetup

    async def start(self) -> None: ...
    async def score(self, samples: Sequence[Sample]) -> list[Score | None]: ...
    def close(self) -> None: ...


class Scorer:
    """Gives samples the weighted sum of the rewards. Raises RewardError."""

    def __init__(self, runners: Mapping[str, Runner]) -> None:
        self._runners = runners
        self._weights = {name: runner.setup.weight for name, runner in runners.items()}

    async def start(self) -> None:
        for runner in self._runners.values():
            await runner.start()

    async def score(self, samples: Sequence[Sample]) -> None:
        # A failure lets the other rewards finish: cancelling them would cost their processes.
        calls = {
            name: asyncio.create_task(each.score(samples)) for name, each in self._runners.items()
        }
        await asyncio.gather(*calls.values(), return_exceptions=True)
        results = {name: call.result() for name, call in calls.items()}
        for number, sample in enumerate(samples):
            scores = {name: result[number] for name, result in results.items()}
            try:
                weighted_sum(scores, self._weights).give_to(sample)
            except ValueError as error:
                raise RewardError(str(error)) from None

    def close(self) -> None:
        for runner in self._runners.values():
            runner.close()
