import shutil
from types import SimpleNamespace

import pytest

from hpc_rl.lm.engines.sglang.server import server_environment
from hpc_rl.spec.job import EvalSettings, Job
from hpc_rl.spec.sections.backend import parse_backend
from hpc_rl.spec.sections.rollout import RolloutSettings, Sampling


@pytest.mark.parametrize(
    ("training", "evaluation", "sampler"),
    [
        (Sampling(top_p=0.9, top_k=20), None, None),
        (Sampling(top_p=0.9, min_p=0.1), None, "pytorch"),
        # Evaluation's requests share batches with training's.
        (Sampling(top_p=0.9), Sampling(min_p=0.1), "pytorch"),
    ],
)
def test_sglang_gets_the_sampler_in_which_min_p_leaves_top_p_alone(training, evaluation, sampler):
    rollout = RolloutSettings(backend="sglang", sampling=training)
    job = Job(
        name="test", run_dir="unused", rollout=rollout, eval=EvalSettings(sampling=evaluation)
    )
    options = parse_backend("sglang").description.default_options(job, False, True)
    assert options.get("sampling-backend") == sampler


def test_a_colocated_server_does_not_poll_while_the_trainer_has_its_turn():
    job = Job(name="test", run_dir="unused", rollout=RolloutSettings(backend="sglang"))
    assert parse_backend("sglang").description.default_options(job, True, True)["sleep-on-idle"]


def test_a_server_finds_the_programs_beside_its_interpreter(tmp_path):
    (tmp_path / "ninja").touch(0o755)
    rollout = RolloutSettings(backend="sglang", python=str(tmp_path / "python"))
    path = server_environment(SimpleNamespace(device="cuda"), rollout, "127.0.0.1")["PATH"]
    assert shutil.which("ninja", path=path) == str(tmp_path / "ninja") and shutil.which(
        "sh", path=path
    )
