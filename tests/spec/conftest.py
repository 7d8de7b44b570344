import pytest

from hpc_rl.errors import BadInput
from hpc_rl.spec.load import load_job

MINIMAL = """\
model: org/model
data:
  train: train.jsonl
rollout:
  reward: gsm8k
trainer:
  steps: 3
"""
CONTROL = "env: {id: CartPole-v1}\ntrainer:\n  steps: 3\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Where the job file lies. The working directory is its parent."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my jobs").mkdir()
    (tmp_path / "my jobs/train.jsonl").touch()
    return tmp_path / "my jobs"


@pytest.fixture
def read(folder):
    """Loads a minimal job with lines added from line 8, inside its trainer section."""

    def read(lines="", *overrides, base=MINIMAL):
        (folder / "job.yaml").write_text(base + lines)
        return load_job("my jobs/job.yaml", overrides)

    return read


@pytest.fixture
def refusal(read):
    def refusal(*args, **kwargs):
        with pytest.raises(BadInput) as caught:
            read(*args, **kwargs)
        return str(caught.value)

    return refusal
