"""Preparing a control job before it is queued."""

import subprocess
import sys

import pytest

from hpc_rl.errors import BadInput
from tests.control.rig import OWN, Rig, env

ACTING = """
import pathlib, sys
from hpc_rl import Policy, load_job
from hpc_rl.control import family
from hpc_rl.control.rollout import actor
family.prepare(load_job("job.yaml"), pathlib.Path("again"), print)
assert Policy.load("weights/default").act([0, 0, 0, 0]) in (0, 1)
assert not {"torch", "pettingzoo"} & set(sys.modules)
"""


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
        (env("Counter"), {"modules": {"../a": {}}}, "job.yaml:1: .* at most 64 letters"),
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
def test_a_job_that_cannot_train_is_refused_with_the_fix(tmp_path, environment, more, message):
    with pytest.raises(BadInput, match=message):
        Rig(tmp_path, environment, **more)


def test_preparing_and_acting_with_an_mlp_import_no_torch(tmp_path):
    rig = Rig(tmp_path, env("CartPole-v1"))
    rig.modules.save(rig.weights)
    subprocess.run([sys.executable, "-c", ACTING], cwd=tmp_path, check=True)
