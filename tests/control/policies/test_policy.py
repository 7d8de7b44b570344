"""Spaces, and the agreement of the replicas' policy with the trainer's."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from hpc_rl import ActorCritic, Policy
from hpc_rl.rundir.journal.records import Task
from tests.control.rig import OWN, PLAIN, Rig, env

CLASSIC = ["Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1"]


@pytest.mark.parametrize(
    ("name", "module"),
    [
        *(
            (name, {})
            for name in ["Steering", "Nested", "Film", "Switches", "Lamp", "Duel", *CLASSIC]
        ),
        *((name, {}) for name in ["Blackjack-v1", "FrozenLake-v1"]),
        ("Counter", PLAIN),
        ("Pendulum-v1", OWN),
    ],
)
def test_the_replica_and_the_trainer_agree_on_log_probabilities(tmp_path, name, module):
    rig = Rig(tmp_path, env(name), modules={"default": module})
    # Training on one group gives the module statistics to normalise by.
    rig.steps(*rig.run(Task(0, 0)))
    (fragment,) = rig.fragments(1)
    trajectories, module = fragment.trajectories["default"], rig.modules["default"]
    acted_on = np.delete(
        np.arange(len(trajectories.observations[0])), (trajectories.lengths + 1).cumsum() - 1
    )
    observations = [torch.tensor(each[acted_on]) for each in trajectories.observations]
    logprobs = module.score_actions(observations, torch.tensor(trajectories.actions)).logprobs
    torch.testing.assert_close(logprobs, torch.tensor(trajectories.logprobs), atol=1e-4, rtol=1e-4)
    assert fragment.version == 3


@pytest.mark.parametrize("name", ["Acrobot-v1", "Steering", "Switches"])
def test_actions_are_drawn_from_the_trainers_distribution(tmp_path, name):
    module = Rig(tmp_path, env(name)).modules["default"]
    module.save(tmp_path / "saved")
    (batch,) = module.description.spaces.blank(20_000)
    actions, _ = Policy.load(tmp_path / "saved").choose([batch + 1], np.random.default_rng(0))
    logprobs, entropies, _ = module.score_actions([torch.tensor(batch + 1)], torch.tensor(actions))
    # Entropy is the mean surprise at a distribution's own draws.
    assert -logprobs.mean().item() == pytest.approx(entropies[0].item(), abs=0.03)


def test_nested_observations_become_one_vector_and_images_with_their_channels_first(tmp_path):
    (fragment,) = Rig(tmp_path, env("Nested")).fragments(0)
    vectors, images = fragment.trajectories["default"].observations
    assert vectors[3].tolist() == [0, 1, 0, 0, 1, 0, 1, 3, 7]
    assert (images.dtype, images.shape[1:]) == (np.uint8, (3, 5, 7))
    assert images[3, 1, 4, 6] == images[3].sum() == 150


def test_stacked_frames_are_channels_and_a_tuple_masks_each_choice(tmp_path):
    (fragment,) = Rig(tmp_path, env("Film")).fragments(0)
    trajectories = fragment.trajectories["default"]
    image = trajectories.observations[1][0]
    assert image.shape == (6, 5, 7) and np.argwhere(image).tolist() == [[4, 4, 6]]
    assert trajectories.actions.tolist() == [[1, 0]] * 8


def test_continuous_actions_span_their_bounds_where_they_have_any():
    space = Box(np.float32([0, -np.inf, 2]), np.float32([100, np.inf, np.inf]))
    actions = ActorCritic.build(space, space).description.spaces.actions
    taken = actions.decode(np.array([[-1, -7, 0], [0.5, 7, 0.5], [4, 0, -1]]))
    assert np.array(taken).tolist() == [[0, -7, 2], [75, 7, 3], [100, 0, 2]]
