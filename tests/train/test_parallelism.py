"""Rows and experts that are divided among real ranks. parallel_cases.py does the work."""

import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hpc_rl.cluster.executors.local import current_origin
from hpc_rl.cluster.fit import check_fit
from hpc_rl.errors import BadInput
from hpc_rl.lm.check.job_checks import check_model
from hpc_rl.lm.model.probe import score_probe
from hpc_rl.spec.load import job_layers
from hpc_rl.train.ranks import Ranks
from tests.lm.tiny_moe import save_tiny_moe
from tests.lm.training.plain_grpo import distance, plain_gradients, random_groups
from tests.lm.training.test_objective import SMALL
from tests.train.cases import Cases, batch_for
from tests.train.parallel_cases import ALL_PARTS, MIXTURES, PLAIN, RANKS, SHAPES, recorded_batch
from tests.train.test_learner import (
    assert_identical,
    assert_same_state,
    first_gradient,
    norm_of,
    part,
    results,
    run_ranks,
)

TWO_STEPS = [batch_for("lm", 0), batch_for("lm", 1)]


@pytest.fixture(scope="module")
def root(tiny_llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("sequence")
    shutil.copytree(tiny_llama, root / "llama")
    save_tiny_moe(root / "moe")
    torch.manual_seed(0)
    config = AutoConfig.for_model("mixtral", **SMALL | {"num_local_experts": 4})
    AutoModelForCausalLM.from_config(config).save_pretrained(root / "mixtral")
    run_ranks("tests.train.parallel_cases", map(str, range(RANKS)), root)
    return root


@pytest.mark.slow
@pytest.mark.timeout(600)
class TestOnFourRanks:
    @pytest.mark.parametrize(("size", "zero"), SHAPES)
    def test_the_gradient_is_the_plain_one(self, root, tiny_llama, size, zero):
        network = AutoModelForCausalLM.from_pretrained(tiny_llama)
        found = first_gradient(root / f"ranks/gradient-{size}-{zero}")
        assert distance(found, plain_gradients(network, random_groups(3))) < 1e-5

    @pytest.mark.parametrize("name", MIXTURES)
    def test_with_divided_experts_the_gradient_and_its_norm_are_the_plain_ones(self, root, name):
        network = AutoModelForCausalLM.from_pretrained(root / MIXTURES[name][0])
        expected = plain_gradients(network, random_groups(3))
        assert distance(first_gradient(root / f"ranks/experts-{name}"), expected) < 1e-5
        reported = results(root / "ranks")[f"experts-{name}"]["figures"]["grad_norm"]
        assert reported == pytest.approx(norm_of(expected), rel=1e-4)

    @pytest.mark.parametrize("name", MIXTURES)
    def test_divided_experts_are_published_as_they_were_trained(self, root, name):
        network = AutoModelForCausalLM.from_pretrained(root / f"ranks/weights-experts-{name}")
        masters = part(root / f"ranks/experts-{name}", "value/policy.policy.")
        assert_identical(dict(network.named_parameters()), masters)
        probe = results(root / "ranks")[f"probe-experts-{name}"]
        assert probe == pytest.approx(score_probe(network), abs=1e-5)

    def test_divided_experts_in_bfloat16_follow_float32(self, root):
        half, full = (first_gradient(root / f"ranks/experts-{n}") for n in ("bfloat16", "recorded"))
        assert distance(half, full) < 0.1

    def test_bfloat16_with_an_offloaded_optimizer_follows_float32(self, root):
        half, full = (first_gradient(root / "ranks" / n) for n in ("bfloat16", "gradient-2-2"))
        assert distance(half, full) < 0.05

    @pytest.mark.parametrize(("size", "zero"), SHAPES)
    def test_the_probe_is_the_plain_one(self, root, tiny_llama, size, zero):
        expected = score_probe(AutoModelForCausalLM.from_pretrained(tiny_llama))
        assert results(root / "ranks")[f"probe-{size}-{zero}"] == pytest.approx(expected, abs=1e-5)

    @pytest.mark.parametrize(
        ("name", "model", "family", "settings", "batches"),
        [
            ("resumed", "llama", "lm", PLAIN, TWO_STEPS),
            ("parts", "llama", "lm-parts", {}, [batch_for("lm", 0)]),
            ("recorded", "moe", "lm", PLAIN, [recorded_batch()]),
            *((f"experts-resumed-{zero}", "moe", "lm", PLAIN, TWO_STEPS) for zero in (2, 3)),
            ("experts-recorded", "moe", "lm", PLAIN, [recorded_batch()]),
            *((f"experts-parts-{z}", "moe", "lm-parts", ALL_PARTS, TWO_STEPS[:1]) for z in (2, 3)),
        ],
    )
    def test_training_and_its_metrics_are_those_of_one_rank(
        self, root, tmp_path, name, model, family, settings, batches
    ):
        alone = Cases(Ranks(), tmp_path, root / model)
        learner = alone.learner(family, **settings)
        for step, batch in enumerate(batches):
            alone.step_and_save(str(step), learner, batch)
        assert_same_state(root / "ranks" / name, tmp_path / str(step))
        expected = pytest.approx(alone.results[str(step)]["figures"], rel=1e-3)
        assert all(results(root / "ranks", n)[name]["figures"] == expected for n in range(RANKS))

    @pytest.mark.parametrize("rank", range(RANKS))
    def test_a_rank_keeps_little_more_than_half_of_the_activations(self, root, rank):
        found = results(root / "ranks", rank)
        assert 0.4 < found["saved-2"] / found["saved-1"] <= 0.6


def job(*settings):
    return job_layers({}, ["cluster.executor=slurm", *settings]).to_job()


@pytest.mark.parametrize("key", ["sequence_parallel", "expert_parallel"])
def test_a_size_that_does_not_divide_the_ranks_is_refused_with_those_that_do(key):
    with pytest.raises(BadInput, match=r"6 rank.*Use 1 or 2 or 3 or 6"):
        check_fit(job(f"trainer.{key}=4", "trainer.sbatch.nodes=6"), current_origin())


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("qwen2", {"num_attention_heads": 14, "num_key_value_heads": 2}, "Use 1 or 2 or 14"),
        ("gemma2", {}, "full attention"),
        ("mamba", {}, "full attention"),
        ("deepseek_v3", {}, "full attention"),
    ],
)
def test_a_model_that_cannot_be_divided_is_refused(kind, settings, message):
    with pytest.raises(BadInput, match=message):
        check_model(job("trainer.sequence_parallel=4"), AutoConfig.for_model(kind, **settings))


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("qwen3_moe", {"num_experts": 6}, "6 experts. Use 1 or 2 or 3 or 6"),
        ("llama", {}, "this is a llama model"),
        ("gpt_oss", {}, "this is a gpt_oss model"),
    ],
)
def test_experts_that_cannot_be_divided_are_refused(kind, settings, message):
    with pytest.raises(BadInput, match=message):
        check_model(job("trainer.expert_parallel=4"), AutoConfig.for_model(kind, **settings))
