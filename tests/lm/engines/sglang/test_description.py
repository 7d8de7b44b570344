import pytest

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
