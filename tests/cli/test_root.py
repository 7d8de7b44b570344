"""Root may look at another user's run from Python, but not act on it."""

import os

import pytest

import hpc_rl
from hpc_rl.errors import BadInput
from tests.conftest import missing
from tests.rundir.builders import make_run


@pytest.mark.parametrize(
    "act",
    [
        lambda run: run.resume(),
        lambda run: run.scale(2),
        lambda run: run.cancel(),
        lambda run: run.wait(),
    ],
    ids=["resume", "scale", "cancel", "wait"],
)
@pytest.mark.timeout(20)
def test_root_is_refused_on_another_users_run_as_by_the_commands(tmp_path, act):
    if os.geteuid():
        missing("this needs root")
    folder = make_run(tmp_path / "run")
    os.chown(folder.state_folder, 61001, -1)
    run = hpc_rl.Run(folder.path)
    with pytest.raises(BadInput, match="another user's"):
        act(run)
    assert run.status().state == "interrupted" and folder.state.serial() == 1
