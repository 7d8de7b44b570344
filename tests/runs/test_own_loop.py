"""A trainer in the user's own process, and callbacks."""

import os
import signal
import subprocess
import sys
from collections import Counter

import pytest

from hpc_rl import Callback, Trainer, load_job, submit
from hpc_rl.errors import BadInput
from hpc_rl.rundir.journal.segments import read_tail
from hpc_rl.train.callbacks import HOOKS, Callbacks


@pytest.fixture
def job_of(monkeypatch):
    def load(trial):
        monkeypatch.chdir(trial.folder)
        monkeypatch.setattr(sys, "path", list(sys.path))
        return load_job("job.yaml")

    return load


def weights_of(trainer):
    return [each.tolist() for each in trainer.learner.objective.parameters()]


def test_a_trainer_is_built_stepped_saved_loaded_and_stopped(cartpole, job_of):
    trial, seen = cartpole(), []

    class Init(Callback):
        def on_algorithm_init(self, *, trainer, metrics, **kwargs):
            seen.append((trainer.learner.step, metrics.get("loads", "none yet")))

    def on_checkpoint_loaded(metrics, path):
        metrics.add("loads")
        seen.append(path.name)

    job = job_of(trial)
    with Trainer(job, [Init, on_checkpoint_loaded]) as trainer:
        assert trainer.step()["env_steps"] == 2 * 2 * 8
        saved = weights_of(trainer)
        trainer.save("saved")
        trainer.step()
        assert weights_of(trainer) != saved and seen == [(0, "none yet")]
        trainer.load("saved")
        assert weights_of(trainer) == saved and seen[1:] == ["saved"]
        assert "by a program of its own" in trial.cli("resume", "run", status=2).stderr
        with pytest.raises(BadInput, match="by a program of its own"):
            Trainer(job)
    trainer.stop()
    trial.assert_no_process_left()

    with Trainer(job, [Init]) as trainer:
        assert seen[2:] == [(2, 1)] and weights_of(trainer) == saved
        while not trainer.done:
            trainer.step()
    trial.assert_completed(12)


@pytest.mark.parametrize(("env_seconds", "timeout"), [(1, 0), (0, None)], ids=["timeout", "batch"])
def test_restarts_that_never_stop_hold_up_no_step(cartpole, job_of, env_seconds, timeout):
    trial = cartpole(
        env={"id": "mine.py:sleepy", "kwargs": {"seconds": env_seconds}},
        rollout={"backend": "torch:d2", "restarts": -1},
        eval={"every": 0},
    )

    def restart_a_replica():
        before = len(trial.events("replica_back"))
        assert before < 15
        jobs = [each["job"] for each in trial.events("replica_joined") if each["index"] == 0]
        os.killpg(int(jobs[-1]), signal.SIGKILL)
        trial.until(lambda: len(trial.events("replica_back")) > before)

    def on_replicas_recreated():
        restart_a_replica()

    with Trainer(job_of(trial), [on_replicas_recreated]) as trainer:
        trainer.replicas.restore()
        trial.until(lambda: len(trial.events("replica_joined")) == 2)
        restart_a_replica()
        assert bool(trainer.step(timeout)) == (timeout is None)
        assert len(trial.events("replica_back")) >= 2


def test_each_restart_of_a_crashing_environment_is_announced(cartpole, job_of):
    trial = cartpole(
        env={"id": "mine.py:cartpole", "kwargs": {"crash_at": 2}},
        rollout={"backend": "torch:d3", "restarts": -1},
        trainer={"batch_size": 3},
        eval={"every": 0},
    )
    announced = Counter()

    def on_replicas_recreated(trainer, indices, is_evaluation):
        assert not is_evaluation and trainer.replicas.ping() == [0, 1, 2]
        announced.update(indices)

    with Trainer(job_of(trial), [on_replicas_recreated]) as trainer:
        trainer.replicas.restore()
        before = weights_of(trainer)
        while min(announced[index] for index in range(3)) < 2:
            assert trainer.step(timeout=0.5) is None
        assert weights_of(trainer) == before

        (trial.folder / "mended").touch()
        assert trainer.step()
        assert trainer.replicas.restore() == [0, 1, 2]
        assert announced == trainer.replicas.restarts()
        assert announced == Counter(event["index"] for event in trial.events("replica_back"))
        mine = trial.folder / "mine.py"
        assert trainer.replicas.call(f"{mine}:version_held").values == {0: 1, 1: 1, 2: 1}
        answers = trainer.replicas.call(f"{mine}:raises_on_one", index=1)
        assert answers.values == {0: -1, 2: 1} and "ZeroDivisionError" in answers.errors[1]


def test_restarts_can_be_turned_off(cartpole, job_of):
    crashing = {"id": "mine.py:cartpole", "kwargs": {"crash_at": 2}}
    trial = cartpole(env=crashing, rollout={"restarts": 0}, cluster={"executor": "local"})
    status = submit(job_of(trial)).wait()
    assert status.state == "failed" and "the simulator fell over" in status.reason
    assert len(trial.events("replica_broken")) == 1


def test_a_callback_that_raises_fails_the_run_with_its_traceback(cartpole):
    trial = cartpole(callbacks=["mine.py:on_step_end"])
    said = trial.cli("run", "job.yaml", status=1).stderr
    assert 'raise LookupError("the dashboard is down")' in said
    assert len(trial.events("started")) == 1
    trial.assert_no_process_left()


OWN_LOOP = """
from hpc_rl import Trainer, load_job
with Trainer(load_job("job.yaml")) as trainer:
    while not trainer.done:
        trainer.step()
"""


def test_a_frozen_trainer_that_wakes_after_it_was_replaced_commits_nothing(cartpole):
    trial = cartpole(trainer={"steps": 30}, checkpoint={"every": 1})
    trial.pace("slow")
    old = subprocess.Popen([sys.executable, "-c", OWN_LOOP], cwd=trial.folder)
    trial.until_step(2)
    old.send_signal(signal.SIGSTOP)
    controller = trial.kill("controller", signal.SIGSTOP)
    trial.cli("cancel", "run")

    held_at = trial.step + 5
    trial.pace(f"hold-{held_at}")
    trial.follow()
    trial.until_step(held_at)
    record = trial.lines("metrics")
    controller.resume()
    old.send_signal(signal.SIGCONT)
    assert old.wait() == 1

    assert trial.lines("metrics") == record and trial.status()["state"] == "running"
    trial.finish()
    assert len(trial.events("started")) == 2
    trial.assert_completed(30)


def test_only_the_hooks_that_a_subclass_overrides_count():
    class Mine(Callback):
        def on_step_end(self, step): ...

    for given in (Mine, Mine()):
        assert [hook for hook in HOOKS if Callbacks([given]).has(hook)] == ["on_step_end"]


def test_after_a_load_no_rollout_of_the_replaced_weights_is_trained(llama, job_of):
    trial = llama(rollout={"max_staleness": 0}, trainer={"steps": 6, "lr": 0.05}, callbacks=[])

    def on_step_end(trainer, step):
        if step == 4:
            trainer.load("start")

    with Trainer(job_of(trial), [on_step_end]) as trainer:
        trainer.save("start")
        trainer.step(), trainer.step()
        # The next step's groups are finished, from the weights that are about to go.
        trial.until(lambda: read_tail(trial.run / "journal").ledger.finished)
        trainer.load("start")
        while not trainer.done:
            trainer.step()
    assert trial.assert_completed(6)["reissued"] > 0
    assert max(line["logprob_gap"] for line in trial.lines("metrics")) < 1e-3
