"""PPO's advantages, normalisation and loss."""

import numpy as np
import pytest
import torch

from hpc_rl.control import family
from hpc_rl.control.fragment import decode_fragment
from hpc_rl.rundir.journal.records import Task
from hpc_rl.stats import metrics_of
from tests.control.rig import OWN, PLAIN, Rig, env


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
    now = rig.modules["default"].score_actions(steps.observations, steps.actions).logprobs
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
