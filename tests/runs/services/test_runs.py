"""Whole runs with a teacher, with labels, with environment libraries and with an SDK's agent."""

import shutil
import signal
from pathlib import Path

import pytest

from tests.conftest import CHECKOUT
from tests.lm.engines.models import save_reciter

THEIRS = Path(__file__).with_name("theirs.py")


def test_rollouts_wait_for_a_dead_teacher_and_a_replay_needs_none(llama, tiny_llama, tmp_path):
    teacher = save_reciter(tiny_llama, tmp_path / "teacher", "\nab", certainty=1)
    trial = llama(
        serve={"big": {"model": str(teacher)}},
        rollout={"reward": None, "max_staleness": 0, "timeout": 3},
        trainer={"algorithm": "distill", "teacher": "big", "steps": 12, "lr": 1e-2},
        checkpoint={"every": 4},
    )
    trial.pace("hold-2")
    trial.follow()
    trial.until_step(2)
    assert [(job["role"], job["name"]) for job in trial.status()["jobs"]][2] == ("serve", "big")
    trial.kill("serve.big")
    trial.pace("hold-7")
    trial.until_step(7)
    frozen = trial.kill("serve.big", signal.SIGSTOP)
    trial.kill("trainer")
    trial.pace(None)
    trial.until(lambda: trial.events("republished"))
    assert trial.events("republished")[0]["identical"]
    frozen.resume()
    trial.finish()

    lines = trial.lines("metrics")
    assert all(
        line["teacher_kl"] and line["grad_norm"] and line["reward"] is None for line in lines
    )
    # The teacher took longer to come back than rollout.timeout allows.
    assert trial.events("served_lost") and not trial.events("rollout_failed")
    assert trial.assert_completed(12)["rejected"] == 0


def test_sft_starts_no_replica_and_survives_a_kill(llama):
    trial = llama(
        rollout={"reward": None, "group_size": 8},
        trainer={"algorithm": "sft", "steps": 12, "lr": 1e-2},
        checkpoint={"every": 4},
    )
    trial.pace("hold-6")
    trial.follow()
    trial.until_step(6)
    assert [job["role"] for job in trial.status()["jobs"]] == ["trainer"]
    trial.kill("trainer")
    trial.finish()

    lines = trial.lines("metrics")
    # The label is one digit and the end token, out of 259 that are at first as likely.
    assert lines[0]["loss"] == pytest.approx(5.56, abs=0.3) and lines[-1]["loss"] < 0.5
    assert [line["tokens"] for line in lines] == [4] * 12
    assert not any(line["weights_bytes"] for line in lines[:-1])
    assert trial.events("resumed") and not list(trial.run.glob("logs/rollout/*"))
    assert {each["response"] for each in trial.rollouts()} == {"1"}
    assert trial.assert_completed(12)["trained"] == 24 and (trial.run / "final").is_dir()


LATE_REWARD = """
import os, time
while "SUBMITIT_LOCAL_JOB_ID" in os.environ and "damaged" not in os.listdir():
    time.sleep(0.05)
def score(sample):
    return 1
"""


def test_sft_gives_up_an_evaluation_whose_weights_were_damaged_after_it_went_on(llama):
    trial = llama(
        data={"eval": "prompts.jsonl"},
        rollout={"reward": "late.py:score", "group_size": 8},
        trainer={"algorithm": "sft", "steps": 4},
    )
    (trial.folder / "late.py").write_text(LATE_REWARD)
    trial.pace("hold-2")
    trial.follow()
    trial.until_step(2)
    [weights] = trial.run.glob("weights/*/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-8] + b"damaged!")
    (trial.folder / "damaged").touch()
    trial.until(lambda: trial.events("weights_missed"))
    trial.finish()
    assert [(line["step"], line["failed"]) for line in trial.lines("eval")] == [(0, 6), (4, 0)]
    trial.assert_completed(4)


@pytest.mark.parametrize("name", ["reasoning_gym", "openenv", "agents_sdk"])
def test_another_librarys_task_trains_for_two_steps(llama, request, name):
    rollout = {"workflow": "env", "env": name, "workflow_kwargs": {"max_turns": 2}}
    changes = {"data": {"train": None}, "eval": {"episodes": 2}}
    if name == "reasoning_gym":
        request.getfixturevalue("bubblewrap")
        rollout["env_kwargs"] = {"task": "chain_sum"}
    elif name == "openenv":
        python, folder = request.getfixturevalue("openenv_python"), CHECKOUT / "tests/lm/envs"
        rollout["openenv"] = {"app": "openenv_server:app", "folder": str(folder), "python": python}
        rollout["openenv"]["servers"] = 2
    else:
        rollout, changes = {"workflow": "agent", "agent": "theirs.py:sdk_agent"}, {}
    trial = llama(
        rollout=rollout | {"reward": "theirs.py:by_index"}, trainer={"steps": 2}, **changes
    )
    shutil.copy(THEIRS, trial.folder)
    trial.cli("run", "job.yaml")
    assert all(line["grad_norm"] > 0 for line in trial.lines("metrics"))
    assert [line["count"] for line in trial.lines("eval")] == [2, 2] * bool(changes)
    assert len(trial.rollouts()) == 8 and trial.assert_completed(2)["rejected"] == 0
    assert not trial.events("rollout_failed")
