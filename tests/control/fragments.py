import numpy as np
from gymnasium.spaces import Box

from hpc_rl.control.fragment import Episode, Fragment, PackedTrajectories, encode_fragment
from hpc_rl.control.policies.actor_critic import ActorCritic
from hpc_rl.control.training.objective import PpoObjective

NAMES = ("default", "seldom", "frozen")


def small_objective(settings):
    """For `random_fragment`, of which only every other one has steps for the second module."""
    spaces = Box(-np.inf, np.inf, (3,)), Box(-1, 1, (2,))
    modules = {name: ActorCritic.build(*spaces, hidden=[8]) for name in NAMES}
    return PpoObjective(modules, settings, frozen=["frozen"])


def random_fragment(task, reward=1.0):
    """Twelve steps, with three inputs and two continuous actions."""
    random = np.random.default_rng(task)

    def numbers(*shape):
        return random.standard_normal(shape, dtype=np.float32)

    def trajectories():
        return PackedTrajectories(
            lengths=random.permutation([1, 2, 3, 6]),
            terminated=random.random(4) < 0.5,
            observations=[numbers(16, 3)],
            actions=numbers(12, 2),
            logprobs=numbers(12) - 3,
            rewards=numbers(12) + reward,
            discounted=3 * numbers(12),
        )

    # Forty episodes, whose returns bfloat16 could not hold.
    returns = [1000.125 + 40 * task + number for number in range(40)]
    fragment = Fragment(
        task=task,
        version=0,
        env_steps=12,
        trajectories={name: trajectories() for name in NAMES[: 2 - task % 2]},
        episodes=[Episode(each, dict.fromkeys(NAMES, each)) for each in returns],
    )
    return encode_fragment(fragment)
