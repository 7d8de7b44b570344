"""How a network's outputs become continuous actions."""

import json

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from hpc_rl import ActorCritic, Policy
from hpc_rl.control import family
from hpc_rl.control.evaluate import score
from tests.control.rig import env, job_in

F16, F32, F64 = np.float16, np.float32, np.float64
MOST16, MOST32, MOST64 = (float(np.finfo(kind).max) for kind in (F16, F32, F64))
SEEN = Box(0, np.inf, (1,))


def saved_with_outputs(folder, space, *outputs):
    module = ActorCritic.build(SEEN, space, hidden=[])
    (layer,) = module.network.actor.layers
    with torch.no_grad():
        layer.weight.zero_()
        layer.bias.copy_(torch.tensor(outputs))
    module.save(folder)
    return folder


@pytest.mark.parametrize(
    ("low", "high", "dtype", "expected"),
    [
        (0, 2e6, F32, [0, 5e5, 1e6, 2e6]),
        (-1e30, 1e30, F32, [-1e30, -5e29, 0, 1e30]),
        (-3e38, 3e38, F32, [-3e38, -1.5e38, 0, 3e38]),
        (1e100, 5e100, F64, [1e100, 2e100, 3e100, 5e100]),
        (1e9, np.inf, F32, [1e9, 1e9, 1e9, 3e9]),
        (-np.inf, 2e6, F32, [-4e6, -1e6, 0, 2e6]),
        (-np.inf, -50, F32, [-150, -75, -50, -50]),
        (0, np.inf, F32, [0, 0, 0, 2]),
        (0, MOST32, F32, [0, 0, 0, 2]),
        (-np.inf, np.inf, F32, [-2, -0.5, 0, 2]),
        (-MOST16, MOST16, F16, [-2, -0.5, 0, 2]),
        (-MOST32, MOST32, F64, [-2, -0.5, 0, 2]),
        (-MOST64, MOST64, F64, [-2, -0.5, 0, 2]),
    ],
)
def test_every_bound_short_of_the_float_types_limit_is_scaled(tmp_path, low, high, dtype, expected):
    space = Box(dtype(low), dtype(high), (4,), dtype)
    action = Policy.load(saved_with_outputs(tmp_path, space, -2, -0.5, 0, 2)).act([0])
    assert action.tolist() == pytest.approx(expected) and action in space


def test_each_action_has_its_own_scale(tmp_path):
    space = Box(F32([0, 0, -np.inf]), F32([4, 2e6, np.inf]))
    action = Policy.load(saved_with_outputs(tmp_path, space, 0.5, 0.5, 0.5)).act([0])
    assert action.tolist() == [3, 1.5e6, 0.5]


def test_a_module_that_was_saved_without_scales_acts_as_it_was_trained(tmp_path):
    old = saved_with_outputs(tmp_path / "old", Box(0, 2e6, (1,)), 7.0)
    description = json.loads((old / "module.json").read_text())
    actions = {"kind": "amounts", "shape": [1], "dtype": "float32", "low": [0], "high": [2e6]}
    description["spaces"]["actions"] = actions
    (old / "module.json").write_text(json.dumps(description))
    assert Policy.load(old).act([0]).tolist() == [7]

    job = job_in(tmp_path, env("Thruster"), modules={"default": {"hidden": [], "load_from": "old"}})
    assert score(job, None, 1, print)[1]["reward"] == 5 * 7
    family.prepare(job, tmp_path / "inputs", print)
    assert Policy.load(tmp_path / "inputs/default").act([0]).tolist() == [7]


def test_usual_bounds_are_saved_without_scales(tmp_path):
    """So the checksum of what a run starts from does not depend on the release that made it."""
    saved_with_outputs(tmp_path, Box(F32([-2, 0, -np.inf]), F32([2, np.inf, np.inf])), 0, 0, 0)
    assert "scales" not in (tmp_path / "module.json").read_text()
