"""One copy of an environment, played episode after episode, and what its agents did there."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from threading import Event
from typing import Any

import numpy as np

from hpc_rl.control.fragment import OUTLIER_FACTOR, Episode, Fragment, PackedTrajectories
from hpc_rl.control.policies.policy import Policy
from hpc_rl.control.policies.spaces import Array, Observation, Spaces, stacked
from hpc_rl.control.rollout.environment import Agent, AgentTurn, Environment, make_environment
from hpc_rl.control.rollout.policy_mapping import PolicyMapping
from hpc_rl.rollout.actor import ContractError
from hpc_rl.spec.job import Job
from hpc_rl.stats import Count, Mean, Stats


@dataclass(slots=True)
class Trajectory:
    module: str
    # One more than it has steps.
    observations: list[Observation]
    # The version that chose its first move, if that was in an earlier fragment.
    carried: int | None = None
    # The action, its log-probability, the reward and the discounted sum so far.
    steps: list[tuple[Array, float, float, float]] = field(default_factory=list)
    terminated: bool = False


@dataclass(slots=True)
class AgentState:
    """One agent's place."""

    agent: Agent
    module: str
    spaces: Spaces
    observation: Observation = ()
    # What it is about to do, as the environment takes it.
    command: Any = None
    # Its last action and that one's log-probability, until it learns what came of it.
    move: tuple[Array, float] | None = None
    # The version that chose that move, once a fragment has ended with it open.
    carried: int | None = None
    trail: Trajectory | None = None
    discounted: float = 0.0
    # The size of its rewards of late. It at most doubles in a step, so a burst stays wild.
    usual: float = 1.0


class EnvInstance:
    def __init__(
        self, environment: Environment, cast: PolicyMapping, trained: Collection[str], gamma: float
    ) -> None:
        self.environment = environment
        # Those that are to act now.
        self.waiting: list[AgentState] = []
        self._seats = {
            agent: AgentState(agent, module, cast.spaces[module])
            for agent, module in zip(environment.agents, cast.modules, strict=True)
        }
        self._trained = trained
        self._gamma = gamma
        self._returns: dict[Agent, float] = defaultdict(float)
        self._trails: list[Trajectory] = []

    def reset(self, seed: int | None = None) -> None:
        self._returns.clear()
        for member in self._seats.values():
            member.move, member.carried, member.trail, member.discounted = None, None, None, 0.0
        self._hear(self.environment.reset(seed))
        if not self.waiting:
            raise ContractError("The environment has no agent after a reset. Give it at least one.")

    def step(self) -> None:
        """Once each waiting seat has its command. If none waits afterwards, the episode is over."""
        self._hear(self.environment.step({member.agent: member.command for member in self.waiting}))

    def episode(self) -> Episode:
        """The one that is being played, so far."""
        returns = defaultdict(list)
        for agent, total in self._returns.items():
            returns[self._seats[agent].module].append(total)
        counted = [name for name in returns if name in self._trained] or returns
        reward = _mean([total for name in counted for total in returns[name]])
        return Episode(reward, {name: _mean(totals) for name, totals in returns.items()})

    def in_suspense(self) -> bool:
        """Whether a move that is to be trained on awaits its outcome, as it does between turns."""
        return any(
            member.move and member.module in self._trained for member in self._seats.values()
        )

    def cut(self, version: int) -> list[Trajectory]:
        """Hand over the trails. The episode goes on, in new ones, which open moves will begin."""
        trajectories, self._trails = self._trails, []
        for member in self._seats.values():
            member.trail = None
            if member.move and member.carried is None:
                member.carried = version
        return trajectories

    def _hear(self, turns: list[AgentTurn]) -> None:
        self.waiting = []
        for agent, observation, reward, terminated, truncated in turns:
            member, reward = self._seats[agent], float(reward)
            self._returns[agent] += reward
            member.discounted = self._gamma * member.discounted + reward
            before = member.observation
            if not terminated:
                member.observation = member.spaces.encode(observation)
            if member.move and member.module in self._trained:
                if not member.trail:
                    member.trail = Trajectory(member.module, [before], member.carried)
                    self._trails.append(member.trail)
                member.trail.observations.append(member.observation)
                member.trail.steps.append((*member.move, reward, member.discounted))
                member.trail.terminated = bool(terminated)
            member.move = member.carried = None
            if abs(reward) > OUTLIER_FACTOR * member.usual:
                # The trainer skips this fragment, so the next ones must hold no trace of it.
                member.discounted = 0.0
            member.usual = max(1.0, min(abs(reward), 2 * member.usual))
            if terminated or truncated:
                member.trail, member.discounted = None, 0.0
            else:
                self.waiting.append(member)


def pack_trajectories(trajectories: Sequence[Trajectory]) -> PackedTrajectories:
    actions, *numbers = zip(*(step for trail in trajectories for step in trail.steps), strict=True)
    logprobs, rewards, discounted = np.array(numbers, np.float32)
    return PackedTrajectories(
        lengths=np.array([len(trail.steps) for trail in trajectories]),
        terminated=np.array([trail.terminated for trail in trajectories]),
        observations=list(stacked([each for trail in trajectories for each in trail.observations])),
        actions=np.array(actions),
        logprobs=logprobs,
        rewards=rewards,
        discounted=discounted,
        carried={
            n: trail.carried for n, trail in enumerate(trajectories) if trail.carried is not None
        },
    )


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)


# MERGED: Stepping environments with policies.

Policies = Mapping[str, Policy]

# Each use of the job's seed has a stream of its own.
_RESETS, _ACTIONS, _EVALUATION = range(3)


class EnvRunner:
    """Copies of an environment, whose episodes go on from one fragment to the next."""

    def __init__(self, job: Job, cast: PolicyMapping) -> None:
        assert job.env
        self._job, self._settings, self._cast = job, job.env, cast
        self._stages: list[EnvInstance] = []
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
        trajectories = {name: pack_trajectories(each) for name, each in by_module.items()}
        self._require_finite_returns(episodes)
        for each in trajectories.values():
            self._require_finite("a reward", each.rewards, each.discounted)
            self._require_finite("an observation", *each.observations)
        return Fragment(
            task=task,
            version=version,
            env_steps=env_steps,
            trajectories=trajectories,
            episodes=episodes,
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
            if number >= length and not (playing := list(filter(EnvInstance.in_suspense, playing))):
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

    def _new_stage(self, resources: ExitStack) -> EnvInstance:
        environment = resources.enter_context(closing(make_environment(self._settings)))
        trained = {name for name, module in self._job.modules.items() if not module.frozen}
        return EnvInstance(environment, self._cast, trained, self._job.trainer.gamma)

    def _start(self, stages: Sequence[EnvInstance], stream: int, number: int) -> None:
        seeds = np.random.SeedSequence([self._job.seed, stream, number]).generate_state(len(stages))
        for stage, seed in zip(stages, seeds.tolist(), strict=True):
            stage.reset(seed)


def _step(
    stages: Sequence[EnvInstance],
    policies: Policies,
    random: np.random.Generator | None,
    stop: Event,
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
