"""Saved modules: building, loading, acting, scoring, and what a warm start refuses."""

import json
import shutil

import gymnasium
import numpy as np
import pytest
import torch

from hpc_rl import ActorCritic, ModuleSet, Policy
from hpc_rl.control import family
from hpc_rl.control.evaluate import score
from hpc_rl.errors import BadInput
from tests.control import envs
from tests.control.rig import MULTI_CARTPOLE, NETWORKS, env, job_in

CARTPOLE = gymnasium.make("CartPole-v1")
OWN = "tests.control.networks:Own"


def built(environment=CARTPOLE, **settings):
    return ActorCritic.build(environment.observation_space, environment.action_space, **settings)


def balancer():
    """It pushes the cart under the pole."""
    module = built(hidden=[])
    module.network.actor.layers[0].weight.data = torch.tensor([[0, 0, 0, 0], [0.1, 0.5, 10, 2]])
    return module


def assert_equal(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_module_and_a_set_are_built_saved_loaded_and_added_to_without_a_trainer(tmp_path):
    modules = ModuleSet(small=built(hidden=[32]), seeing=built(envs.Nested, conv=[[4, 2, 1]]))
    modules.save(tmp_path)
    grown = ModuleSet.load(tmp_path)
    grown["own"] = modules["own"] = built(network=OWN, network_kwargs={"width": 3})
    grown.save(tmp_path)

    assert sorted(ModuleSet.load(tmp_path)) == ["own", "seeing", "small"]
    for name, module in modules.items():
        assert_equal(ActorCritic.load(tmp_path / name), module)
    observation, _ = envs.Nested().reset()
    assert Policy.load(tmp_path / "seeing").act(observation) in envs.Nested.action_space


def test_a_modules_name_cannot_lead_out_of_its_set(tmp_path):
    with pytest.raises(BadInput, match="at most 64 letters"):
        ModuleSet({"../out": built()}).save(tmp_path)


def test_building_with_an_unknown_setting_lists_the_known_ones():
    with pytest.raises(BadInput, match=r"`hiden`.*takes hidden"):
        built(hiden=[3])


def test_a_policy_acts_on_the_environments_own_observations(tmp_path):
    balancer().save(tmp_path)
    policy = Policy.load(tmp_path)
    assert [policy.act([0, 0, angle, 0]) for angle in (-0.01, 0.01)] == [0, 1]
    random = np.random.default_rng(0)
    assert {policy.act([0, 0, 0.01, 0], random) for _ in range(40)} == {0, 1}


def test_a_module_whose_class_has_moved_loads_with_its_new_name(tmp_path):
    file = shutil.copy(NETWORKS, tmp_path / "short_lived.py")
    built(network=f"{file}:Own").save(tmp_path / "saved")
    file.unlink()
    with pytest.raises(BadInput, match="no such file"):
        Policy.load(tmp_path / "saved")
    assert Policy.load(tmp_path / "saved", network=OWN).act([0, 0, 0, 0]) in (0, 1)


def test_a_class_that_was_named_by_a_relative_path_is_found_from_elsewhere(tmp_path, monkeypatch):
    built(network=OWN).save(tmp_path / "saved")
    monkeypatch.chdir(NETWORKS.parent)
    ActorCritic.load(tmp_path / "saved", network="networks.py:Own").save(tmp_path / "again")
    with pytest.raises(BadInput, match=r"Write networks\.py:name"):
        Policy.load(tmp_path / "saved", network="networks.py")
    monkeypatch.chdir(tmp_path)
    assert Policy.load("again").act([0, 0, 0, 0]) in (0, 1)


@pytest.mark.parametrize("kind", [Policy, ActorCritic])
@pytest.mark.parametrize(
    ("hidden", "message"),
    [
        ([8, 8], r"layers.1.weight of shape \[8, 8\], not \[2, 8\]"),
        ([8, 2], "which the module lacks|of shape"),
        ([], r"layers.0.weight of shape \[2, 4\], not \[8, 4\]"),
    ],
)
def test_another_modules_weights_are_refused(tmp_path, kind, hidden, message):
    built(hidden=hidden).save(tmp_path)
    built(hidden=[8]).description.save(tmp_path)
    with pytest.raises(BadInput, match=message):
        kind.load(tmp_path)


def test_eval_scores_the_named_weights_or_the_start_or_the_runs_end(tmp_path):
    ModuleSet(a=balancer(), b=built()).save(tmp_path / "set")

    def balancing(weights=None, **changes):
        two = env(MULTI_CARTPOLE, max_episode_steps=300)
        job = job_in(tmp_path, two, modules={"a": {"hidden": []}, "b": {}}, **changes)
        episodes, metrics = score(job, weights, 3, print)
        assert len(episodes) == metrics["count"] == 3
        return [name for name in "ab" if metrics[f"{name}/reward"] == 300]

    assert balancing() == []
    assert balancing(tmp_path / "set") == ["a"]
    ModuleSet(a=built(), b=balancer()).save(tmp_path / "run/final")
    assert balancing() == ["b"]
    assert balancing(warm_start={"path": "set", "modules": ["a"]}) == ["a"]
    with pytest.raises(BadInput, match=r"--weights.* 4 inputs.* have 3 inputs"):
        score(job_in(tmp_path, env("Pendulum-v1")), tmp_path / "set/a", 1, print)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    torch.manual_seed(0)
    names = ("a", "torn", "garbled", "newer")
    odd = {"narrow": built(hidden=[32]), "own": built(network=OWN), "other": built(envs.Steering)}
    ModuleSet(odd | {name: built() for name in names}).save(folder / "final")
    (folder / "final/torn/model.safetensors").write_bytes(b"half")
    (folder / "final/garbled/module.json").write_text("{")
    (folder / "final/newer/module.json").write_text(json.dumps({"format": 2}))
    return folder


@pytest.mark.parametrize(
    ("module", "warm_start", "message"),
    [
        (
            {"load_from": "final/narrow"},
            None,
            r"modules.b.hidden is \[64, 64\]. Set that to \[32\]",
        ),
        ({"load_from": "final/other"}, None, "modules.b.load_from: .* 2 continuous actions, but"),
        ({"load_from": "final/a", "normalize_returns": False}, None, "normalize_returns true"),
        ({"load_from": "final/own"}, None, "was saved with network"),
        (
            {"load_from": "final/own", "network": OWN, "network_kwargs": {"width": 5}},
            None,
            r"weight of shape \[4, 4\], not \[5, 4\]",
        ),
        ({"load_from": "final/torn"}, None, "model.safetensors is damaged"),
        ({"load_from": "final/garbled"}, None, "module.json is damaged"),
        ({"load_from": "final/newer"}, None, "has format 2"),
        ({"load_from": "final"}, None, "not a saved module.* Name .*final/a or"),
        ({"load_from": "final/ab"}, None, "does not exist"),
        ({}, {"path": "final"}, "but no module b. List those"),
        ({}, {"path": "."}, "holds no saved module. Name .*final"),
        ({}, {"path": "final", "modules": ["c"]}, "not a module of the job. Choose among a, b"),
        ({}, {"path": "final", "modules": []}, "is empty"),
    ],
)
def test_a_wrong_start_is_refused_before_submission(saved, tmp_path, module, warm_start, message):
    changes = {"modules": {"a": {}, "b": module}, "warm_start": warm_start}
    with pytest.raises(BadInput, match=message):
        family.prepare(job_in(saved, env(MULTI_CARTPOLE), **changes), tmp_path, print)
