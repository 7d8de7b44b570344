"""Bad input gets exit status 2 and a message, before anything is submitted or written."""

import pytest


def assert_refused(trial, arguments, *words):
    said = trial.cli(*arguments, status=2)
    assert all(word in said.stderr for word in words), said.stderr
    assert "Traceback" not in said.stderr and said.stdout == ""
    assert not trial.run.exists() and not trial.processes()


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("trainer.step=3", ["trainer.step", "steps"]),
        ("trainer.lr=fast", ["trainer.lr", "fast"]),
        ("rollout.backend=vllm:d2", ["rollout.backend", "sglang"]),
        ("rollout.backend=sglang:d1", ["rollout.python"]),
        ("data.train=absent.jsonl", ["data.train", "absent.jsonl"]),
        ("data.prompt_key=promt", ["prompts.jsonl", "promt", "prompt"]),
        ("data.max_prompt_tokens=5", ["prompts.jsonl:1", "data.overlong"]),
        ("rollout.reward=mine.py:countd", ["countd", "counted"]),
        ("callbacks=[mine.py:counted]", ["callbacks", "on_step_end"]),
        ("callbacks=[mine.py:on_preemption]", ["not async"]),
        ("callbacks=[mine.py:on_run_end]", ["takes figures", "path"]),
        ("cluster.env.ABSENT_TOKEN=", ["ABSENT_TOKEN", "Export it"]),
    ],
)
def test_a_wrong_setting_is_named_with_its_fix(llama, override, words):
    assert_refused(llama(), ["run", "job.yaml", override], *words)


@pytest.mark.parametrize(
    ("rows", "words"),
    [("", ["prompts.jsonl"]), ('{"prompt": "a", "answer": 1}\n{"prompt": ', ["prompts.jsonl:2"])],
)
def test_an_empty_or_broken_data_set_is_refused(llama, rows, words):
    trial = llama()
    (trial.folder / "prompts.jsonl").write_text(rows)
    assert_refused(trial, ["run", "job.yaml"], *words)


@pytest.mark.parametrize("command", ["status", "wait", "logs", "cancel", "resume", "audit"])
def test_a_folder_that_holds_no_run_is_refused(cartpole, command):
    assert_refused(cartpole(), [command, "run"], "not a run directory")


def test_a_folder_of_other_results_is_not_overwritten(cartpole):
    trial = cartpole()
    trial.run.mkdir()
    (trial.run / "metrics.jsonl").write_text("precious")
    assert "metrics.jsonl" in trial.cli("run", "job.yaml", status=2).stderr
    assert [file.read_text() for file in trial.run.iterdir()] == ["precious"]


def test_check_and_a_dry_run_show_what_would_happen_and_write_nothing(llama):
    trial = llama()
    assert "<|im_start|>user\nSay 0.<|im_end|>" in trial.cli("check", "job.yaml").stdout
    scripts = trial.cli("submit", "job.yaml", "--dry-run", "cluster.executor=slurm").stdout
    assert scripts.count("#!/bin/bash") == 2 and "#SBATCH --array=0" in scripts
    assert not trial.run.exists()
