"""Stepping environments with policies."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing
from threading import Event

import numpy as np

from hpc_rl.control.cast import Cast
from hpc_rl.control.environment import make_environment
from hpc_rl.control.fragment import Episode, Fragment
from hpc_rl.control.policy import Policy
from hpc_rl.control.spaces import stacked
from hpc_rl.control.stage import Stage, joined
from hpc_rl.rollout.actor import ContractError
from hpc_rl.spec.job import Job
from hpc_rl.stats import Count, Mean, Stats

Policies = Mapping[str, Policy]

# Each use of the job's seed has a stream of its own.
_RESETS, _ACTIONS, _EVALUATION = range(3)


class Runner:
    """Copies of an environment, whose episodes go on from one fragment to the next."""

    def __init__(self, job: Job, cast: Cast) -> None:
        assert job.env
        self._job, self._settings, self._cast = job, job.env, cast
        self._stages: list[Stage] = []
        self._resources = ExitStack()

    def open(self) -> None:
        """Make the copies, which only fragments need."""
        for _ in range(self._settings.copies):
            self._stages.append(self._new_stage(self._resources))

    def fragment(self, policies: Policies, version: int, task: int, stop: Event) -> Fragment:
        # No other replica runs this task, so none shares these streams.
        random = np.random.default_rng([self._job.seed, _ACTIONS, task])
        if not self._stages[0].waiting:
            self._start(self._stages, _RESETS, task)
        try:
            env_steps, episodes = self._play(policies, random, stop)
        finally:
            # Also those of a cancelled task, which would be older than the next one's version.
            made = [trail for stage in self._stages for trail in stage.cut(version)]
        by_module = defaultdict(list)
        for trail in made:
            by_module[trail.module].append(trail)
        trails = {name: joined(each) for name, each in by_module.items()}
        self._require_finite_returns(episodes)
        for each in trails.values():
            self._require_finite("a reward", each.rewards, each.discounted)
            self._require_finite("an observation", *each.observations)
        return Fragment(
            task=task, version=version, env_steps=env_steps, trails=trails, episodes=episodes
        )

    def episode(self, policies: Policies, number: int, stop: Event) -> Episode:
        """Of the likeliest actions, from a start that the number alone decides."""
        with ExitStack() as resources:
            stage = self._new_stage(resources)
            self._start([stage], _EVALUATION, number)
            for _ in range(self._job.eval.max_steps):
                _step([stage], policies, None, stop)
                stage.cut(version=0)
                if not stage.waiting:
                    break
        self._require_finite_returns([episode := stage.episode()])
        return episode

    def stats(self, episode: Episode) -> Stats:
        """Of an evaluation's episode."""
        stats: Stats = {"reward": Mean(episode.reward), "count": Count(1)}
        if len(self._job.modules) > 1:
            stats |= {f"{name}/reward": Mean(each) for name, each in episode.by_module.items()}
        return stats

    def close(self) -> None:
        self._resources.close()

    def _play(
        self, policies: Policies, random: np.random.Generator, stop: Event
    ) -> tuple[int, list[Episode]]:
        """A copy goes on, for up to as long again, while a move awaits its outcome."""
        length = self._settings.fragment_steps * self._stages[0].environment.steps_a_round
        playing, env_steps, episodes = self._stages, 0, []
        for number in range(2 * length):
            if number >= length and not (playing := list(filter(Stage.in_suspense, playing))):
                break
            _step(playing, policies, random, stop)
            env_steps += len(playing)
            for stage in playing:
                if not stage.waiting:
                    episodes.append(stage.episode())
                    stage.reset()
        return env_steps, episodes

    def _require_finite_returns(self, episodes: list[Episode]) -> None:
        returns = [total for episode in episodes for total in episode.by_module.values()]
        self._require_finite("a reward", np.array(returns))

    def _require_finite(self, what: str, *arrays: np.ndarray) -> None:
        """Once journalled, such a fragment would fail every replay of its step."""
        if not all(np.isfinite(each).all() for each in arrays):
            raise ContractError(
                f"The environment {self._settings.id} gave {what} that is NaN or infinite. "
                "Make it give finite numbers."
            )

    def _new_stage(self, resources: ExitStack) -> Stage:
        environment = resources.enter_context(closing(make_environment(self._settings)))
        trained = {name for name, module in self._job.modules.items() if not module.frozen}
        return Stage(environment, self._cast, trained, self._job.trainer.gamma)

    def _start(self, stages: Sequence[Stage], stream: int, number: int) -> None:
        seeds = np.random.SeedSequence([self._job.seed, stream, number]).generate_state(len(stages))
        for stage, seed in zip(stages, seeds.tolist(), strict=True):
            stage.reset(seed)


def _step(
    stages: Sequence[Stage], policies: Policies, random: np.random.Generator | None, stop: Event
) -> None:
    """Each policy chooses for its agents in all copies at once."""
    if stop.is_set():
        raise CancelledError
    waiting = defaultdict(list)
    for stage in stages:
        for member in stage.waiting:
            waiting[member.module].append(member)
    for name, seats in waiting.items():
        policy = policies[name]
        actions, logprobs = policy.choose(stacked([member.observation for member in seats]), random)
        moves = zip(actions, logprobs.tolist(), strict=True)
        commands = policy.spaces.actions.decode(actions)
        for member, move, command in zip(seats, moves, commands, strict=True):
            member.move, member.command = move, command
    for stage in stages:
        stage.step()
