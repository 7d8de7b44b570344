"""`hpc-rl check` shows what a reward makes of a right and a wrong answer, and proves the job."""

import json
import os
import pty
import subprocess

import pytest

from tests.lm.templates import FOLDER

CODE = """
def compute_score(data_source, solution_str, ground_truth, extra_info):
    found = solution_str.rpartition("Answer:")[2].strip()
    return {"score": 1.0 if found == ground_truth else -1.0, "pred": found}

def constant(sample):
    return 0

def strict(sample):
    return float(int(sample.response) == int(sample.label))

def paused(sample):
    breakpoint()
    return float(sample.label in sample.response)

async def broken(engine, sample):
    await engine.generate(sample)
    return sample.no_such_field

async def scores_itself(engine, sample):
    breakpoint()
    await engine.generate(sample)
    sample.reward = float(sample.label in sample.response)
    return sample

async def endless(engine, sample):
    while True:
        await engine.generate(type(sample)(prompt="Again."))
"""
ROW = {
    "data_source": "sums",
    "prompt": [{"role": "user", "content": "30+4?"}],
    "reward_model": {"ground_truth": "34", "style": "rule_v2"},
}


@pytest.fixture
def trial(llama):
    trial = llama()
    (trial.folder / "own.py").write_text(CODE)
    (trial.folder / "verl.jsonl").write_text(json.dumps(ROW))
    return trial


def test_a_file_and_a_reward_for_verl_need_no_other_setting(trial):
    settings = ["data.train=verl.jsonl", "rollout.reward=own.py:compute_score"]
    shown = trial.cli("check", "job.yaml", *settings).stdout
    assert "user\n30+4?<|im_end|>" in shown and "Its label: '34'" in shown
    assert "A right answer earns 1 (pred '34'): 'Let me work it out.\\nAnswer: 34'" in shown
    assert "A wrong answer earns -1 (pred '35')" in shown and "is sound" in shown


def test_a_built_in_reward_refuses_a_nested_label_and_names_its_fields(trial):
    settings = ["data.train=verl.jsonl", "rollout.reward=gsm8k", "data.answer_key=reward_model"]
    said = trial.cli("check", "job.yaml", *settings, status=2).stderr
    assert "verl.jsonl:1" in said and "reward_model.ground_truth" in said


def test_the_right_answer_closes_the_reasoning_that_the_template_opens(trial):
    settings = [f"data.chat_template={FOLDER}/qwen3_5_think.jinja", "rollout.reward=math"]
    shown = trial.cli("check", "job.yaml", *settings).stdout
    assert "assistant\n<think>\n" in shown
    assert "A right answer earns 1: 'Let me see.</think>" in shown


@pytest.mark.parametrize(
    ("setting", "warning"),
    [
        ("rollout.reward=own.py:constant", "can't tell a right answer from a wrong one"),
        ("rollout.reward=own.py:strict", "invalid literal for int()"),
        ("rollout.workflow=own.py:endless", "had not ended after 100"),
    ],
)
def test_what_check_could_not_prove_is_not_called_sound(trial, setting, warning):
    shown = trial.cli("check", "job.yaml", setting).stdout
    assert warning in shown and "has 1 warning(s)" in shown and "is sound" not in shown


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("rollout.reward=mine.py:raises", ['mine.py", line', "the verifier is down"]),
        ("rollout.workflow=own.py:broken", ['own.py", line', "no_such_field"]),
    ],
)
def test_code_that_always_raises_fails_the_check(trial, setting, words):
    said = trial.cli("check", "job.yaml", setting, status=2)
    assert all(word in said.stderr for word in words) and "hpc_rl" not in said.stderr
    assert "Say 0." in said.stdout and "is sound" not in said.stdout


@pytest.mark.parametrize("setting", ["reward=own.py:paused", "workflow=own.py:scores_itself"])
def test_a_breakpoint_has_the_terminal(trial, setting):
    ours, theirs = pty.openpty()
    # As in a shell: a process outside the terminal's foreground group would be stopped.
    trial.launcher = ["setsid", "--ctty", "--wait"]
    options = {"stdin": theirs, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = trial.start("check", "job.yaml", f"rollout.{setting}", **options)
    os.write(ours, b"p 'label ' + sample.label\nc\nc\n")
    shown = process.communicate()[0]
    os.close(ours), os.close(theirs)
    assert "(Pdb) 'label 1'" in shown and "is sound" in shown
