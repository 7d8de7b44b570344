"""How a setting's text becomes a number, a duration, a size, a path or an import string."""

import sys

import pytest


def test_scalars_mean_what_was_typed(read):
    job = read(
        "  lr: 1e-6\n  sbatch: {time: 12:00:00, account: 0123, partition: no}\n"
        "name: 1.10\nseed: 010\ncluster: {env: {A: on, B: 1.0, C: , D: ''}}"
    )
    assert job.trainer.sbatch == {"time": "12:00:00", "account": "0123", "partition": "no"}
    assert (job.trainer.lr, job.name, job.seed) == (0.000001, "1.10", 10)
    assert job.cluster.env == {"A": "on", "B": "1.0", "C": None, "D": ""}


def test_free_form_values_follow_yaml_1_2(read):
    job = read("", "rollout.reward_kwargs={a: [no, 1e-3, 010, 0x10, 1:30, True, ~, '5']}")
    assert job.rollout.reward_kwargs == {"a": ["no", 0.001, 10, 16, "1:30", True, None, "5"]}


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("30m", 1800), ("1h30m", 5400), ("1:30:00", 5400), ("1-00:00:01", 86401)],
)
def test_a_duration_is_read_in_seconds(read, text, seconds):
    assert read(f"  step_timeout: {text}").trainer.step_timeout == seconds


@pytest.mark.parametrize(("text", "size"), [("1000", 1000), ("1.5K", 1536), ("2GiB", 2 << 30)])
def test_a_size_is_read_in_bytes(read, text, size):
    assert read("", f"checkpoint.keep_rollouts={text}").checkpoint.keep_rollouts == size


@pytest.mark.parametrize("text", ["{question} in \\boxed{}", "{question}", "a: b # c", "x=1", "[1"])
def test_text_on_the_command_line_stays_text(read, text):
    assert read("", f"data.template={text}").data.template == text


def test_paths_are_relative_to_where_they_were_typed(read, folder, monkeypatch):
    assert read("run_dir: out").run_dir == str(folder / "out")
    assert read("run_dir: out", "run_dir=out").run_dir == str(folder.parent / "out")
    monkeypatch.setenv("SCRATCH", "/scratch/me")
    assert read("run_dir: $SCRATCH/50%").run_dir == "/scratch/me/50%"


def test_interpreter_stays_a_link(read, folder):
    (folder / "python").symlink_to(sys.executable)
    assert read(
        "", "rollout.backend=sglang", "rollout.python=my jobs/python"
    ).rollout.python == str(folder / "python")


@pytest.mark.parametrize("text", ["hooks.py:f", "hooks:f", "hooks.f"])
def test_module_beside_the_job_becomes_its_file(read, folder, text):
    (folder / "hooks.py").touch()
    job = read(f"callbacks: [{text}, installed.module:f]")
    assert job.callbacks == [f"{folder}/hooks.py:f", "installed.module:f"]
