"""The trainer repeats the choices that the engine recorded: the sampler's, and the routers'."""

import random
import statistics

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from hpc_rl.errors import RunError
from hpc_rl.lm.training import logprobs
from hpc_rl.spec.sections.trainer import LoraSettings
from tests.lm.tiny_moe import EXPERTS, EXPERTS_A_TOKEN, LAYERS, SPARSE_LAYERS, save_tiny_moe
from tests.lm.training.plain_grpo import TEMPERATURE, distance, plain_gradients, random_groups
from tests.lm.training.test_objective import SMALL, backward, objective_for

each_layout = pytest.mark.parametrize("share_prompts", [True, False])


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return save_tiny_moe(tmp_path_factory.mktemp("moe"))


def keep_random_sets(sample, chance):
    """Returns the sets, whose record leaves out the sampled token now and then."""
    sets = [
        {token, *chance.sample(range(256), chance.randint(1, 9))} if trained else set()
        for token, trained in zip(sample.response_tokens, sample.loss_mask, strict=True)
    ]
    recorded = [kept - {sample.response_tokens[0]} for kept in sets[:1]] + sets[1:]
    sample.kept_ids = np.array([each for kept in recorded for each in kept], np.int32)
    sample.kept_offsets = np.cumsum([0, *map(len, recorded)], dtype=np.int32)
    return sets


@each_layout
def test_a_token_is_normalised_over_its_kept_set_and_entropy_over_everything(
    tiny_llama, monkeypatch, share_prompts
):
    monkeypatch.setitem(logprobs.LOGITS_AT_ONCE, "cpu", 2000)
    network, chance = AutoModelForCausalLM.from_pretrained(tiny_llama), random.Random(0)
    (group,) = random_groups(1)
    settings = {"share_prompts": share_prompts, "scale_advantages": False}
    _, without = backward(objective_for(tiny_llama, **settings), [group])
    for sample in group:
        logits = network(torch.tensor([sample.tokens])).logits[0, -sample.response_length - 1 : -1]
        # One sample carries no sets.
        whole = [set(range(logits.shape[1]))] * sample.response_length
        sets = whole if sample is group[1] else keep_random_sets(sample, chance)
        terms = []
        for place, (token, row) in enumerate(
            zip(sample.response_tokens, logits / TEMPERATURE, strict=True)
        ):
            if sample.loss_mask[place]:
                terms.append(row[token] - row[list(sets[place])].logsumexp(0))
                sample.logprobs[place] = terms[-1].item()
        advantage = sample.reward - statistics.mean(each.reward for each in group)
        (-advantage * torch.stack(terms).mean() / len(group)).backward()

    found, metrics = backward(objective_for(tiny_llama, **settings), [group])

    assert distance(found, {name: each.grad for name, each in network.named_parameters()}) < 1e-5
    assert metrics["logprob_gap"] < 1e-5
    assert metrics["entropy"] == pytest.approx(without["entropy"])
    assert 2 < metrics["top_p_kept_vocab_per_token"] < 10


@each_layout
@pytest.mark.parametrize("lora", [None, LoraSettings()])
def test_policy_reference_and_entropy_are_at_each_tokens_own_temperature(
    tiny_llama, monkeypatch, share_prompts, lora
):
    monkeypatch.setitem(logprobs.LOGITS_AT_ONCE, "cpu", 2000)
    objective = objective_for(tiny_llama, share_prompts=share_prompts, lora=lora, kl_weight=0.1)
    torch.manual_seed(0)
    for parameter in objective.network.parameters():
        if parameter.requires_grad:
            parameter.data += 0.03 * torch.randn_like(parameter)
    policy, reference = objective.network, AutoModelForCausalLM.from_pretrained(tiny_llama)
    (group,), chance = random_groups(1), random.Random(0)
    entropies, divergences = [], []
    for sample in group:
        # One sample records none, and so is at the job's.
        temperatures = [TEMPERATURE] * sample.response_length
        if sample is not group[1]:
            temperatures = sample.temperatures = [chance.choice([0.3, 1, 2]) for _ in temperatures]
        with torch.no_grad():
            ours, theirs = (
                each(torch.tensor([sample.tokens])).logits[0, -sample.response_length - 1 : -1]
                for each in (policy, reference)
            )
        for place, token in enumerate(sample.response_tokens):
            row, other = ((x[place] / temperatures[place]).log_softmax(0) for x in (ours, theirs))
            if sample.loss_mask[place]:
                sample.logprobs[place] = row[token].item()
                entropies.append(-(row.exp() * row).sum().item())
                ratio = other[token] - row[token]
                divergences.append((ratio.exp() - ratio - 1).item())

    _, metrics = backward(objective, [group])

    assert metrics["logprob_gap"] < 1e-5
    assert metrics["entropy"] == pytest.approx(statistics.mean(entropies), rel=1e-4)
    assert metrics["kl"] == pytest.approx(statistics.mean(divergences), rel=1e-3)


def routers(network):
    return {layer: network.model.layers[layer].mlp.gate for layer in SPARSE_LAYERS}


@torch.no_grad()
def record_routing(network, sample):
    """As an engine would."""
    routed = np.zeros((len(sample.tokens) - 1, LAYERS, EXPERTS_A_TOKEN), np.int32)
    output = network(torch.tensor([sample.tokens[:-1]]), output_router_logits=True)
    for layer, logits in zip(SPARSE_LAYERS, output.router_logits, strict=True):
        routed[:, layer] = logits.topk(EXPERTS_A_TOKEN).indices
    sample.routed_experts = routed


def perturb_routers(network):
    chance = torch.Generator().manual_seed(1)
    for router in routers(network).values():
        router.weight.data += 0.2 * torch.randn(router.weight.shape, generator=chance)


def gradients_with_recorded_experts(network, group):
    """Each router's output is replaced by its own softmax over the recorded experts."""
    width = max(len(sample.tokens) for sample in group)
    recorded = torch.zeros(len(group), width, LAYERS, EXPERTS_A_TOKEN, dtype=torch.long)
    for row, sample in zip(recorded, group, strict=True):
        row[: len(sample.routed_experts)] = torch.tensor(sample.routed_experts)
    for layer, router in routers(network).items():

        def recording(_, __, output, layer=layer):
            ids = recorded[:, :, layer].flatten(0, 1)
            return output[0], output[0].gather(1, ids).softmax(1), ids

        router.register_forward_hook(recording)
    return plain_gradients(network, [group])


@each_layout
@pytest.mark.parametrize("activation_checkpointing", [False, True])
def test_perturbed_routers_use_the_recorded_experts_only_when_given_them(
    moe, share_prompts, activation_checkpointing
):
    network, (group,) = AutoModelForCausalLM.from_pretrained(moe), random_groups(1)
    settings = {
        "share_prompts": share_prompts,
        "activation_checkpointing": activation_checkpointing,
    }
    free, replaying = (objective_for(moe, **settings) for _ in range(2))
    for each in (free, replaying):
        perturb_routers(each.network)
    without, _ = backward(free, [group])
    for sample in group:
        record_routing(network, sample)
    # Other weights sent this sample's copy of the prompt to other experts.
    group[2].routed_experts = (group[2].routed_experts + 1) % EXPERTS
    replaying.probe()
    calls = []
    routers(replaying.network)[1].register_forward_hook(lambda *_: calls.append(1))

    found, _ = backward(replaying, [group])

    perturb_routers(network)
    expected = gradients_with_recorded_experts(network, group)
    assert distance(found, expected) < 1e-4 < 0.1 < distance(without, expected)
    of_routers = {name: each for name, each in expected.items() if name.endswith(".gate.weight")}
    assert distance(found, of_routers) < 1e-4
    # One micro-batch and the filler, each a second time in the backward pass if checkpointed.
    assert len(calls) == (4 if activation_checkpointing else 2)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("mixtral", {"num_local_experts": 8}),
        ("gpt_oss", {"num_local_experts": 8, "head_dim": 16}),
        ("glm4_moe", {"n_routed_experts": 8, "n_group": 2, "first_k_dense_replace": 0}),
    ],
)
def test_other_kinds_of_router_use_the_recorded_experts(tmp_path, kind, settings):
    config = AutoConfig.for_model(kind, **SMALL, **settings, num_experts_per_tok=2)
    config.moe_intermediate_size = 16
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    objective, (group,) = objective_for(tmp_path), random_groups(1)
    for sample in group:
        sample.routed_experts = np.tile(np.int32([[1, 6], [2, 5]]), (len(sample.tokens) - 1, 1, 1))

    found, _ = backward(objective, [group])

    for layer, recorded in enumerate([[1, 6], [2, 5]]):
        gradient = found[f"model.layers.{layer}.mlp.experts.down_proj"]
        assert gradient.flatten(1).any(1).nonzero().flatten().tolist() == recorded


def test_experts_for_a_model_without_routers_are_refused(tiny_llama):
    (group,) = random_groups(1)
    group[0].routed_experts = np.zeros((len(group[0].tokens) - 1, 2, 2), np.int32)
    with pytest.raises(RunError, match="where LlamaForCausalLM chooses its experts"):
        backward(objective_for(tiny_llama), [group])
