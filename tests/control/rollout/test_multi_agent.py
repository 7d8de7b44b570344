"""Several agents, and the modules that play them."""

import pytest
import torch
from pettingzoo.test import parallel_api_test

from hpc_rl.control import family
from hpc_rl.control.envs import multi_cartpole
from hpc_rl.control.fragment import decode_fragment, without_actions_before
from hpc_rl.errors import BadInput
from hpc_rl.rundir.journal.records import Task
from hpc_rl.stats import metrics_of
from tests.control.rig import MULTI_CARTPOLE, Rig, env, unpacked
from tests.control.saved_modules import SHAPES


def mapped(environment, mapping):
    return environment | {"policy_mapping": f"tests.control.envs:{mapping}", "copies": 1}


def test_the_built_in_cartpole_obeys_pettingzoo():
    parallel_api_test(multi_cartpole(agents=3), num_cycles=100)
    first, again = (multi_cartpole().reset(seed=1)[0] for _ in range(2))
    assert first["agent_0"].tolist() == again["agent_0"].tolist() != first["agent_1"].tolist()


def test_a_mapping_sends_each_agent_to_a_module_with_its_own_shape(tmp_path):
    backwards = dict(reversed(SHAPES.items()))
    rig = Rig(tmp_path, mapped(env("Relay", widths=[1, 2, 3]), "by_index"), modules=backwards)
    shapes = {name: each.network.actor.layers[0].weight.shape for name, each in rig.modules.items()}
    assert shapes == {"policy_0": (32, 1), "policy_1": (64, 2), "policy_2": (96, 3)}
    (fragment,) = rig.fragments(0)
    assert fragment.episodes[0].by_module == {"policy_0": 2, "policy_1": 4, "policy_2": 12}


def test_agents_join_and_end_at_different_times(tmp_path):
    rig = Rig(tmp_path, env("Relay") | {"copies": 1, "fragment_steps": 5}, modules=SHAPES)
    (fragment,) = rig.fragments(0)
    assert {name: unpacked(each) for name, each in fragment.trajectories.items()} == {
        "policy_0": [([0, 1, 1], [1, 1], True), ([0, 1], [1], False)],
        "policy_1": [([1, 2, 2], [2, 2], True)],
        "policy_2": [([0, 1, 2, 3, 4], [3, 3, 3, 3], False), ([0, 1], [3], False)],
    }
    assert ([each.reward for each in fragment.episodes], fragment.env_steps) == ([6], 5)


def test_one_module_serves_every_agent(tmp_path):
    (fragment,) = Rig(tmp_path, env("Relay") | {"copies": 1}).fragments(0)
    assert sorted(fragment.trajectories["default"].rewards) == [1, 1, 2, 2, 3, 3, 3, 3]


def duel(folder, fragment_steps, modules=None, **kwargs):
    environment = env("Duel", **kwargs) | {"copies": 1, "fragment_steps": fragment_steps}
    return Rig(folder, environment, modules=modules or {"a": {}, "b": {}})


def test_in_turns_a_fragment_goes_on_until_every_move_has_its_outcome(tmp_path):
    # After four moves, the outcome of the fourth is open. It then loses the game.
    (fragment,) = duel(tmp_path, 2).fragments(0)
    assert unpacked(fragment.trajectories["a"]) == [([0, 2, 4, 4], [0, 0, 1], True)]
    assert unpacked(fragment.trajectories["b"]) == [([1, 3, 3], [0, -1], True)]
    assert [each.by_module for each in fragment.episodes] == [{"a": 1, "b": -1}]
    assert fragment.env_steps == 5


def test_a_move_that_a_fragment_leaves_open_is_trained_with_the_next(tmp_path):
    # The first agent's opening wins the game, but only after the first fragment has ended.
    rig = duel(tmp_path, 1, solo=True)
    first, second = rig.run(Task(0, 0), Task(1, 0))
    assert "a" not in decode_fragment(first.data).trajectories
    assert unpacked(decode_fragment(second.data).trajectories["a"])[0] == ([0, 0], [1], True)
    assert len(rig.steps(second, "a").actions) == 1


def test_a_carried_move_is_left_out_only_past_the_staleness_bound(tmp_path):
    # Version 3 chose each agent's first move here, before the fragment began.
    fragment = duel(tmp_path, 1).fragments(0, 1)[1]
    assert unpacked(without_actions_before(3, fragment).trajectories["b"])[0] == (
        [3, 3],
        [-1],
        True,
    )
    assert unpacked(without_actions_before(4, fragment).trajectories["b"]) == [([1, 3], [0], False)]


def test_an_agent_that_waits_longer_than_a_fragment_is_trained_or_check_warns(tmp_path):
    (fragment,) = duel(tmp_path / "enough", 2, solo=True).fragments(0)
    assert unpacked(fragment.trajectories["a"]) == [([0, 0], [1], True)]
    rig, shown = duel(tmp_path / "short", 1, solo=True), []
    family.try_out(rig.job, rig.inputs, shown.append)
    assert shown[0] == "4 random steps end 0 episode(s)."
    assert [line[:22] for line in shown[1:]] == ["WARNING: a has no step"]


def test_a_fragment_that_has_doubled_ends_and_loses_no_move(tmp_path):
    early, late = duel(tmp_path, 1).fragments(0, 1)
    assert unpacked(early.trajectories["b"]) == [([1, 3], [0], False)]
    assert unpacked(late.trajectories["a"])[0] == ([4, 4], [1], True)
    assert unpacked(late.trajectories["b"]) == [([3, 3], [-1], True), ([1, 3], [0], False)]


def test_a_scripted_rival_needs_no_parameter_if_it_is_frozen(tmp_path):
    rival = {"network": "tests.control.networks:Scripted"}
    with pytest.raises(BadInput, match=r"Set modules\.a\.frozen"):
        duel(tmp_path / "trained", 2, {"a": rival, "b": {}})
    (fragment,) = duel(tmp_path, 2, {"a": rival | {"frozen": True}, "b": {}}).fragments(0)
    assert fragment.trajectories["b"].observations[0][0].tolist() == [1, 1, 1, 1, 1, 0]


@pytest.mark.parametrize(
    "name",
    ["classic/tictactoe-v3", "mpe2.simple_spread_v4:env", "mpe2.simple_spread_v4:parallel_env"],
)
def test_every_step_of_a_published_environment_is_trained_on(tmp_path, name):
    rig = Rig(tmp_path, env(name) | {"fragment_steps": 30})
    (group,) = rig.run(Task(0, 0))
    fragment = decode_fragment(group.data)
    moves = fragment.env_steps * (3 if "parallel" in name else 1)
    assert len(rig.steps(group).actions) == moves >= 2 * 30 * 2
    if "tictactoe" in name:
        # An illegal move would cost its maker 1, and earn the other nothing.
        assert {each.reward for each in fragment.episodes} == {0}


def test_a_frozen_module_acts_but_is_neither_trained_nor_counted_in_the_reward(tmp_path):
    modules = {"even": {}, "odd": {"frozen": True}}
    rig = Rig(tmp_path, mapped(env("Relay"), "odd_or_even"), modules=modules)
    group, evaluation = rig.run(Task(0, 0), Task(0, 0, eval_step=0))
    (minibatch,) = rig.updates(group)
    assert list(minibatch) == list(rig.objective.policy) == ["even"]
    rewards = {"reward": 7, "even/reward": 7, "odd/reward": 4}
    assert metrics_of(evaluation.stats) == rewards | {"count": 1}
    assert rig.objective.metrics({}) == rewards | {"env_steps": 4, "episodes": 1}


def test_each_module_learns_from_its_own_steps_alone(tmp_path):
    rig = Rig(tmp_path, env("Relay"), modules=SHAPES)
    (minibatch,) = rig.updates(*rig.run(Task(0, 0)))
    parameters = list(rig.modules["policy_1"].parameters())
    loss, stats = rig.objective(minibatch)
    alone, _ = rig.objective({"policy_1": minibatch["policy_1"]})
    together = torch.autograd.grad(loss, parameters)
    torch.testing.assert_close(together, torch.autograd.grad(alone, parameters))
    assert [stats[f"{name}/entropy"].weight for name in SHAPES] == [4, 4, 8]


@pytest.mark.parametrize(
    ("environment", "modules", "message"),
    [
        (env("Relay"), ["a", "b"], "has 3 agent.*env.policy_mapping"),
        (env("Relay", widths=[1, 1, 2]), ["a"], r"can't play both 0 \(1 inputs.* 2 \(2 inputs"),
        (mapped(env("Relay"), "by_index"), ["policy_0"], "agent 1 to 'policy_1', which is not"),
        (mapped(env("Relay"), "odd_or_even"), ["odd", "even", "c"], "sends no agent to c"),
        (mapped(env("Duel"), "odd_or_even"), ["odd"], "(?s)on the agent 'first'.*agent % 2"),
        (mapped(env("Duel"), "hanging"), ["a"], "is not a function"),
        (env(MULTI_CARTPOLE, agents=0), ["a"], "env.kwargs.agents is 0"),
    ],
)
def test_agents_and_modules_that_do_not_match_are_refused(tmp_path, environment, modules, message):
    with pytest.raises(BadInput, match=message):
        Rig(tmp_path, environment, modules={name: {} for name in modules})
