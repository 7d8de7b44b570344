import asyncio
import math
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from hpc_rl.errors import RunError
from hpc_rl.lm.engines.engine import build_engine
from hpc_rl.lm.engines.generation import Generation, Recording
from hpc_rl.lm.engines.torch.sampler import sample_tokens
from hpc_rl.lm.sample import Sample
from hpc_rl.rollout.actor import ActorBroken
from hpc_rl.spec.sections.rollout import RolloutSettings, Sampling
from tests.lm.engines.models import assert_sampled_from
from tests.lm.waiting import until

SMALL = {"vocab_size": 259, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 64}
ARCHITECTURES = {
    "llama": {**ATTENTION, "tie_word_embeddings": True},
    "gpt2": {"num_attention_heads": 4},
    "mistral": {**ATTENTION, "sliding_window": 4},
    "qwen3_moe": {
        **ATTENTION,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
    },
    "lfm2": {**ATTENTION, "layer_types": ["conv", "full_attention"]},
    "mamba": {},
}


@pytest.fixture
def start(run):
    """Gives a loaded engine, and a list of the shapes of the tokens in its forward passes."""
    engines = []

    def start(folder, precision="auto", **rollout):
        engine, shapes = build_engine(folder, RolloutSettings(**rollout), precision), []
        engines.append(engine)
        run(engine.start())
        run(engine.load(folder, 0))
        embedding = engine._decoder.network.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
        return engine, shapes

    yield start
    for engine in engines:
        run(engine.close())


async def generate(engine, *requests):
    """Each request is a prompt, a budget and a seed."""
    return await asyncio.gather(
        *(
            engine.generate(Sample(tokens=prompt), Sampling(max_new_tokens=budget), seed)
            for prompt, budget, seed in requests
        )
    )


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_joining_leaving_and_updating_match_a_plain_pass(run, start, tiny_llama, tmp_path, kind):
    config = AutoConfig.for_model(kind, **SMALL, **ARCHITECTURES[kind], eos_token_id=2)
    folders = [tmp_path / "old", tmp_path / "new"]
    for seed, folder in enumerate(folders):
        torch.manual_seed(seed)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tiny_llama).save_pretrained(folders[0])
    engine, shapes = start(folders[0])

    async def staggered():
        first = [([5, 6, 7], 60, 0), ([5, 6, 7], 3, 1), ([8] * 9, 5, 2), ([9], 60, 3)]
        running = asyncio.create_task(generate(engine, *first))
        await until(lambda: shapes)
        joined = await generate(engine, (list(range(10, 40)), 4, 4), ([9, 8], 7, 5))
        await engine.load(folders[1], 1)
        return await running + joined

    samples = run(staggered())
    assert any(set(sample.versions) == {0, 1} for sample in samples)
    for sample in samples:
        assert_sampled_from(folders, sample)


def test_a_group_is_prefilled_once_and_finished_rows_are_dropped(run, start, weights):
    engine, shapes = start(weights[0])
    run(generate(engine, *[([5, 6, 7], budget, budget) for budget in (1, 2, 2, 4)]))
    assert shapes == [(1, 3), (3, 1), (1, 1), (1, 1)]


def test_a_new_request_joins_the_running_batch(run, start, weights):
    engine, shapes = start(weights[0])

    async def overtake():
        slow = asyncio.create_task(generate(engine, ([5, 6], 1000, 0)))
        await until(lambda: shapes)
        await generate(engine, ([7], 3, 1))
        slow.cancel()

    run(overtake())
    assert shapes.count((2, 1)) == 2


def test_the_batch_is_bounded(run, start, weights):
    engine, shapes = start(weights[0], max_sequences=3)
    samples = run(generate(engine, *[([5, 6 + seed // 7], 4, seed) for seed in range(9)]))
    assert max(rows for rows, _ in shapes) == 3
    assert [sample.response_length for sample in samples] == [4] * 9


def test_a_sample_depends_on_its_seed_and_not_on_its_neighbours(run, start, weights):
    engine, _ = start(weights[0])
    [alone] = run(generate(engine, ([5, 6], 8, 1)))
    _, other, same = run(generate(engine, ([9] * 7, 8, 0), ([5, 6], 8, 2), ([5, 6], 8, 1)))
    assert alone.tokens == same.tokens != other.tokens


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({}, {0: 100, 1: 500, 3: 400}),
        ({"top_p": 0.8}, {1: 556, 3: 444}),
        ({"top_k": 2}, {1: 556, 3: 444}),
        ({"top_k": 99}, {0: 100, 1: 500, 3: 400}),
        ({"min_p": 0.25}, {1: 556, 3: 444}),
        ({"min_p": 1}, {1: 1000}),
        # Normalised after top-k, the likeliest token alone would pass top-p.
        ({"top_k": 2, "top_p": 0.52}, {1: 556, 3: 444}),
    ],
)
def test_tokens_are_drawn_in_proportion(limits, expected):
    logits = torch.tensor([[0.1, 0.5, 0, 0.4]] * 1000).log()
    evenly = [(at + 0.5) / 1000 for at in range(1000)]
    tokens = sample_tokens(logits, [Generation([], Sampling(**limits))] * 1000, evenly, version=0)
    assert Counter(token.id for token in tokens) == expected


def test_a_kept_set_is_bounded_and_only_rows_that_record_have_one():
    logits = -torch.arange(5000).expand(3, -1) * 1e-9
    nucleus, greedy = Sampling(top_p=0.9), Sampling(temperature=0)
    asked = [(nucleus, True), (nucleus, False), (greedy, True)]
    generations = [
        Generation([], sampling, recording=Recording(kept_sets=on)) for sampling, on in asked
    ]
    bounded, plain, certain = sample_tokens(logits, generations, [0.999] * 3, version=0)
    assert bounded.kept.tolist() == list(range(2048))
    assert (bounded.id, bounded.logprob) == (2045, pytest.approx(-math.log(2048)))
    assert (plain.kept, plain.logprob) == (None, pytest.approx(-math.log(5000)))
    assert (certain.kept.tolist(), certain.logprob) == ([0], pytest.approx(0, abs=1e-5))


def test_precision_follows_the_trainers(run, start, weights):
    engine, _ = start(weights[0], "bfloat16")
    run(generate(engine, ([5, 6], 2, 0)))
    assert engine._decoder.network.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.norm.weight": None}, "lack tensor model.norm.weight"),
        ({"model.extra": torch.ones(1)}, "unknown tensor model.extra"),
        ({"model.norm.weight": torch.ones(1)}, "another shape for tensor model.norm.weight"),
    ],
)
def test_weights_that_do_not_fit_are_refused_whole(run, start, weights, tmp_path, change, message):
    engine, _ = start(weights[0])
    file = shutil.copytree(weights[1], tmp_path / "bad") / "model.safetensors"
    tensors = load_file(weights[1] / file.name) | change
    save_file({name: value for name, value in tensors.items() if value is not None}, file)
    with pytest.raises(RunError, match=message):
        run(engine.load(file.parent, 1))
    [sample] = run(generate(engine, ([5, 6], 3, 0)))
    assert sample.versions == [0, 0, 0]
    assert_sampled_from(weights, sample)


def test_diverged_weights_give_an_error_and_no_sample(run, start, weights):
    engine, _ = start(weights[0])
    engine._decoder.network.model.norm.weight.fill_(torch.nan)
    with pytest.raises(RuntimeError, match="not finite"):
        run(generate(engine, ([5, 6], 3, 0)))


def test_a_failed_step_breaks_the_engine_with_its_traceback(run, start, weights):
    engine, _ = start(weights[0])
    engine._decoder.network.register_forward_pre_hook(lambda *_: 1 / 0)
    for _ in range(2):
        with pytest.raises(ActorBroken, match="ZeroDivisionError"):
            run(generate(engine, ([5, 6], 3, 0)))
