"""Warm starts and callbacks, with a trainer in this process and real replicas."""

import json
import shutil
import sys
from collections import Counter
from contextlib import closing

import pytest

from hpc_rl import ActorCritic, Callback, ModuleSet, Trainer, load_job
from tests.control.rig import ENVS
from tests.control.saved_modules import SHAPES, THREE_AGENTS, saved_set, tensors_of
from tests.runs.trial import CARTPOLE, Trial, merged


@pytest.fixture
def trial_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with closing(Trial(tmp_path, {})) as cleaner:
        yield lambda job, **changes: Trial(tmp_path, merged(job, changes))
        cleaner.show_logs()


def weights_of(trainer):
    return {name: tensors_of(each) for name, each in trainer.learner.objective.module_set.items()}


def assert_replicas_hold_the_trainers_weights(trainer):
    expected = {
        name: [each.tolist() for each in (*module.network.actor.parameters(), module.seen.mean)]
        for name, module in trainer.learner.objective.module_set.items()
    }
    indices = trainer.replicas.restore()
    assert indices and trainer.replicas.call(f"{ENVS}:held").values == dict.fromkeys(
        indices, expected
    )


OWN = {"modules": {"policy_1": {"load_from": "other/policy_1"}}}
STARTS = {
    "one module": (CARTPOLE, {"modules": {"mine": {"hidden": [32]}}}, "old/policy_0", ["old"]),
    "a set": (THREE_AGENTS, {}, "old", ["old", "old", "old"]),
    "load_from wins": (THREE_AGENTS, OWN, "old", ["old", "other", "old"]),
    "part of a set": (
        THREE_AGENTS | {"warm_start": {"modules": ["policy_0"]}},
        OWN,
        "old",
        ["old", "other", None],
    ),
}


@pytest.mark.parametrize(("job", "changes", "path", "origins"), STARTS.values(), ids=STARTS)
def test_trainer_and_replicas_start_from_the_saved_weights(trial_of, job, changes, path, origins):
    trial_of(job, **changes, warm_start={"path": path}, callbacks=[], eval={"every": 0})
    saved = {name: saved_set(name) for name in ("old", "other")}
    with Trainer(load_job("job.yaml")) as trainer:
        before = weights_of(trainer)
        for found, name, origin in zip(before.values(), SHAPES, origins, strict=False):
            equal = [where for where, each in saved.items() if tensors_of(each[name]) == found]
            assert equal == [origin] * bool(origin)
        assert_replicas_hold_the_trainers_weights(trainer)
        assert trainer.step()
        assert all(after != before[name] for name, after in weights_of(trainer).items())
        assert_replicas_hold_the_trainers_weights(trainer)


def test_a_checkpoint_wins_over_the_warm_start_and_a_frozen_module_never_changes(trial_of):
    trial = trial_of(
        THREE_AGENTS,
        modules={"policy_2": {"frozen": True}},
        warm_start={"path": "old"},
        trainer={"steps": 6, "precision": "bfloat16"},
        eval={"replicas": 1},
    )
    old, seen = saved_set("old"), []

    class Init(Callback):
        def on_algorithm_init(self, trainer, metrics):
            seen.append((trainer.learner.step, metrics.get("loads", "none yet")))

    def on_checkpoint_loaded(metrics):
        metrics.add("loads")

    with Trainer(load_job("job.yaml"), [Init, on_checkpoint_loaded]) as trainer:
        trainer.step()
        trained = weights_of(trainer)
        trainer.save("saved")
        trainer.step()
        assert weights_of(trainer) != trained and trainer.metrics.get("loads", 0) == 0
        trainer.load("saved")
    shutil.rmtree("old")
    saved_set("old")

    with Trainer(load_job("job.yaml"), [Init, on_checkpoint_loaded]) as trainer:
        assert seen == [(0, "none yet"), (2, 1)] and trainer.metrics.get("loads", 0) == 2
        assert weights_of(trainer) == trained
        while not trainer.done:
            trainer.step()
    trial.assert_completed(6)
    assert list(ModuleSet.load("run/final")) == list(SHAPES)
    assert tensors_of(ActorCritic.load("run/final/policy_2")) == tensors_of(old["policy_2"])
    assert {"policy_1/value_loss", "policy_2/reward"} <= trial.lines("metrics")[-1].keys()

    scores = json.loads(trial.cli("eval", "job.yaml", "--weights", "run/final", "--json").stdout)
    assert len(scores.pop("rollouts")) == 2
    assert scores == pytest.approx({key: trial.lines("eval")[-1][key] for key in scores})


def test_each_restart_of_a_crashing_multi_agent_environment_is_announced(trial_of):
    trial = trial_of(
        THREE_AGENTS,
        env={"id": f"{ENVS}:Crashing"},
        rollout={"backend": "torch:d3", "restarts": -1},
        trainer={"batch_size": 3},
        eval={"every": 0},
    )
    announced = Counter()

    def on_replicas_recreated(trainer, indices, is_evaluation):
        assert not is_evaluation and trainer.replicas.ping() == [0, 1, 2]
        announced.update(indices)

    with Trainer(load_job("job.yaml"), [on_replicas_recreated]) as trainer:
        trainer.replicas.restore()
        while min(announced[index] for index in range(3)) < 2:
            assert trainer.step(timeout=0.2) is None
        (trial.folder / "mended").touch()
        assert trainer.step()
        assert trainer.replicas.restore() == [0, 1, 2]
        assert announced == trainer.replicas.restarts()
        assert_replicas_hold_the_trainers_weights(trainer)
    assert "in step" in trial.events("replica_broken")[0]["error"]
