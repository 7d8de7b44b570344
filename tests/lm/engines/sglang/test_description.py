import shutil
from types import SimpleNamespace

import pytest

from hpc_rl.lm.engines.sglang.server import server_environment
from hpc_rl.spec.job import EvalSettings, Job
from hpc_rl.spec.sections.backend import parse_backend
from hpc_rl.spec.sections.rollout import RolloutSettings, Sampling
from hpc_rl.spec.sections.trainer import LoraSettings, TrainerSettings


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
    options = parse_backend("sglang").description.default_options(job, "llama", False, True)
    assert options.get("sampling-backend") == sampler


def test_a_colocated_server_does_not_poll_while_the_trainer_has_its_turn():
    job = Job(name="test", run_dir="unused", rollout=RolloutSettings(backend="sglang"))
    assert parse_backend("sglang").description.default_options(job, "llama", True, True)[
        "sleep-on-idle"
    ]


def test_a_server_finds_the_programs_beside_its_interpreter(tmp_path):
    (tmp_path / "ninja").touch(0o755)
    rollout = RolloutSettings(backend="sglang", python=str(tmp_path / "python"))
    path = server_environment(SimpleNamespace(device="cuda"), rollout, "127.0.0.1")["PATH"]
    assert shutil.which("ninja", path=path) == str(tmp_path / "ninja") and shutil.which(
        "sh", path=path
    )


def options_for(model_type="llama", trainer=None, **rollout):
    settings = RolloutSettings(**{"backend": "sglang"} | rollout)
    job = Job(name="test", run_dir="unused", rollout=settings, trainer=trainer or TrainerSettings())
    return parse_backend("sglang").description.default_options(job, model_type, False, True)


def test_cuda_graphs_cover_a_replicas_share_of_the_rollouts():
    trainer = TrainerSettings(batch_size=64)
    options = options_for(trainer=trainer, backend="sglang:d4", group_size=8, max_staleness=2)
    assert options["cuda-graph-max-bs-decode"] == 384


@pytest.mark.parametrize(
    ("model_type", "targets", "served"),
    [
        ("qwen3", [], 7),
        ("qwen3_moe", [], 4),
        ("llama", ["q_proj", "v_proj"], 2),
        ("llama", ["v_proj"], 0),
        ("llama", ["up_proj", "down_proj"], 0),
        ("gpt2", [], 0),
    ],
)
def test_sglang_is_given_only_an_adapter_that_it_can_serve(model_type, targets, served):
    trainer = TrainerSettings(lora=LoraSettings(targets=targets))
    options = options_for(model_type, trainer, server_args={"enable-lora": True})
    assert len(options.get("lora-target-modules", [])) == served
