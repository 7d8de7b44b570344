"""What one completed language run leaves behind."""

from contextlib import closing

import pytest
from safetensors.numpy import load_file

from tests.runs.trial import FIGURES, PROMPTS, Trial, language, merged


@pytest.fixture(scope="module")
def trial(tmp_path_factory, tiny_llama):
    changes = {
        "data": {"eval": "prompts.jsonl"},
        "rollout": {"max_staleness": 0},
        "trainer": {"steps": 6},
        "eval": {"every": 2, "samples": 2},
        "checkpoint": {"every": 5, "export_every": 3, "keep_best": 1},
    }
    folder = tmp_path_factory.mktemp("language")
    with closing(Trial(folder, merged(language(tiny_llama), changes))) as trial:
        trial.cli("run", "job.yaml")
        yield trial


def test_it_leaves_a_line_for_each_step_and_evaluation(trial):
    for line in trial.lines("metrics"):
        assert line.keys() >= FIGURES | {"tokens"}
        assert line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0
    expected = [{"step": step, "reward": 0.5, "failed": 0, "count": 12} for step in (0, 2, 4, 6)]
    assert trial.lines("eval") == expected
    trial.assert_completed(6)


def test_it_shows_the_rollouts_that_it_trained_on(trial):
    rollouts = trial.rollouts()
    assert sorted(each["rollout_id"] for each in rollouts) == list(range(24))
    assert sorted(each["prompt"] for each in rollouts) == sorted(PROMPTS * 4)
    assert all(each["version"] == each["step"] - 1 for each in rollouts)
    assert trial.cli("rollouts", "run", "--step", 2).stdout.count("prompt: Say") == 4


def test_it_leaves_a_trained_model_that_transformers_loads(trial, tiny_llama):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    final = trial.run / "final"
    before, after = map(AutoModelForCausalLM.from_pretrained, (tiny_llama, final))
    assert not before.lm_head.weight.equal(after.lm_head.weight)
    assert AutoTokenizer.from_pretrained(final).chat_template


def test_it_exports_checkpoints_and_kept_weights(trial):
    def weights(folder):
        return load_file(trial.folder / folder / "model.safetensors")["lm_head.weight"].tobytes()

    assert len(list((trial.run / "best").iterdir())) == 1
    trial.cli("export", "run", "newest")
    trial.cli("export", "run", "fifth", "--step", 5)
    trial.cli("export", "run", "third", "--step", 3)
    assert weights("newest") == weights("run/final")
    assert len({weights(name) for name in ("newest", "fifth", "third")}) == 3
    assert "3, 5, 6" in trial.cli("export", "run", "first", "--step", 1, status=2).stderr
    assert "in the way" in trial.cli("export", "run", "third", status=2).stderr


def test_it_shows_its_logs_by_role(trial):
    both = trial.cli("logs", "run").stdout
    assert "logs/trainer/" in both and "logs/rollout/" in both
    assert "logs/trainer/" not in trial.cli("logs", "run", "--role", "rollout").stdout


def test_it_keeps_its_secret_out_of_every_other_file(trial):
    secret = trial.run / "state/secret"
    others = [file for file in trial.run.rglob("*") if file.is_file() and file != secret]
    assert secret.stat().st_mode & 0o077 == 0
    assert not [file for file in others if secret.read_bytes() in file.read_bytes()]


def test_it_is_not_run_again(trial):
    assert "To start afresh" in trial.cli("run", "job.yaml").stderr
    trial.cli("wait", "run")
    assert len(trial.events("started")) == 1


def test_it_is_not_overwritten_by_another_job(trial):
    before = {file: file.stat().st_mtime_ns for file in trial.run.rglob("*")}
    refusal = trial.cli("run", "job.yaml", "trainer.lr=0.5", status=2).stderr
    assert "a different job: trainer.lr" in refusal
    assert before == {file: file.stat().st_mtime_ns for file in trial.run.rglob("*")}
