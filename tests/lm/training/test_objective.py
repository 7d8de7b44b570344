import json
import shutil

import pytest
import torch
from torch.nn.attention.flex_attention import create_mask
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM

from hpc_rl.errors import RunError
from hpc_rl.lm.sample import Sample, encode_group
from hpc_rl.lm.training import attention, logprobs, minibatches
from hpc_rl.lm.training.attention import model_inputs
from hpc_rl.lm.training.objective import LanguageObjective
from hpc_rl.spec.sections.rollout import Sampling
from hpc_rl.spec.sections.trainer import TrainerSettings
from hpc_rl.stats import merge, metrics_of
from hpc_rl.train.objective import RankBatch
from hpc_rl.train.ranks import Ranks
from hpc_rl.weights.buckets import write_export
from tests.lm.training.plain_grpo import (
    TEMPERATURE,
    distance,
    plain_gradients,
    plain_logprobs,
    random_groups,
)

MAX_NEW_TOKENS = 8
SMALL = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Its layers differ in the size of their heads.
GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 4}
GEMMA4 |= {"hidden_size_per_layer_input": 0, "layer_types": ["sliding_attention", "full_attention"]}


def objective_for(model, temperature=TEMPERATURE, **settings):
    sampling = Sampling(temperature=temperature, max_new_tokens=MAX_NEW_TOKENS)
    return LanguageObjective(
        model, TrainerSettings(**{"precision": "float32"} | settings), sampling
    )


def plan_for(objective, groups, version=0):
    return objective.plan(RankBatch([encode_group(group) for group in groups], version, 0, Ranks()))


def backward(objective, groups, version=0):
    plan = plan_for(objective, groups, version)
    (micro_batches,) = plan.updates
    parts = [plan.stats]
    for micro_batch in [*micro_batches, objective.filler()]:
        loss, stats = objective(micro_batch)
        loss.backward()
        parts.append(stats)
    gradients = {name: each.grad for name, each in objective.network.named_parameters()}
    return gradients, metrics_of(merge(parts))


@pytest.mark.parametrize(
    ("kind", "settings", "packs"),
    [
        ("qwen2", {"tie_word_embeddings": True, "attention_dropout": 0.5}, True),
        ("gpt2", {}, True),
        ("granite", {"logits_scaling": 0.25}, True),
        ("cohere", {"logit_scale": 3.0}, True),
        ("mixtral", {"num_local_experts": 4}, True),
        ("mistral", {"sliding_window": 4}, True),
        ("gemma2", {"sliding_window": 4, "head_dim": 16, "final_logit_softcapping": 0.5}, False),
        ("gemma4_text", GEMMA4, True),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}, True),
        ("olmo3", {"sliding_window": 4}, True),
        ("gemma3_text", {"sliding_window": 4, "head_dim": 16}, True),
        # Keys that these architectures ignore.
        ("llama", {"sliding_window": 4}, False),
        ("ministral3", {"sliding_window": 4, "layer_types": GEMMA4["layer_types"]}, False),
        ("mamba", {}, False),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
        ("bloom", {}, False),
    ],
)
def test_each_architecture_gets_the_plain_gradient(tmp_path, monkeypatch, kind, settings, packs):
    monkeypatch.setattr(attention, "_BLOCK", 8)
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SMALL | settings)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    groups = random_groups(2)
    objective = objective_for(tmp_path).train()

    found, _ = backward(objective, groups)

    expected = plain_gradients(AutoModelForCausalLM.from_pretrained(tmp_path), groups)
    assert distance(found, expected) < 1e-4
    ((micro_batch,),) = plan_for(objective, groups).updates
    assert len(micro_batch.layout.tokens) == (1 if packs else 7)


def test_turns_and_siblings_that_fork_get_the_plain_gradient_from_fewer_tokens(tiny_llama):
    groups = random_groups(2)
    for group in groups:
        trunk = group[0]
        for cut, sample in enumerate(group[1:], 1):
            # It goes on from a part of another's response, as its prompt or as its own.
            shared = trunk.response_tokens[:cut]
            fork = Sample(
                tokens=trunk.prompt_tokens + shared * (cut % 2),
                **{name: getattr(sample, name) for name in ("group_index", "rollout_id", "reward")},
            )
            response = shared * (1 - cut % 2) + sample.response_tokens
            fork.append_response_tokens(response, [-5.5] * len(response), version=0)
            group[cut] = fork
    objective = objective_for(tiny_llama)

    found, _ = backward(objective, groups)

    expected = plain_gradients(AutoModelForCausalLM.from_pretrained(tiny_llama), groups)
    assert distance(found, expected) < 1e-5
    ((micro_batch,),) = plan_for(objective, groups).updates
    prompts = sum(len(group[0].prompt_tokens) for group in groups)
    responses = sum(len(each.response) for each in micro_batch.layout.examples)
    assert micro_batch.layout.tokens.numel() < prompts + responses


def test_attention_on_a_cpu_leaves_out_the_keys_of_other_groups(tiny_llama, monkeypatch):
    pairs, attend = [], attention.sdpa_attention_forward

    def counted(module, query, key, *rest, **more):
        pairs.append(query.shape[2] * key.shape[2])
        return attend(module, query, key, *rest, **more)

    groups, objective = random_groups(16), objective_for(tiny_llama)
    objective.probe()
    monkeypatch.setattr(attention, "sdpa_attention_forward", counted)

    found, _ = backward(objective, groups)

    expected = plain_gradients(AutoModelForCausalLM.from_pretrained(tiny_llama), groups)
    assert distance(found, expected) < 1e-5
    ((micro_batch,),) = plan_for(objective, groups).updates
    whole = objective.network.config.num_hidden_layers * micro_batch.layout.tokens.numel() ** 2
    assert whole / 10 < sum(pairs) < whole / 2


def test_by_default_a_row_may_be_as_long_as_the_longest_sample(tiny_llama):
    (group,) = random_groups(1)
    for sample, length in zip(group, (3000, 1200, 1200), strict=True):
        sample.append_response_tokens([5] * length, [-1.0] * length, version=0)
    (micro_batches,) = plan_for(objective_for(tiny_llama), [group]).updates
    assert [len(each.layout.examples) for each in micro_batches] == [1, 2]


def with_flat_rewards(groups, *flat):
    for sample in (sample for index in flat for sample in groups[index]):
        sample.reward = 0.1
    return groups


def computed_groups(objective, groups):
    micro_batches = (each for update in plan_for(objective, groups).updates for each in update)
    return [example.rollout[0] for each in micro_batches for example in each.layout.examples]


@pytest.mark.parametrize("average", ["rollout", "token", "constant"])
def test_flat_groups_are_not_computed_and_the_gradient_is_the_same(tiny_llama, average):
    groups = with_flat_rewards(random_groups(3), 0, 2)
    skipping, plain = (
        objective_for(tiny_llama, average=average, skip_flat_groups=skip) for skip in (True, False)
    )

    (found, metrics), (expected, of_all) = backward(skipping, groups), backward(plain, groups)

    assert distance(found, expected) < 1e-5
    assert set(computed_groups(skipping, groups)) == {1}
    assert set(computed_groups(plain, groups)) == {0, 1, 2}
    assert metrics["flat_share"] == 6 / 10
    assert metrics["entropy"] == pytest.approx(of_all["entropy"], rel=1e-6)
    assert metrics["tokens"] == sum(sum(each.loss_mask) for group in groups for each in group)


@pytest.mark.parametrize(
    "settings",
    [
        {"kl_weight": 0.1},
        {"entropy_weight": 0.1},
        {"advantage": "gae"},
        {"loss": "hpc_rl.algorithms.losses:clipped"},
    ],
    ids=str,
)
def test_a_flat_group_is_computed_where_the_loss_may_still_have_a_gradient(tiny_llama, settings):
    groups = with_flat_rewards(random_groups(2), 0)
    for sample in groups[0]:
        sample.reward = 0.0
    assert set(computed_groups(objective_for(tiny_llama, **settings), groups)) == {0, 1}


def test_the_entropy_of_many_flat_samples_is_estimated_from_some_without_bias(
    tiny_llama, monkeypatch
):
    monkeypatch.setattr(minibatches, "_ALL_SCORED_TOKENS", 8)
    groups = with_flat_rewards(random_groups(3), 0, 2)
    data, objective = list(map(encode_group, groups)), objective_for(tiny_llama)
    estimates = {
        objective.plan(RankBatch(data, 0, seed, Ranks())).stats["entropy"] for seed in range(40)
    }
    _, exact = backward(objective_for(tiny_llama, skip_flat_groups=False), groups[::2])
    assert len(estimates) > 1
    assert metrics_of(merge({"entropy": each} for each in estimates)) == {
        "entropy": pytest.approx(exact["entropy"], rel=1e-6)
    }


def test_a_batch_of_flat_groups_still_shows_its_gap(tiny_llama):
    groups, objective = with_flat_rewards(random_groups(2), 0, 1), objective_for(tiny_llama)
    gradients, metrics = backward(objective, groups)
    assert len(computed_groups(objective, groups)) == 1 and metrics["logprob_gap"] > 0
    assert not any(each.any() for each in gradients.values())


def test_logits_come_in_bounded_chunks_with_the_same_gradient(tiny_llama, monkeypatch):
    monkeypatch.setitem(logprobs.LOGITS_AT_ONCE, "cpu", 2000)
    groups, objective, sizes = random_groups(3), objective_for(tiny_llama), []
    monkeypatch.setattr(
        logprobs, "_scaled_and_capped", lambda x, *_, **__: sizes.append(x.numel()) or x
    )

    found, _ = backward(objective, groups)

    assert len(sizes) > 5 and max(sizes) <= 2000
    expected = plain_gradients(AutoModelForCausalLM.from_pretrained(tiny_llama), groups)
    assert distance(found, expected) < 1e-5


def test_a_model_whose_logits_we_cannot_follow_is_refused(tiny_llama):
    class Squared(LlamaForCausalLM):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            output.logits = output.logits.square()
            return output

    layout = objective_for(tiny_llama).filler().layout
    with pytest.raises(RunError, match="Squared changes its logits"):
        logprobs.LogprobScorer(Squared.from_pretrained(tiny_llama)).score(layout, Ranks())


@pytest.mark.parametrize(("temperature", "in_effect"), [(0.5, 0.5), (0.0, 1.0)])
def test_the_gap_is_over_tokens_of_the_trainers_version_at_the_sampling_temperature(
    tiny_llama, temperature, in_effect
):
    (fresh,), (_, stale) = random_groups(1, version=5), random_groups(2, version=4)
    exact = plain_logprobs(AutoModelForCausalLM.from_pretrained(tiny_llama), fresh, in_effect)
    for sample, values in zip(fresh, exact, strict=True):
        sample.logprobs = (values - 0.25).tolist()
    objective = objective_for(tiny_llama, temperature)

    _, metrics = backward(objective, [fresh, stale], version=5)

    assert metrics["logprob_gap"] == pytest.approx(0.25, abs=1e-5)
    assert metrics["tokens"] == sum(sum(sample.loss_mask) for sample in fresh + stale)
    assert metrics["reward"] == pytest.approx(sum(each.reward for each in fresh + stale) / 7)
    assert backward(objective, [stale], version=5)[1]["logprob_gap"] is None


def test_flex_attention_is_given_the_same_mask_as_dense_attention(tiny_llama):
    objective = objective_for(tiny_llama)
    ((micro_batch,),) = plan_for(objective, random_groups(6)).updates
    dense = model_inputs(micro_batch.layout, objective.network)
    objective.network.set_attn_implementation("flex_attention")
    flex = model_inputs(micro_batch.layout, objective.network)
    length, whole = dense["input_ids"].shape[1], flex["input_ids"].shape[1]

    mask = create_mask(flex["attention_mask"].mask_mod, 1, 1, whole, whole, device="cpu")

    assert length > 128 and whole % 128 == 0
    assert torch.equal(mask[..., :length, :length], dense["attention_mask"])
    assert mask.any(-1).all()
    # Uncompiled, which runs the same masking without needing a C++ compiler.
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        found = objective.network(**flex).logits[:, :length]
        objective.network.set_attn_implementation("sdpa")
        torch.testing.assert_close(found, objective.network(**dense).logits)


def test_a_saved_folder_is_a_whole_transformers_model(tiny_llama, tmp_path):
    source, saved = shutil.copytree(tiny_llama, tmp_path / "source"), tmp_path / "saved"
    # Published models have such settings, which `save_pretrained` refuses.
    generation = {"eos_token_id": [2, 0], "do_sample": False, "temperature": 0.6}
    (source / "generation_config.json").write_text(json.dumps(generation))
    objective = objective_for(source)
    objective.network.model.norm.weight.data.fill_(3.0)

    write_export(objective.export(), saved, 100_000)

    loaded = AutoModelForCausalLM.from_pretrained(saved)
    torch.testing.assert_close(loaded.state_dict(), objective.network.state_dict(), rtol=0, atol=0)
    assert loaded.generation_config.eos_token_id == [2, 0]
    chat = [{"role": "user", "content": "Hi"}]
    before, after = (AutoTokenizer.from_pretrained(folder) for folder in (source, saved))
    assert after.apply_chat_template(chat) == before.apply_chat_template(chat)
