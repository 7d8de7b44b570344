"""`resume` with other settings for what is learned."""

import shutil

import torch

from hpc_rl import Run
from hpc_rl.rundir.layout import RunDir
from hpc_rl.train.checkpoint_files import read_tensors


def test_a_changed_rate_holds_from_the_next_new_step_and_a_replay_keeps_the_old(cartpole):
    trial = cartpole(checkpoint={"every": 4})
    trial.pace("hold-6")
    trial.cli("submit", "job.yaml", "cluster.executor=local")
    trial.until_step(6)
    trial.until(lambda: list(trial.run.glob("weights/version-00000006*/manifest*")))
    trial.kill_everything()
    assert "`hpc-rl resume` can" in trial.cli("run", "job.yaml", "trainer.lr=0.5", status=2).stderr
    assert "`hpc-rl fork` can" in trial.cli("resume", "run", "seed=1", status=2).stderr

    trial.pace("hold-7")
    trial.cli("resume", "run", "trainer.lr=0.01", "trainer.max_grad_norm=0.1")
    trial.until_step(7)
    trial.kill("trainer")
    trial.pace(None)
    trial.cli("wait", "run")
    trial.assert_completed(12)
    assert [line["lr"] for line in trial.lines("metrics")] == [1e-3] * 6 + [0.01] * 6
    assert trial.events("resumed")[0]["replay"] == 2
    assert {event["identical"] for event in trial.events("republished")} == {True}
    trial.cli("report", "run")
    assert "After step 6: trainer.lr from 0.001 to 0.01" in (trial.run / "report.html").read_text()


def test_another_reward_and_an_edited_loss_leave_the_replay_as_it_was(llama):
    trial = llama(
        rollout={"reward": "theirs.py:varied"},
        trainer={"steps": 6, "loss": "theirs.py:reinforce", "kl_weight": 0.1},
    )
    trial.pace("hold-3")
    trial.cli("submit", "job.yaml", "cluster.executor=local")
    trial.until_step(3)
    trial.until(lambda: list(trial.run.glob("weights/version-00000003*/manifest*")))
    trial.until(lambda: RunDir(trial.run).usage.resolve().backlog.finished)
    trial.kill_everything()
    trial.pace(None)
    said = trial.cli("resume", "run", "rollout.reward=gsm8", status=2).stderr
    assert "gsm8k" in said

    code = trial.folder / "theirs.py"
    code.write_text(code.read_text().replace("SCALE = 1", "SCALE = -3"))
    changes = ["rollout.reward=theirs.py:raised", "rollout.sampling.max_new_tokens=6"]
    trial.cli("resume", "run", *changes, "trainer.kl_weight=0", "--accept-changes")
    trial.cli("wait", "run")
    assert trial.assert_completed(6)["reissued"] > 0
    assert [event["identical"] for event in trial.events("republished")] == [True]
    for sample in Run(trial.run).rollouts():
        is_new = sample["step"] > 3
        assert (sample["reward"] >= 10) == is_new
        assert sample["status"] != "truncated" or sample["response_length"] == (6 if is_new else 4)
    assert ["kl" in line for line in trial.lines("metrics")] == [True] * 3 + [False] * 3
    assert min(step for prompt in Run(trial.run).prompts() for step in prompt["steps"]) == 4


def test_a_replay_uses_the_copy_of_a_loss_file_that_the_run_no_longer_names(cartpole):
    trial = cartpole(trainer={"steps": 3, "loss": "theirs.py:reinforce"}, checkpoint={"every": 2})
    trial.cli("run", "job.yaml")
    (last,) = trial.run.glob("checkpoints/step-00000003.*")
    expected = dict(read_tensors(last))
    shutil.rmtree(last)
    (trial.folder / "theirs.py").rename(trial.folder / "other.py")
    changes = ["trainer.loss=other.py:surer", "--accept-changes"]
    trial.cli("fork", "run", "fork", "--step", "3", *changes)
    trial.cli("wait", "fork")
    found = dict(read_tensors(next(trial.folder.glob("fork/checkpoints/step-00000003.*"))))
    assert all(torch.equal(found[key], expected[key]) for key in expected)
