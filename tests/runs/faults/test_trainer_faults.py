"""The trainer dies, hangs or finds its files damaged, on the local executor."""

import os
import signal
import subprocess
from collections import Counter

import pytest

from tests.conftest import missing
from tests.runs.trial import PROMPTS


def resumes(trial):
    return [(event["step"], event["replay"]) for event in trial.events("resumed")]


def stopped_at(trial, step, *overrides):
    """Cancel the run once it has trained that step. It has no chance to checkpoint."""
    trial.pace(f"hold-{step}")
    trial.follow(*overrides)
    trial.until_step(step)
    cancelling = trial.start("cancel", "run")
    trial.until(lambda: trial.events("stopping"))
    trial.kill("trainer")
    assert cancelling.wait() == 0
    trial.finish(status=1)


def test_a_killed_trainer_replays_to_the_same_weights_and_regenerates_nothing(llama):
    trial = llama(trainer={"steps": 12}, checkpoint={"every": 5, "export_every": 8})
    trial.pace("hold-8")
    trial.follow()
    eighth = trial.run / "exports/step-00000008/model.safetensors"
    trial.until(eighth.exists)
    before_the_kill = eighth.rename(trial.folder / "eighth").read_bytes()
    trial.kill("trainer")
    assert "Resumed from step 5, with 3 step(s) to replay" in trial.finish()

    assert eighth.read_bytes() == before_the_kill
    assert sorted(index for index, _ in trial.notes("rewarded")) == list(range(12 * 2 * 2))
    passes = [Counter() for _ in range(4)]
    for rollout in trial.rollouts():
        passes[rollout["group_index"] // len(PROMPTS)][rollout["prompt"]] += 1
    assert passes == [dict.fromkeys(PROMPTS, 2)] * 4
    assert len({event["job"] for event in trial.events("replica_joined")}) == 1
    trial.assert_completed(12)


def test_a_trainer_that_runs_out_of_memory_comes_back_with_safer_settings(llama):
    trial = llama(trainer={"steps": 3}, callbacks=["mine.py:OutOfMemory"])
    trial.cli("run", "job.yaml")
    assert trial.notes("settings") == [[0, "auto"], [0, True], [3, True]]
    trial.assert_completed(3)


def test_a_dead_rank_a_dead_controller_and_a_hang_each_cost_a_restart(cartpole):
    limits = {"steps": 60, "step_timeout": 40, "sbatch": {"ntasks-per-node": 2}}
    trial = cartpole(trainer=limits, checkpoint={"every": 0})
    trial.pace("slow")
    trial.follow()
    faults = [
        ("trainer", signal.SIGKILL),
        ("controller", signal.SIGKILL),
        ("trainer", signal.SIGSTOP),
    ]
    for starts, (role, number) in enumerate(faults, start=1):
        trial.until(lambda starts=starts: len(trial.events("started")) == starts)
        trial.until_it_moves_on()
        trial.kill(role, number)
    trial.until(lambda: len(trial.events("started")) == 4)
    warnings = trial.until(lambda: trial.status()["warnings"])
    assert "3 incarnations saved nothing. Lower checkpoint.every" in warnings[0]
    assert "The trainer hung" in trial.finish()
    # After so many vain starts, it checkpoints as soon as it has a step to save.
    assert trial.events("checkpoint")[0]["step"] == 1
    trial.assert_completed(60)


def test_a_trainer_that_is_given_notice_checkpoints_and_replays_nothing(cartpole):
    trial = cartpole(
        trainer={"steps": 30, "max_crashes": 1}, callbacks=["mine.py:Pace", "mine.py:Diary"]
    )
    trial.pace("slow")
    trial.follow()
    trial.until_step(2)
    trial.kill("trainer", signal.SIGUSR2)
    trial.until(lambda: trial.events("resumed"))
    trial.finish()

    ((step, replay),) = resumes(trial)
    assert step >= 2 and replay == 0
    hooks = [tuple(each) for each in trial.notes("hooks") if each[0] != "on_evaluation"]
    assert hooks == [
        ("on_algorithm_init", 0, "never"),
        *(("on_step_end", n, n) for n in range(1, step + 1)),
        *(
            (f"on_{name}", step, step)
            for name in ("checkpoint", "preemption", "algorithm_init", "checkpoint_loaded")
        ),
        *(("on_step_end", n, n) for n in range(step + 1, 31)),
        ("on_checkpoint", 30, 30),
        ("on_run_end", 30, 30),
    ]
    assert [step for hook, step, _ in trial.notes("hooks") if hook == "on_evaluation"] == [0, 30]
    trial.assert_completed(30)


def test_a_kill_in_mid_checkpoint_falls_back_on_the_last_whole_one(cartpole):
    trial = cartpole(checkpoint={"every": 2}, callbacks=["mine.py:KilledWhileSaving"])
    trial.cli("run", "job.yaml")
    assert resumes(trial) == [(2, 2)]
    assert not list((trial.run / "checkpoints").glob(".*"))
    trial.assert_completed(12)


def test_training_goes_on_while_a_checkpoint_is_synced_and_it_counts_only_then(cartpole):
    trial = cartpole(checkpoint={"every": 2}, callbacks=["mine.py:SlowDisk"])
    trial.follow()
    # The next checkpoint waits for that of step 4.
    trial.until_step(6)
    trial.kill("trainer")
    trial.finish()
    assert resumes(trial) == [(2, 4)]
    assert [event["step"] for event in trial.events("checkpoint")] == [2, 4, 6, 8, 10, 12]
    trial.assert_completed(12)


def test_a_truncated_checkpoint_and_a_torn_journal_are_skipped_and_reported(cartpole):
    trial = cartpole(checkpoint={"every": 3})
    stopped_at(trial, 8)
    os.truncate(max(trial.run.glob("checkpoints/step-00000006*/*.safetensors")), 100)
    segment = max(trial.run.glob("journal/*/*.ledger"))
    os.truncate(segment, segment.stat().st_size - 3)

    trial.cli("resume", "run")
    said = trial.cli("wait", "run").stderr
    assert "torn bytes from the journal's end" in said
    assert "Skipped the damaged checkpoint step-00000006" in said
    assert "Resumed from step 3" in said
    trial.assert_completed(12)


def test_a_bug_in_one_step_fails_the_run_after_a_few_tries(cartpole):
    trial = cartpole(callbacks=["mine.py:Bug"])
    said = trial.cli("run", "job.yaml", status=1).stderr
    assert "ZeroDivisionError: a bug in step 4" in said and "in buggy" in said
    assert len(trial.events("started")) in (3, 4)
    trial.cli("resume", "run", "--if-interrupted")
    assert trial.status()["state"] == "failed"
    trial.assert_no_process_left()


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder]).returncode:
        missing("mounting a tmpfs needs root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_fails_the_run_clearly_and_it_resumes_later(small_disk, cartpole):
    trial = cartpole(checkpoint={"every": 3})
    trial.run.symlink_to(small_disk)
    trial.pace("hold-4")
    trial.follow()
    trial.until_step(4)
    filler = small_disk / "filler"
    assert subprocess.run(["cp", "/dev/zero", filler], capture_output=True).returncode
    assert "The disk or the quota is full" in trial.finish(status=1)
    trial.assert_no_process_left()

    filler.unlink()
    trial.cli("run", "job.yaml")
    assert resumes(trial)[0][0] == 3
    trial.assert_completed(12)
