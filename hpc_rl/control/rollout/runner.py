"""Stepping copies of an environment with policies, and recording the agents' trajectories."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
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

Policies = Mapping[str, Policy]

# Each use of the job's seed has a random stream of its own.
_RESETS, _ACTIONS, _EVALUATION = range(3)


@dataclass(slots=True)
class Trajectory:
    """One agent's consecutive steps within an episode and a fragment."""

    module: str
    # One more than it has steps.
    observations: list[Observation]
    # The version that chose its first action, if that was in an earlier fragment.
    carried: int | None = None
    # The action, its log-probability, the reward and the discounted sum so far.
    steps: list[tuple[Array, float, float, float]] = field(default_factory=list)
    terminated: bool = False


@dataclass(slots=True)
class AgentState:
    """One agent in one copy of the environment, which records its own trajectories."""

    agent: Agent
    module: str
    spaces: Spaces
    is_trained: bool
    observation: Observation = ()
    # Its next action, in the form that the environment takes.
    env_action: Any = None
    # Its last action with the log-probability, until the environment reports the outcome.
    pending: tuple[Array, float] | None = None
    # The version that chose the pending action, if a fragment has ended since.
    carried: int | None = None
    trajectory: Trajectory | None = None
    discounted: float = 0.0
    # The size of its recent rewards. It at most doubles in a step, so a burst stays an outlier.
    usual_reward: float = 1.0

    def reset(self) -> None:
        self.pending, self.carried, self.trajectory, self.discounted = None, None, None, 0.0

    def act(self, action: Array, logprob: float, env_action: Any) -> None:
        self.pending, self.env_action = (action, logprob), env_action

    def observe(self, turn: AgentTurn, gamma: float, started: list[Trajectory]) -> None:
        """Record the outcome of the pending action. A new trajectory is added to `started`."""
        reward, before = float(turn.reward), self.observation
        self.discounted = gamma * self.discounted + reward
        if not turn.terminated:
            self.observation = self.spaces.encode(turn.observation)
        if self.pending and self.is_trained:
            if not self.trajectory:
                self.trajectory = Trajectory(self.module, [before], self.carried)
                started.append(self.trajectory)
            self.trajectory.observations.append(self.observation)
            self.trajectory.steps.append((*self.pending, reward, self.discounted))
            self.trajectory.terminated = bool(turn.terminated)
        self.pending = self.carried = None
        if abs(reward) > OUTLIER_FACTOR * self.usual_reward:
            # The trainer skips this fragment, so the next ones must hold no trace of it.
            self.discounted = 0.0
        self.usual_reward = max(1.0, min(abs(reward), 2 * self.usual_reward))
        if turn.terminated or turn.truncated:
            self.reset()

    def end_fragment(self, version: int) -> None:
        self.trajectory = None
        if self.pending and self.carried is None:
            self.carried = version


class EnvInstance:
    """One copy of an environment, played episode after episode."""

    def __init__(self, environment: Environment, agents: list[AgentState], gamma: float) -> None:
        self.environment = environment
        # The agents that must act now. If there are none, the episode is over.
        self.waiting: list[AgentState] = []
        self._agents = {state.agent: state for state in agents}
        self._gamma = gamma
        self._returns: dict[Agent, float] = defaultdict(float)
        self._successes: list[float] = []
        self._trajectories: list[Trajectory] = []

    def reset(self, seed: int | None = None) -> None:
        self._returns.clear()
        self._successes.clear()
        for state in self._agents.values():
            state.reset()
        self._observe(self.environment.reset(seed))
        if not self.waiting:
            raise ContractError("The environment has no agent after a reset. Give it at least one.")

    def step(self) -> None:
        """Call it once every waiting agent has acted."""
        self._observe(self.environment.step({each.agent: each.env_action for each in self.waiting}))

    def episode(self) -> Episode:
        """The returns of the current episode so far."""
        by_module, trained = defaultdict(list), []
        for agent, total in self._returns.items():
            by_module[self._agents[agent].module].append(total)
            if self._agents[agent].is_trained:
                trained.append(total)
        reward = _mean(trained or list(self._returns.values()))
        means = {name: _mean(totals) for name, totals in by_module.items()}
        return Episode(reward, means, _mean(self._successes) if self._successes else None)

    def awaits_outcome(self) -> bool:
        """Whether an action that will be trained on has no outcome yet, as between turns."""
        return any(state.pending and state.is_trained for state in self._agents.values())

    def take_trajectories(self, version: int) -> list[Trajectory]:
        """The episode goes on in new trajectories, which begin with any pending actions."""
        trajectories, self._trajectories = self._trajectories, []
        for state in self._agents.values():
            state.end_fragment(version)
        return trajectories

    def _observe(self, turns: list[AgentTurn]) -> None:
        self.waiting = []
        for turn in turns:
            state = self._agents[turn.agent]
            self._returns[turn.agent] += float(turn.reward)
            state.observe(turn, self._gamma, self._trajectories)
            if not (turn.terminated or turn.truncated):
                self.waiting.append(state)
            elif state.is_trained and isinstance(turn.info, Mapping) and "is_success" in turn.info:
                self._successes.append(float(np.all(turn.info["is_success"])))


class EnvRunner:
    """The copies of an environment in one replica. Their episodes go on across fragments."""

    def __init__(self, job: Job, mapping: PolicyMapping) -> None:
        assert job.env
        self._job, self._settings, self._mapping = job, job.env, mapping
        self._envs: list[EnvInstance] = []
        self._resources = ExitStack()

    def open(self) -> None:
        """Make the copies, which only fragments need."""
        for _ in range(self._settings.copies):
            self._envs.append(self._new_env(self._resources))

    def fragment(self, policies: Policies, version: int, task: int, stop: Event) -> Fragment:
        # No other replica runs this task, so none shares these streams.
        random = np.random.default_rng([self._job.seed, _ACTIONS, task])
        if not self._envs[0].waiting:
            self._seed_and_reset(self._envs, _RESETS, task)
        try:
            env_steps, episodes = self._play(policies, random, stop)
        finally:
            # Take them also from a cancelled task: they would be older than the next one's version.
            made = [each for env in self._envs for each in env.take_trajectories(version)]
        by_module = defaultdict(list)
        for trajectory in made:
            by_module[trajectory.module].append(trajectory)
        packed = {name: _pack(each) for name, each in by_module.items()}
        self._require_finite_returns(episodes)
        for each in packed.values():
            self._require_finite("a reward", each.rewards, each.discounted)
            self._require_finite("an observation", *each.observations)
        return Fragment(
            task=task, version=version, env_steps=env_steps, trajectories=packed, episodes=episodes
        )

    def episode(self, policies: Policies, number: int, stop: Event) -> Episode:
        """Play one evaluation episode with the likeliest actions. `number` decides its start."""
        with ExitStack() as resources:
            env = self._new_env(resources)
            self._seed_and_reset([env], _EVALUATION, number)
            for _ in range(self._job.eval.max_steps):
                _step([env], policies, None, stop)
                env.take_trajectories(version=0)
                if not env.waiting:
                    break
        self._require_finite_returns([episode := env.episode()])
        return episode

    def stats(self, episode: Episode) -> Stats:
        """The statistics of an evaluation episode."""
        stats: Stats = {"reward": Mean(episode.reward), "count": Count(1)}
        stats |= episode.success_stats()
        if len(self._job.modules) > 1:
            stats |= {f"{name}/reward": Mean(each) for name, each in episode.by_module.items()}
        return stats

    def close(self) -> None:
        self._resources.close()

    def _play(
        self, policies: Policies, random: np.random.Generator, stop: Event
    ) -> tuple[int, list[Episode]]:
        """A copy goes on, for up to twice the length, while an action awaits its outcome."""
        length = self._settings.fragment_steps * self._envs[0].environment.steps_per_round
        playing, env_steps, episodes = self._envs, 0, []
        for number in range(2 * length):
            if number >= length:
                playing = [env for env in playing if env.awaits_outcome()]
            if not playing:
                break
            _step(playing, policies, random, stop)
            env_steps += len(playing)
            for env in playing:
                if not env.waiting:
                    episodes.append(env.episode())
                    env.reset()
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

    def _new_env(self, resources: ExitStack) -> EnvInstance:
        environment = resources.enter_context(closing(make_environment(self._settings)))
        agents = [
            AgentState(agent, name, self._mapping.spaces[name], not self._job.modules[name].frozen)
            for agent, name in zip(environment.agents, self._mapping.modules, strict=True)
        ]
        return EnvInstance(environment, agents, self._job.trainer.gamma)

    def _seed_and_reset(self, envs: Sequence[EnvInstance], stream: int, number: int) -> None:
        seeds = np.random.SeedSequence([self._job.seed, stream, number]).generate_state(len(envs))
        for env, seed in zip(envs, seeds.tolist(), strict=True):
            env.reset(seed)


def _step(
    envs: list[EnvInstance], policies: Policies, random: np.random.Generator | None, stop: Event
) -> None:
    """Each policy chooses for its agents in all copies at once."""
    if stop.is_set():
        raise CancelledError
    by_module = defaultdict(list)
    for env in envs:
        for state in env.waiting:
            by_module[state.module].append(state)
    for name, agents in by_module.items():
        policy = policies[name]
        actions, logprobs = policy.choose(stacked([each.observation for each in agents]), random)
        env_actions = policy.spaces.actions.decode(actions)
        for state, *choice in zip(agents, actions, logprobs.tolist(), env_actions, strict=True):
            state.act(*choice)
    for env in envs:
        env.step()


def _pack(trajectories: Sequence[Trajectory]) -> PackedTrajectories:
    actions, *numbers = zip(*(step for each in trajectories for step in each.steps), strict=True)
    logprobs, rewards, discounted = np.array(numbers, np.float32)
    return PackedTrajectories(
        lengths=np.array([len(each.steps) for each in trajectories]),
        terminated=np.array([each.terminated for each in trajectories]),
        observations=list(stacked([seen for each in trajectories for seen in each.observations])),
        actions=np.array(actions),
        logprobs=logprobs,
        rewards=rewards,
        discounted=discounted,
        carried={n: t.carried for n, t in enumerate(trajectories) if t.carried is not None},
    )


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)
