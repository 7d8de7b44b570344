"""Recorded routing on every engine. One SGLang server serves the whole module."""

import asyncio
import string

import pytest
import torch
from transformers import AutoModelForCausalLM

from hpc_rl.errors import RunError
from hpc_rl.lm.engines.engine import build_engine
from hpc_rl.lm.engines.generation import Recording
from hpc_rl.lm.sample import Sample
from hpc_rl.spec.sections.rollout import RolloutSettings, Sampling
from tests.lm.engines.models import assert_sampled_from
from tests.lm.tiny_moe import ALL_LAYERS, EXPERTS_A_TOKEN, LAYERS, SPARSE_LAYERS, save_tiny_moe

pytestmark = pytest.mark.timeout(900)

PROMPT = [1, 70, 71, 72, 73, 74]
ROUTING = Recording(routing=True)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """Folders by version, of models that never stop."""
    habits = {"stop_logit": -50, "sparse_layers": ALL_LAYERS}
    return [save_tiny_moe(tmp_path_factory.mktemp("moe"), seed, **habits) for seed in (0, 1)]


@pytest.fixture(scope="module", params=["torch", pytest.param("sglang", marks=pytest.mark.sglang)])
def engine(request, run, experts):
    python = request.getfixturevalue("sglang_python") if request.param == "sglang" else None
    rollout = RolloutSettings(backend=request.param, python=python, routing_replay=True)
    engine = build_engine(experts[0], rollout, "float32")
    try:
        run(engine.start())
        yield engine
    finally:
        run(engine.close())


@torch.no_grad()
def assert_routed_by(folder, sample, sparse_layers=ALL_LAYERS):
    """The recorded experts are those that the router scores highest in one plain pass."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    scores = model(torch.tensor([sample.tokens[:-1]]), output_router_logits=True).router_logits
    assert sample.routed_experts.shape == (len(sample.tokens) - 1, LAYERS, EXPERTS_A_TOKEN)
    for layer, logits in zip(sparse_layers, scores, strict=True):
        recorded = logits.gather(1, torch.tensor(sample.routed_experts[:, layer]).long())
        best = logits.topk(EXPERTS_A_TOKEN).values
        torch.testing.assert_close(recorded.sort(descending=True).values, best, atol=1e-3, rtol=0)


def test_a_new_engine_serves_the_starting_model_as_version_zero(run, engine, experts):
    sample = run(engine.generate(Sample(tokens=PROMPT), Sampling(max_new_tokens=3)))
    assert (sample.versions, sample.routed_experts) == ([0] * 3, None)
    assert_sampled_from(experts, sample)


def test_experts_are_recorded_for_every_turn_of_samples_that_run_together(run, engine, experts):
    async def three_turns(prompt, seed):
        sample = Sample(tokens=prompt)
        for turn in range(3):
            sample.append_response_tokens([80, 81][:turn], trainable=False)
            await engine.generate(sample, Sampling(max_new_tokens=2 + seed), seed, ROUTING)
        return sample

    async def together():
        return await asyncio.gather(*map(three_turns, [PROMPT, PROMPT, [9], PROMPT * 3], range(4)))

    run(engine.load(experts[0], 0))
    for sample in run(together()):
        assert_routed_by(experts[0], sample)


def test_after_an_update_the_experts_are_those_of_the_new_weights(run, engine, experts):
    async def interrupted(sample):
        async for _ in engine.stream(sample, Sampling(max_new_tokens=100), 0, ROUTING):
            if not updates:
                updates.append(await engine.load(experts[1], 1))

    updates = []
    run(engine.load(experts[0], 0))
    run(interrupted(sample := Sample(tokens=PROMPT)))
    assert set(sample.versions) == {0, 1}
    assert_sampled_from(experts, sample)
    assert_routed_by(experts[1], sample)


def test_experts_end_where_a_stop_string_ends_the_generation(run, engine, experts):
    run(engine.load(experts[0], 0))
    sampling = Sampling(stop=list(string.ascii_letters), max_new_tokens=500)
    sample = run(engine.generate(Sample(tokens=PROMPT), sampling, 0, ROUTING))
    assert sample.status == "completed" and sample.response[-1] in string.ascii_letters
    assert_routed_by(experts[0], sample)


def test_experts_can_be_recorded_afterwards(run, engine, experts):
    run(engine.load(experts[0], 0))
    sample = run(engine.generate(Sample(tokens=PROMPT), Sampling(max_new_tokens=4)))
    run(engine.record_routing(sample))
    assert sample.response_length == 4
    assert_routed_by(experts[0], sample)


def test_a_dense_layer_keeps_its_place_among_the_others(run, tmp_path):
    engine = build_engine(save_tiny_moe(tmp_path), RolloutSettings(routing_replay=True), "float32")
    run(engine.start())
    sample = run(engine.generate(Sample(tokens=PROMPT), Sampling(max_new_tokens=3), 0, ROUTING))
    run(engine.close())
    assert_routed_by(tmp_path, sample, SPARSE_LAYERS)


def test_a_dense_model_is_refused_at_the_start(run, weights):
    engine = build_engine(weights[0], RolloutSettings(routing_replay=True), "float32")
    with pytest.raises(RunError, match="which experts a llama model uses"):
        run(engine.start())
    run(engine.close())
