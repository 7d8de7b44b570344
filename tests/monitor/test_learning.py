"""Warnings about learning, from metrics. tests/runs/learning has runs that cause them."""

import pytest
from msgspec.structs import replace

from hpc_rl.fs.lines import encode
from hpc_rl.monitor.status import status_of
from hpc_rl.rundir.layout import RunDir
from hpc_rl.spec.sections.control import EnvSettings
from hpc_rl.spec.sections.trainer import TrainerSettings
from tests.monitor.tools import ended_run

WELL = {"reward": 0.4, "reward_min": 0, "reward_max": 1, "mixed_share": 0.6, "entropy": 1.5}
WELL |= {"truncated_share": 0.1, "rejected": 0, "failed_attempts": 0}
ALL_ZERO = {"reward": 0, "reward_max": 0, "mixed_share": 0}


def warnings_of(path, changes, **sections):
    run = ended_run(path, **sections)
    lines = ({"step": step} | WELL | each for step, each in enumerate(changes, 1))
    run.metrics.write_bytes(encode(lines))
    return status_of(run).warnings


@pytest.mark.parametrize(
    ("change", "words", "setting"),
    [
        (ALL_ZERO, "every reward was 0", "rollout.reward"),
        ({"mixed_share": 0}, "0% of the groups", "rollout.group_size"),
        ({"mixed_share": 1, "unfiltered_mixed_share": 0.02}, "2% of the groups", "data.curriculum"),
        ({"truncated_share": 0.7}, "cut off: 70%", "rollout.sampling.max_new_tokens"),
        ({"failed_attempts": 4}, "40 of 120 attempts", "rollout.workflow"),
        ({"failed_attempts": 4, "timed_out_attempts": 3}, "out of time", "rollout.timeout"),
        ({"entropy": 0.02}, "collapsed, from 1.5 to 0.02", "trainer.entropy_weight"),
    ],
)
def test_each_trouble_has_one_warning_that_names_a_setting(tmp_path, change, words, setting):
    (warning,) = warnings_of(tmp_path / "now", [{}] * 10 + [change] * 10)
    assert words in warning and setting in warning
    assert warnings_of(tmp_path / "over", [{}] + [change] * 10 + [{}] * 10) == []


@pytest.mark.parametrize(
    "changes",
    [
        [{"truncated_share": share} for share in (0.9, 0.9, 0.7, 0.6)],
        [{}] * 10 + [{"entropy": 0.02, "reward": 0.95}] * 10,
        [{"entropy": 0.05}] * 20,
        [{}] * 9 + [{"failed_attempts": 2}],
    ],
    ids=["learning to stop", "solved", "sure from the start", "one bad prompt"],
)
def test_what_is_normal_has_none(tmp_path, changes):
    assert warnings_of(tmp_path, changes) == []


def test_equal_rewards_are_no_trouble_where_something_else_teaches(tmp_path):
    flat = [{"mixed_share": 0}] * 10
    assert warnings_of(tmp_path / "a", flat, trainer=TrainerSettings(advantage="gae")) == []
    assert warnings_of(tmp_path / "b", [ALL_ZERO] * 10, trainer=TrainerSettings(teacher="t")) == []


def test_steps_from_before_a_change_do_not_count(tmp_path):
    assert warnings_of(tmp_path, [ALL_ZERO] * 10)
    run = RunDir(tmp_path)
    run.state.update(lambda state: replace(state, earlier=state.revisions))
    assert status_of(run).warnings == []


def test_a_control_job_is_warned_of_returns_that_never_moved(tmp_path):
    env, stuck = EnvSettings(id="MountainCar-v0"), [{"reward": -200}] * 12
    (warning,) = warnings_of(tmp_path / "stuck", stuck, env=env)
    assert "has been -200 from the start" in warning
    assert warnings_of(tmp_path / "solved", stuck + [{"reward": 500}] * 12, env=env) == []
