"""Warnings that a run is not learning, from its latest lines of metrics."""

from collections.abc import Iterator
from itertools import islice
from statistics import fmean

from hpc_rl.fs.lines import Line, every_line
from hpc_rl.monitor.formatting import number
from hpc_rl.rundir.layout import RunDir
from hpc_rl.rundir.learning import before_filter
from hpc_rl.rundir.state import State
from hpc_rl.spec.job import Job

# A warning is about the latest steps. A live run needs a few of them.
_STEPS, _MIN_STEPS = 10, 3
# Shares of the groups with mixed rewards, of the responses, and of the attempts.
_NO_SIGNAL, _MOSTLY, _ALL, _MANY_FAIL = 0.05, 0.5, 0.95, 0.2
# The entropy has collapsed below this part of what it began with, unless the reward has come this
# far from the lowest to the highest that any rollout had.
_COLLAPSE, _SOLVED = 0.1, 0.8


def learning_warnings(run: RunDir, state: State, lines: list[Line]) -> list[str]:
    """`lines` are the last of metrics.jsonl. Those from before a change of settings don't count."""
    recent = [each for each in lines[-_STEPS:] if each.get("revision", 0) == len(state.earlier)]
    if len(recent) < (1 if state.ending else _MIN_STEPS) or state.job.trainer.is_supervised:
        return []
    window, job = _Window(recent), state.job
    if job.family == "control":
        return [*_constant_returns(run, window), *_failing(job, window)]
    found = [*_no_signal(job, window), *_cut_off(job, window), *_failing(job, window)]
    return [*found, *_collapsed(run, job, window)]


class _Window:
    """The metrics of some steps, from before any filter."""

    def __init__(self, lines: list[Line]) -> None:
        self.lines = list(map(before_filter, lines))
        self.words = f"the last {len(lines)} step(s)"

    def values(self, name: str) -> list[float]:
        found = (line.get(name) for line in self.lines)
        return [value for value in found if isinstance(value, int | float)]

    def mean(self, name: str, default: float) -> float:
        return fmean(self.values(name) or [default])


def _start_of(run: RunDir) -> _Window:
    return _Window(list(islice(every_line(run.metrics), _STEPS)))


def _no_signal(job: Job, window: _Window) -> Iterator[str]:
    rewards = {*window.values("reward_min"), *window.values("reward_max")}
    lead, mixed = f"No learning signal: in {window.words},", window.mean("mixed_share", 1)
    if job.trainer.advantage == "none" or job.trainer.teacher:
        return
    if len(rewards) == 1 and not mixed:
        reward = float(rewards.pop())
        harder = " If that is its best, the model needs harder prompts in data.train." * (
            reward > 0
        )
        yield (
            f"{lead} every reward was {number(reward)}. Look at rollout.reward, and at some "
            f"samples with `hpc-rl rollouts RUN`.{harder}"
        )
    elif job.trainer.learns_from_mixed_groups_only and mixed < _NO_SIGNAL:
        data = "data.train" if job.data and job.data.curriculum else "data.curriculum"
        yield (
            f"{lead} {mixed:.0%} of the groups had rewards that differ, and only those have a "
            "gradient. Look at rollout.group_size, rollout.sampling.temperature and "
            f"{data}. `hpc-rl prompts RUN` shows what is too easy or too hard."
        )


def _cut_off(job: Job, window: _Window) -> Iterator[str]:
    """Many a model learns in its first steps to stop in time."""
    shares = window.values("truncated_share") or [0]
    limit = _MOSTLY if len(shares) == _STEPS else _ALL
    if min(fmean(shares), fmean(shares[-_MIN_STEPS:])) > limit:
        most = job.rollout.sampling.max_new_tokens
        has_turns = job.rollout.workflow not in ("rlvr", "env")
        others = ", and at the limits on a rollout's turns and tokens" * has_turns
        yield (
            f"Most responses are cut off: {fmean(shares):.0%} in {window.words}. Look at "
            f"rollout.sampling.max_new_tokens, which is {most}{others}."
        )


def _failing(job: Job, window: _Window) -> Iterator[str]:
    failed, timed_out = (sum(window.values(f"{kind}_attempts")) for kind in ("failed", "timed_out"))
    refused = sum(window.values("rejected/filter") + window.values("rejected/workflow"))
    attempts = failed + refused + len(window.lines) * job.trainer.batch_size
    if failed < max(_MIN_STEPS, _MANY_FAIL * attempts):
        return
    lead = f"Many rollouts fail: {failed} of {attempts} attempts at a group in {window.words}"
    if 2 * timed_out > failed:
        yield f"{lead}, mostly by running out of time. Look at rollout.timeout."
    else:
        keys = "env.id" if job.family == "control" else "rollout.workflow and rollout.reward"
        yield f"{lead}. Look at {keys}. `hpc-rl logs RUN` has the errors."


def _collapsed(run: RunDir, job: Job, window: _Window) -> Iterator[str]:
    """A model that solves its task, or follows a teacher, is rightly sure of itself."""
    if job.trainer.teacher or not (entropies := window.values("entropy")):
        return
    start, now = _start_of(run), fmean(entropies[-_MIN_STEPS:])
    first, both = max(start.values("entropy"), default=0), _Window(start.lines + window.lines)
    low, high = min(both.values("reward_min"), default=0), max(both.values("reward_max"), default=0)
    reward = fmean(window.values("reward")[-_MIN_STEPS:] or [low])
    is_solved = high > low and reward >= low + _SOLVED * (high - low)
    if now < _COLLAPSE * first and not is_solved:
        yield (
            f"The entropy has collapsed, from {first:.2g} to {now:.2g}, so the model has stopped "
            "exploring. Look at trainer.lr, trainer.entropy_weight and trainer.kl_weight. "
            "`hpc-rl fork` goes back to an earlier step."
        )


def _constant_returns(run: RunDir, window: _Window) -> Iterator[str]:
    """An agent that has learned its task also has constant returns, but not from the start."""
    returns = window.values("reward")
    is_constant = len(returns) == _STEPS and len(set(returns)) == 1
    if is_constant and set(_start_of(run).values("reward")) == set(returns):
        yield (
            f"No learning signal: the mean return has been {number(float(returns[0]))} from the "
            "start. Look at the rewards of env.id, and at trainer.entropy_weight."
        )
