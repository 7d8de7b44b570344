import pytest

JOB = """\
model: org/model
data: {train: org/rows}
rollout: {backend: "sglang:d4t2", reward: gsm8k}
trainer: {steps: 3, sbatch: {gpus-per-node: 4, mem: 99G}}
cluster: {executor: slurm}
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SCRATCH", str(tmp_path / "scratch"))
    monkeypatch.setenv("HF_TOKEN", "made-up")
    (tmp_path / "job.yaml").write_text(JOB)
    return tmp_path / "job.yaml"
