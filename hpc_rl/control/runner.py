"""Stepping environments with a policy."""

from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import closing
from functools import partial
from threading import Event

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from hpc_rl.control.environment import into_space, make_environment, to_vectors
from hpc_rl.control.fragment import Fragment
from hpc_rl.control.policy import Policy
from hpc_rl.spec.control import Env

# Each use of the job's seed has a stream of its own.
_RESETS, _ACTIONS, _EVALUATION = range(3)


class Runner:
    """Copies of an environment, whose episodes go on from one fragment to the next."""

    def __init__(self, settings: Env, seed: int) -> None:
        self._settings = settings
        self._seed = seed
        self._copies = _Copies(settings, settings.copies)
        self._observations: np.ndarray | None = None
        self._returns = np.zeros(settings.copies)

    def fragment(self, policy: Policy, version: int, task: int, stop: Event) -> Fragment:
        # No other replica runs this task, so none shares these streams.
        random = np.random.default_rng([self._seed, _ACTIONS, task])
        if self._observations is None:
            self._observations = self._copies.start([self._seed, _RESETS, task])
        observations = [self._observations]
        final_observations = [self._observations[:0]]
        steps = []
        returns: list[float] = []
        for _ in range(self._settings.fragment_steps):
            _obey(stop)
            actions, logprobs = policy.sample(self._observations, random)
            self._observations, rewards, terminated, truncated = self._copies.step(actions)
            self._returns += rewards
            if (ended := terminated | truncated).any():
                final_observations.append(self._observations[truncated])
                returns += self._returns[ended].tolist()
                self._returns[ended] = 0
                self._observations = self._copies.restart(ended)
            observations.append(self._observations)
            steps.append((actions, logprobs, rewards, terminated, truncated))
        actions, logprobs, rewards, terminated, truncated = map(np.stack, zip(*steps, strict=True))
        return Fragment(
            task=task,
            version=version,
            observations=np.stack(observations),
            actions=actions,
            logprobs=logprobs.astype(np.float32),
            rewards=rewards.astype(np.float32),
            terminated=terminated,
            truncated=truncated,
            final_observations=np.concatenate(final_observations),
            returns=returns,
        )

    def episode(self, policy: Policy, number: int, stop: Event) -> float:
        """The return of the likeliest actions, from a start that the number alone decides."""
        with closing(_Copies(self._settings, 1)) as copy:
            observations = copy.start([self._seed, _EVALUATION, number])
            total = 0.0
            while True:
                _obey(stop)
                observations, rewards, terminated, truncated = copy.step(policy.best(observations))
                total += float(rewards.item())
                if terminated or truncated:
                    return total

    def close(self) -> None:
        self._copies.close()


class _Copies:
    """Reset only on request, so that the state in which an episode ended is seen."""

    def __init__(self, settings: Env, count: int) -> None:
        self._envs = SyncVectorEnv(
            [partial(make_environment, settings)] * count,
            copy=False,
            autoreset_mode=AutoresetMode.DISABLED,
        )
        self._vectors = partial(to_vectors, self._envs.single_observation_space)

    def start(self, entropy: Sequence[int]) -> np.ndarray:
        seeds = np.random.SeedSequence(entropy).generate_state(self._envs.num_envs)
        return self._vectors(self._envs.reset(seed=seeds.tolist())[0])

    def restart(self, ended: np.ndarray) -> np.ndarray:
        return self._vectors(self._envs.reset(options={"reset_mask": ended})[0])

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        taken = into_space(self._envs.single_action_space, actions)
        observations, rewards, terminated, truncated, _ = self._envs.step(taken)
        return self._vectors(observations), rewards, terminated, truncated

    def close(self) -> None:
        self._envs.close()


def _obey(stop: Event) -> None:
    if stop.is_set():
        raise CancelledError
