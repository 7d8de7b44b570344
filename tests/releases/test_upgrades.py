"""The package is upgraded under a run that is live or queued."""

import hashlib
import json
from dataclasses import fields

import msgspec
import pytest

from hpc_rl.control.fragment import Fragment, PackedTrajectories
from hpc_rl.errors import BadInput
from hpc_rl.lm.sample import Sample
from hpc_rl.rollout.protocol import messages
from hpc_rl.rundir.state import decode_state
from tests.runs.conftest import cartpole, trial_of  # noqa: F401

# Makes a replica one of another release, by the first number that is left in a file.
OTHER_RELEASE = """
import pathlib, sys

if "rollout" in sys.orig_argv and (left := pathlib.Path("releases").read_text().split()):
    from hpc_rl.rollout.protocol import messages

    messages.PROTOCOL += int(left[0])
    pathlib.Path("releases").write_text(" ".join(left[1:]))
"""


def with_replicas_of_another_release(trial, *differences):
    (trial.folder / "site").mkdir()
    (trial.folder / "site/sitecustomize.py").write_text(OTHER_RELEASE)
    (trial.folder / "releases").write_text(" ".join(map(str, differences)))
    trial.environment["PYTHONPATH"] = str(trial.folder / "site")
    return trial


def test_an_older_replica_is_restarted_and_makes_no_group(cartpole):  # noqa: F811
    trial = with_replicas_of_another_release(cartpole(), -1)
    trial.cli("run", "job.yaml")
    assert len(list(trial.run.glob("logs/rollout/*.out"))) == 2
    assert len(trial.events("replica_joined")) == 1
    trial.assert_completed(12)


@pytest.mark.parametrize(("difference", "words"), [(-1, "an older hpc-rl"), (1, "a newer hpc-rl")])
def test_a_release_that_restarts_do_not_change_fails_the_run(cartpole, difference, words):  # noqa: F811
    trial = with_replicas_of_another_release(cartpole(), *[difference] * 20)
    said = trial.cli("run", "job.yaml", status=1).stderr
    assert words in said and "Upgrade" in said


def test_a_state_with_keys_from_a_later_release_says_to_upgrade():
    with pytest.raises(BadInput, match="Upgrade"):
        decode_state(json.dumps({"format": 1, "job": {"from_the_future": 1}}).encode())


def test_the_protocol_number_follows_what_is_sent():
    """If this fails, raise `PROTOCOL`, and then put the new number and digest here."""
    kinds = [
        *messages.FromReplica.__args__,
        *messages.ToReplica.__args__,
        Fragment,
        PackedTrajectories,
    ]
    shapes = {each.__name__: [f.name for f in msgspec.structs.fields(each)] for each in kinds}
    shapes["Sample"] = [each.name for each in fields(Sample)]
    digest = hashlib.sha256(json.dumps(shapes, sort_keys=True).encode()).hexdigest()
    assert (messages.PROTOCOL, digest[:12]) == (4, "bfce6a7a8e4f")
