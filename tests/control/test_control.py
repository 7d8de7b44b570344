"""One agent: fragments, advantages, spaces, normalisation and faults."""

import asyncio
import subprocess
import sys
from concurrent.futures import CancelledError
from threading import Event

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from hpc_rl import ActorCritic, Policy
from hpc_rl.control import family
from hpc_rl.control.fragment import decode_fragment
from hpc_rl.control.rollout import actor as actor_module
from hpc_rl.control.rollout.policy_mapping import read_mapping
from hpc_rl.control.rollout.runner import EnvRunner
from hpc_rl.errors import BadInput
from hpc_rl.rollout.actor import ActorBroken, ContractError, Task
from hpc_rl.stats import metrics_of
from tests.control import envs
from tests.control.rig import PLAIN, Rig, env, trails_of

OWN = {"network": "tests.control.networks:Own"}
CLASSIC = ["Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1"]


def test_episodes_go_on_across_fragments_and_no_step_is_spent_on_a_reset(tmp_path):
    first, second = Rig(tmp_path, env("Counter", end="truncated")).fragments(0, 1)
    assert trails_of(first.trajectories["default"]) == [([0, 1, 2, 3, 4], [1, 2, 3, 4], False)] * 2
    after = [([4, 5], [5], False), ([0, 1, 2, 3], [1, 2, 3], False)]
    assert trails_of(second.trajectories["default"]) == after * 2
    assert (first.episodes, [each.reward for each in second.episodes]) == ([], [15, 15])


@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_advantages_look_past_a_truncation_and_a_border_but_not_a_termination(tmp_path, end):
    trainer = {"gamma": 0.5, "gae_lambda": 0.8}
    rig = Rig(
        tmp_path, env("Counter", length=3, end=end), modules={"default": PLAIN}, trainer=trainer
    )
    (group,) = rig.run(Task(0, 0))
    value = rig.modules["default"]([torch.arange(4.0)[:, None]])[1].tolist()

    steps = rig.steps(group)

    future = [value[1], value[2], value[3] if end == "truncated" else 0]
    a, b, c = (time + 1 + future[time] / 2 - value[time] for time in range(3))
    expected = [a + 0.4 * b + 0.16 * c, b + 0.4 * c, c, a]
    assert steps.advantages.tolist() == pytest.approx(expected * 2, abs=1e-5)
    targets = np.add(expected, [*value[:3], value[0]]).tolist()
    assert steps.value_targets.tolist() == pytest.approx(targets * 2, abs=1e-5)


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
    logprobs = module.judge(observations, torch.tensor(trajectories.actions)).logprobs
    torch.testing.assert_close(logprobs, torch.tensor(trajectories.logprobs), atol=1e-4, rtol=1e-4)
    assert fragment.version == 3


@pytest.mark.parametrize("name", ["Acrobot-v1", "Steering", "Switches"])
def test_actions_are_drawn_from_the_trainers_distribution(tmp_path, name):
    module = Rig(tmp_path, env(name)).modules["default"]
    module.save(tmp_path / "saved")
    (batch,) = module.description.spaces.blank(20_000)
    actions, _ = Policy.load(tmp_path / "saved").choose([batch + 1], np.random.default_rng(0))
    logprobs, entropies, _ = module.judge([torch.tensor(batch + 1)], torch.tensor(actions))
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


def test_statistics_are_those_of_all_replicas_and_steps_together(tmp_path):
    rig = Rig(tmp_path, env("Pendulum-v1"), trainer={"gamma": 0.5, "gae_lambda": 0})
    # Each call of `run` has a replica of its own.
    groups = [rig.run(Task(task, 0))[0] for task in range(3)]
    rig.updates(*groups[:2])
    steps, module = rig.steps(groups[2]), rig.modules["default"]

    made = [decode_fragment(group.data).trajectories["default"] for group in groups]
    seen = np.concatenate([each.observations[0] for each in made]).astype(float)
    assert module.seen.mean.tolist() == pytest.approx(seen.mean(0))
    assert module.seen.variance.tolist() == pytest.approx(seen.var(0))
    rewards = np.concatenate([each.rewards for each in made]).reshape(6, 4)
    deviation = (rewards @ np.triu(2.0 ** np.subtract.outer(range(4), range(4)))).std()
    ahead = module([steps.observations[0][1:4]])[1]
    scaled = (steps.value_targets[:3] - ahead / 2).tolist()
    assert scaled == pytest.approx(rewards[4, :3] / deviation, rel=1e-3, abs=1e-4)


def test_one_hot_and_binary_inputs_are_not_normalised(tmp_path):
    rig = Rig(tmp_path, env("Nested"))
    rig.steps(*rig.run(Task(0, 0)))
    assert rig.modules["default"].seen.mean.tolist() == [0] * 7 + [2, 7]
    assert rig.modules["default"].seen.variance.tolist() == [1] * 7 + [2, 0]


def test_a_stale_step_counts_by_its_importance_weight_up_to_the_cap(tmp_path):
    rig = Rig(tmp_path, env("Counter"), modules={"default": PLAIN}, trainer={"value_weight": 0})
    (group,) = rig.run(Task(0, 0))
    for parameter in rig.objective.parameters():
        torch.nn.init.normal_(parameter)
    (minibatch,) = rig.updates(group)
    steps, trajectories = (
        minibatch["default"].steps,
        decode_fragment(group.data).trajectories["default"],
    )
    now = rig.modules["default"].judge(steps.observations, steps.actions).logprobs
    weights = (now - torch.tensor(trajectories.logprobs)).exp()
    assert (weights - 1).abs().max() > 0.3
    expected = -(weights.clamp(max=2) * steps.advantages).mean()
    torch.testing.assert_close(rig.objective(minibatch)[0], expected)


def test_the_cnn_learns_to_see(tmp_path):
    rig = Rig(tmp_path, env("Lamp") | {"copies": 8, "fragment_steps": 8}, trainer={"passes": 4})
    rig.objective = family.build_objective(rig.job, rig.inputs)
    rig.modules = rig.objective.module_set
    adam = torch.optim.Adam(rig.objective.parameters(), 1e-3)
    for task in range(10):
        for minibatch in rig.updates(*rig.run(Task(task, 0))):
            adam.zero_grad()
            rig.objective(minibatch)[0].backward()
            adam.step()
    episodes = rig.run(*(Task(0, number, eval_step=0) for number in range(40)))
    assert sum(metrics_of(each.stats)["reward"] for each in episodes) >= 36


def test_a_rank_without_steps_reaches_every_parameter_of_a_users_network(tmp_path):
    objective = Rig(tmp_path, env("Pendulum-v1"), modules={"cpu": OWN}).objective
    objective(objective.filler())[0].backward()
    assert {each.grad.abs().sum().item() for each in objective.parameters()} == {0}


def test_replicas_share_no_random_stream_and_a_seed_repeats(tmp_path):
    rig = Rig(tmp_path, env("Pendulum-v1"))
    first, again, other = (rig.fragments(task)[0].trajectories["default"] for task in (0, 0, 1))
    assert np.array_equal(first.actions, again.actions)
    assert len({seen[0] for each in (first, other) for seen, _, _ in trails_of(each)}) == 4
    assert not np.allclose(first.logprobs, other.logprobs)


def test_an_evaluation_is_one_episode_and_leaves_training_episodes_alone(tmp_path):
    rig = Rig(tmp_path, env("Counter"))
    _, evaluation, after = rig.run(Task(0, 0), Task(0, 0, eval_step=3), Task(1, 0))
    assert metrics_of(evaluation.stats) == {"reward": 15, "count": 1}
    assert (rig.inputs.eval_items, rig.inputs.train_items) == (10, None)
    (described,) = family.describe(after.data)
    assert (described["returns"], described["reward"], described["version"]) == ([15, 15], 22, 3)


def test_an_evaluation_cuts_an_endless_episode_short(tmp_path):
    rig = Rig(tmp_path, env("Counter", length=-1), eval={"max_steps": 10})
    assert metrics_of(rig.run(Task(0, 0, eval_step=0))[0].stats)["reward"] == 55


def test_an_environment_that_raises_breaks_the_actor_with_its_exception(tmp_path):
    with pytest.raises(ActorBroken, match="the simulator fell over") as caught:
        Rig(tmp_path, env("Counter", length=2, end="raise")).fragments(0)
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_reward_that_is_not_a_number_never_reaches_a_group(tmp_path):
    rig = Rig(tmp_path, env("Counter", length=2, end="nan"))
    with pytest.raises(ContractError, match="a reward that is NaN"):
        rig.fragments(0)
    with pytest.raises(BadInput, match="a reward that is NaN"):
        family.try_out(rig.job, rig.inputs, print)


def test_the_steps_of_a_cancelled_fragment_do_not_enter_the_next(tmp_path):
    job, stop = Rig(tmp_path, env("Counter", length=-1) | {"copies": 1}).job, Event()
    cast = read_mapping(tmp_path / "inputs")
    runner = EnvRunner(job, cast)
    runner.open()

    def outputs(batch):
        if batch[0].item() == 1:
            stop.set()
        return np.zeros((1, 2))

    policies = {"default": Policy(cast.spaces["default"], outputs)}
    with pytest.raises(CancelledError):
        runner.fragment(policies, 0, 0, stop)
    fragment = runner.fragment(policies, 5, 1, Event())
    assert trails_of(fragment.trajectories["default"]) == [([2, 3, 4, 5, 6], [3, 4, 5, 6], False)]


def test_cancelling_an_endless_episode_frees_the_replica(tmp_path):
    async def scenario(actor):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(actor.run(Task(0, 0, eval_step=0)), 0.1)
        return await actor.run(Task(0, 0))

    assert (
        Rig(tmp_path, env("Counter", length=-1), eval={"max_steps": 10**12}).serve(scenario).cost
        == 8
    )


def test_a_hung_environment_blocks_no_event_loop_and_breaks_the_actor(tmp_path, monkeypatch):
    monkeypatch.setattr(actor_module, "_GRACE", 0.1)

    async def scenario(actor):
        hung = asyncio.create_task(actor.run(Task(0, 0)))
        await asyncio.to_thread(envs.hanging.wait)
        hung.cancel()
        await asyncio.wait([hung])
        await actor.run(Task(1, 0))

    try:
        with pytest.raises(ActorBroken, match="hangs"):
            Rig(tmp_path, env("Counter", length=2, end="hang")).serve(scenario)
    finally:
        envs.released.set()


@pytest.mark.parametrize(
    ("environment", "more", "message"),
    [
        (env("CartPol-v1"), {}, "Did you mean CartPole-v1"),
        (env("CartPole-v7"), {}, "Did you mean CartPole-v"),
        (env("CartPole-v1", colour="red"), {}, r"(?s)env\.kwargs.*colour"),
        (env("Countr"), {}, "Did you mean Counter"),
        (env("nothing"), {}, "gives a NoneType"),
        (env("Worded"), {}, "observes Text.*TransformObservation"),
        (env("Typing"), {}, "acts in Text"),
        (env("Misshapen"), {}, "first observation .* does not fit its space"),
        (env("Counter"), {"modules": {"a": {}, "b": {}}}, "modules names a, b"),
        (env("Counter"), {"modules": {"../a": {}}}, "job.yaml:1: .* only letters"),
        (env("Counter"), {"modules": {"a": {"frozen": True}}}, "Every module is frozen"),
        (env("Counter"), {"modules": {"a": OWN | {"hidden": [3]}}}, "hidden does nothing with"),
        (env("Counter"), {"modules": {"a": {"network": "os:getcwd"}}}, "not a subclass"),
        (env("Counter"), {"modules": {"a": OWN | {"network_kwargs": {"depth": 2}}}}, "'depth'"),
        (
            env("Counter"),
            {"modules": {"a": {"network": "tests.control.networks:Narrow"}}},
            r"shape \[2, 1\] for a batch of 2, not \[2, 2\]",
        ),
        (env("Counter"), {"trainer": {"zero": 3}}, "trainer.zero"),
    ],
)
def test_a_job_that_cannot_train_is_refused_with_the_mend(tmp_path, environment, more, message):
    with pytest.raises(BadInput, match=message):
        Rig(tmp_path, environment, **more)


ACTING = """
import pathlib, sys
from hpc_rl import Policy, load_job
from hpc_rl.control import actor, family
family.prepare(load_job("job.yaml"), pathlib.Path("again"), print)
assert Policy.load("weights/default").act([0, 0, 0, 0]) in (0, 1)
assert not {"torch", "pettingzoo"} & set(sys.modules)
"""


def test_preparing_and_acting_with_an_mlp_import_no_torch(tmp_path):
    rig = Rig(tmp_path, env("CartPole-v1"))
    rig.modules.save(rig.weights)
    subprocess.run([sys.executable, "-c", ACTING], cwd=tmp_path, check=True)
