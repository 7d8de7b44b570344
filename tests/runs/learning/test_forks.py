import shutil

import pytest
import torch

from hpc_rl import Run
from hpc_rl.errors import BadInput
from hpc_rl.rundir.audit import audit_run
from hpc_rl.rundir.layout import RunDir
from hpc_rl.train.checkpoint_files import read_tensors


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_fork_starts_with_its_parents_state_and_follows_it_through_a_kill(llama):
    trial = llama(
        rollout={"reward": "theirs.py:varied", "max_staleness": 0},
        data={"eval": "prompts.jsonl"},
        trainer={"steps": 7, "kl_weight": 0.1},
        checkpoint={"every": 2, "keep": 4},
        eval={"every": 2},
        callbacks=["mine.py:Pace", "theirs.py:Save"],
    )
    trial.cli("run", "job.yaml", "run_dir=parent", "name=parent")
    parent = Run(trial.folder / "parent")
    metrics, evaluations, samples = parent.metrics(), parent.evaluations(), parent.rollouts()
    before = contents(parent.path)

    trial.pace("hold-5")
    said = trial.cli("fork", "parent", "run", "--step", "3", "checkpoint.keep=9").stderr
    assert "after replaying 1 step" in said and contents(parent.path) == before
    shutil.rmtree(parent.path)
    trial.until_step(5)
    trial.kill("trainer")
    trial.pace(None)
    trial.cli("wait", "run")
    assert trial.assert_completed(7)["reissued"] == 0

    (started,) = trial.run.glob("checkpoints/step-00000003.*")
    found, expected = dict(read_tensors(started)), dict(read_tensors(trial.folder / "at-3"))
    assert found.keys() == expected.keys() and any("exp_avg_sq" in key for key in found)
    assert all(torch.equal(found[key], expected[key]) for key in found)
    fork = Run(trial.run)
    assert fork.metrics()[:3] == metrics[:3]
    assert fork.evaluations() == list(map(pytest.approx, evaluations))
    for name in ("reward", "loss", "grad_norm", "kl"):
        own, parents = ([line[name] for line in lines] for lines in (fork.metrics(), metrics))
        assert own == pytest.approx(parents, rel=1e-3, abs=1e-6) and any(own[3:])
    assert fork.rollouts() == samples


def test_a_running_parent_and_then_its_fork_are_forked_with_other_settings(cartpole):
    trial = cartpole(trainer={"steps": 400}, checkpoint={"every": 4})
    trial.pace("hold-6")
    trial.cli("submit", "job.yaml", "cluster.executor=local")
    trial.until_step(6)
    changes = ["trainer.batch_size=3", "trainer.lr=1e-4", "seed=5", "rollout.max_staleness=0"]
    changes += ["env.fragment_steps=4", "trainer.steps=9", "callbacks=[]"]
    child = Run(trial.run).fork(trial.folder / "child", changes, step=5)
    assert child.wait().state == "completed" and trial.status()["state"] == "running"
    grandchild = child.fork(trial.folder / "grandchild", ["trainer.lr=0"], step=7)
    # It ends before it has come to all the tasks that were under way.
    back = child.fork(trial.folder / "back", ["trainer.batch_size=1", "trainer.steps=4"], step=3)
    rates = {child: [1e-3] * 5 + [1e-4] * 4, back: [1e-3] * 4}
    rates[grandchild] = [1e-3] * 5 + [1e-4] * 2 + [0] * 2
    for run, expected in rates.items():
        assert run.wait().name == run.path.name
        assert [line["lr"] for line in run.metrics()] == expected
        assert audit_run(RunDir(run.path)).problems == []
    steps = [line["env_steps"] for line in child.metrics()]
    assert steps[4:6] == [5 * 2 * 2 * 8, 5 * 2 * 2 * 8 + 3 * 2 * 4]
    trial.cli("report", "child")
    assert "forked from job, seed from 0 to 5" in (child.path / "report.html").read_text()


def test_what_cannot_be_forked_is_refused_and_leaves_nothing(cartpole, monkeypatch):
    trial = cartpole(checkpoint={"every": 5, "keep": 2})
    said = trial.cli("submit", "job.yaml", "cluster.executor=local", "--sweep", "seed=1", "-W")
    assert said.stderr.endswith(f"hpc-rl compare {trial.run}-seed-1\n")
    trial.run.with_name("run-seed-1").rename(trial.run)
    for file in trial.run.glob("journal/*/*.groups"):
        file.unlink()
    (trial.folder / "mine").mkdir()
    (trial.folder / "mine/notes").touch()
    monkeypatch.chdir(trial.folder)
    before = contents(trial.folder), sorted(trial.folder.iterdir())
    for path, step, changes, words in [
        ("new", 7, [], "reach are: 0, 10, 12\\."),
        ("new", -1, [], "at step -1"),
        ("mine", None, [], "never overwritten"),
        ("job.yaml", None, [], "never overwritten"),
        ("run/inside", None, [], "is inside"),
        ("trainer.lr=1", None, [], "is a setting"),
        ("new", None, ["modules.default.hidden=[8]"], "can't change modules.default.hidden"),
        ("new", None, ["trainer.steps=11"], "to at least 12"),
        ("new", None, ["env.id=Acrobot-v1"], "not the model that the run began with"),
    ]:
        with pytest.raises(BadInput, match=words):
            Run("run").fork(path, changes, step=step)
    assert (contents(trial.folder), sorted(trial.folder.iterdir())) == before
