"""What staleness gains where a few rollouts are very long. Engines and trainer are simulated.

The figures below are assumed, and are meant to be like those of a 7B model that reasons at length.
Both sides have the same replicas and trainer, and their tasks have the same lengths.
"""

import asyncio
import heapq
import itertools
import math
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import fmean

from benchmarks.speed.bench import Bench
from benchmarks.speed.rows import Row, Series, faster
from benchmarks.speed.simulated import new_run, replicas, trainer_of

REPLICAS, BATCH_SIZE, GROUP_SIZE = 16, 64, 8
# A response's length is log-normal, up to a limit.
MEDIAN_TOKENS, SIGMA, MOST_TOKENS = 2000, 1.0, 32_000
# In seconds. A pass of an engine gives each of its sequences one token.
PASS, PASS_FOR_EACH, UPDATE, TRAINING_A_TOKEN = 0.010, 0.0001, 2.0, 40e-6
# The simulation runs so many times as fast. The controller's own time counts in full.
HASTE = 300
# The first steps find no rollouts under way, and are left out.
WARM_UP, STEPS = 5, 15


class BatchingEngine:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        # For each running sequence, the pass with which it ends and, if it is its group's last,
        # how to hand that in.
        self._ends: list[tuple[int, int, Callable[[], None] | None]] = []
        self._order = itertools.count()
        self._passes, self._counted_until = 0.0, 0.0
        self._timer: asyncio.TimerHandle | None = None

    def make(self, task, hand_in) -> None:
        self._catch_up()
        *shorter, longest = lengths = lengths_of(self._seed, task.id)
        for length in shorter:
            heapq.heappush(self._ends, (self._passes + length, next(self._order), None))
        finish = partial(hand_in, str(sum(lengths)).encode())
        heapq.heappush(self._ends, (self._passes + longest, next(self._order), finish))
        self._catch_up()

    def load(self, done) -> None:
        self._catch_up()
        self._counted_until += UPDATE / HASTE
        asyncio.get_running_loop().call_later(UPDATE / HASTE, done)

    def _catch_up(self) -> None:
        loop = asyncio.get_running_loop()
        now = loop.time()
        if self._timer:
            self._timer.cancel()
        while self._ends:
            a_pass = (PASS + PASS_FOR_EACH * len(self._ends)) / HASTE
            next_end = self._counted_until + (self._ends[0][0] - self._passes) * a_pass
            if next_end > now:
                self._passes += max(0, now - self._counted_until) / a_pass
                self._timer = loop.call_at(next_end, self._catch_up)
                break
            self._counted_until, (self._passes, _, finish) = next_end, heapq.heappop(self._ends)
            if finish:
                finish()
        self._counted_until = max(self._counted_until, now)


def lengths_of(seed: int, task: int) -> list[int]:
    chance = random.Random(f"{seed}/{task}")
    draws = (chance.lognormvariate(math.log(MEDIAN_TOKENS), SIGMA) for _ in range(GROUP_SIZE))
    return sorted(min(math.ceil(draw), MOST_TOKENS) for draw in draws)


def long_tail(bench: Bench) -> Iterator[Row]:
    seeds = range(bench.repeats)
    stale, fresh = ([step_seconds(bench, most, seed) for seed in seeds] for most in (4, 0))
    tokens = BATCH_SIZE * fmean(sum(lengths_of(0, task)) for task in range(1000))
    # A longest rollout may take five steps.
    floor = max(tokens * TRAINING_A_TOKEN, MOST_TOKENS * (PASS + PASS_FOR_EACH) / 5)
    series = Series(stale, "s"), Series(fresh, "s", "staleness 0")
    yield faster("long tails at staleness 4, a simulated step", *series, 2.8, f"{floor:.0f} s")


def step_seconds(bench: Bench, staleness: int, seed: int) -> float:
    def work(groups: list[bytes]) -> None:
        time.sleep(sum(map(int, groups)) * TRAINING_A_TOKEN / HASTE)

    folder, ends = bench.new_folder(f"long-tail-{staleness}"), []
    run = new_run(folder, f"trainer.batch_size={BATCH_SIZE}", f"rollout.max_staleness={staleness}")
    with trainer_of(run) as trainer, replicas(trainer, REPLICAS, partial(BatchingEngine, seed)):
        for _ in range(WARM_UP + STEPS):
            trainer.train(work)
            ends.append(time.perf_counter())
    return HASTE * (ends[-1] - ends[WARM_UP - 1]) / STEPS
