"""An environment that a module beside the job registers, through the `hpc-rl` command."""

import json
from contextlib import closing

import pytest

from tests.runs.trial import Trial

MYENV = """
import gymnasium
import numpy as np

class Arm(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Box(0, 2e6, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), -abs(float(action[0]) - 1.5e6) / 1e6, True, False, {}

gymnasium.register("Reach-v0", entry_point=f"{__name__}:Arm")
gymnasium.register("lab/Grasp-v1", entry_point=Arm)
"""


@pytest.fixture
def trial(tmp_path):
    """Its commands run in one folder, and the job lies in another."""
    with closing(Trial(tmp_path, {})) as trial:
        (tmp_path / "jobs/robots").mkdir(parents=True)
        for file in ("myenv.py", "robots/arms.py"):
            (tmp_path / "jobs" / file).write_text(MYENV)
        (tmp_path / "jobs/robots/__init__.py").touch()
        yield trial
        trial.show_logs()


def write_job(trial, env_id):
    job = {"env": {"id": env_id, "fragment_steps": 16}, "trainer": {"steps": 12, "lr": 0.003}}
    (trial.folder / "jobs/reach.yaml").write_text(json.dumps(job | {"run_dir": "../run"}))


@pytest.mark.parametrize(
    "env_id",
    ["myenv:lab/Grasp-v1", "myenv:Reach", "myenv.py:Reach-v0", "robots.arms:Reach-v0", "myenv:Arm"],
)
def test_a_module_beside_the_job_is_found(trial, env_id):
    write_job(trial, env_id)
    shown = trial.cli("check", "jobs/reach.yaml")
    assert "1 inputs, 1 continuous actions" in shown.stdout + shown.stderr


@pytest.mark.parametrize(
    ("env_id", "words"),
    [("myenv:Raech-v0", "Did you mean Reach-v0"), ("myemv:Reach-v0", "has no such module")],
)
def test_a_wrong_id_or_module_is_refused(trial, env_id, words):
    write_job(trial, env_id)
    said = trial.cli("check", "jobs/reach.yaml", status=2).stderr
    assert words in said and "Traceback" not in said


@pytest.mark.slow
def test_it_learns_actions_in_the_millions_from_the_runs_copy_of_the_module(trial):
    write_job(trial, "myenv:Reach-v0")
    trial.cli("run", "jobs/reach.yaml", "trainer.steps=1")
    (trial.folder / "jobs/myenv.py").unlink()
    trial.cli("resume", "run", "trainer.steps=12")
    trial.cli("wait", "run")
    first, *_, last = (line["reward"] for line in trial.lines("eval"))
    assert first == pytest.approx(-0.5, abs=0.02) and last > -0.15
    trial.assert_completed(12)
